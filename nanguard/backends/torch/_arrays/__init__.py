"""Scans torch tensors, each on the device that holds it, and opens modules."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._arrays.device import CUDA, PLAIN_TYPES
from nanguard.backends.torch._arrays.values import FORMATS, is_on_host, local, numpy_view
from nanguard.backends.torch._internals import versions
from nanguard.core.frameworks import Device
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, cuda
from nanguard.kernels.selftest import ScanPath


def is_array(node: Any) -> bool:
    return isinstance(node, torch.Tensor)


def is_inexact(array: torch.Tensor) -> bool:
    dtype = array.dtype
    return dtype.is_floating_point or dtype.is_complex


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, torch.nn.Module):
        named = chain(node.named_parameters(), node.named_buffers())
        return [(name, each) for name, each in named if not torch.nn.parameter.is_lazy(each)]
    if isinstance(node, torch.optim.Optimizer):
        return [("state", node.state_dict()["state"])]
    if isinstance(node, torch.UntypedStorage):
        raise TypeError("a storage has no dtype; pass a tensor")
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> ScanResult:
    """A DTensor is scanned by its local shard. Healthy tensors off the CPU cost one host sync."""
    scan = scan_later(names, tensors)
    return scan if isinstance(scan, ScanResult) else collect([scan])[0][0]


def measure(array: torch.Tensor) -> Stats:
    found = cpu.scan_in_place((array,), PLAIN_TYPES, FORMATS)
    return Stats._make(found[1]) if found else scan_tensors([""], [array])[""]


def to_numpy(array: torch.Tensor) -> np.ndarray:
    tensor = local(array)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex() and tensor.itemsize == 4:
        tensor = tensor.to(torch.complex64)
    elif tensor.dtype == torch.bfloat16 or (tensor.is_floating_point() and tensor.itemsize == 1):
        tensor = tensor.float()
    tensor = tensor.cpu().resolve_conj().resolve_neg()
    return numpy_view(tensor) if is_on_host(tensor) else tensor.clone().numpy(force=True)


def from_numpy(values: np.ndarray, dtype: str) -> torch.Tensor:
    known = vars(torch).get(dtype)
    if not isinstance(known, torch.dtype):
        raise ValueError(f"{dtype!r} is not a dtype of torch")
    return torch.from_numpy(np.array(values)).to(known)


def duplicate(array: torch.Tensor) -> torch.Tensor:
    return array.detach().clone().requires_grad_(array.requires_grad)


def devices() -> Iterator[Device]:
    def upload(place: str, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(place)

    paths = [cpu.scan_path()]
    paths += [cuda.scan_path(CUDA, gpu) for gpu in range(torch.cuda.device_count())]
    for kind in ("mps", "xpu"):
        count = versions.device_count(kind)
        paths += [ScanPath(f"{kind}:{index}", "torch operations") for index in range(count)]
    return (Device(path, functools.partial(upload, path.device)) for path in paths)
