"""Scans torch tensors, each on the device that holds it, and opens modules."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from nanguard.backends.torch import _device_scan
from nanguard.backends.torch._device_scan import CODES, PLAIN_TYPES
from nanguard.core.frameworks import Device
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, cuda, formats
from nanguard.kernels.figures import Figures, unpack
from nanguard.kernels.selftest import ScanPath

_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    found = cpu.scan_in_place(tensors, PLAIN_TYPES, _FORMATS)
    if found:
        return ScanResult(names, *found)
    values = [_stored_values(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    on_host = [each.is_cpu and type(each) in PLAIN_TYPES for each in values]
    here = iter(_scan_host([each for each, host in zip(values, on_host, strict=True) if host]))
    rest = [each for each, host in zip(values, on_host, strict=True) if not host]
    there = iter(_device_scan.scan(rest) if rest else ())
    return ScanResult(names, [next(here if host else there) for host in on_host])


def measure(array: torch.Tensor) -> Stats:
    found = cpu.scan_in_place((array,), PLAIN_TYPES, _FORMATS)
    return Stats._make(found[1]) if found else scan_tensors([""], [array])[""]


def to_numpy(array: torch.Tensor) -> np.ndarray:
    tensor = _local(array).detach()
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
    return tensor.numpy(force=True)


def from_numpy(values: np.ndarray, dtype: str) -> torch.Tensor:
    known = vars(torch).get(dtype)
    if not isinstance(known, torch.dtype):
        raise ValueError(f"{dtype!r} is not a dtype of torch")
    return torch.from_numpy(np.array(values)).to(known)


def devices() -> Iterator[Device]:
    def upload(place: str, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(place)

    paths = [cpu.scan_path()]
    paths += [cuda.scan_path(_device_scan.CUDA, gpu) for gpu in range(torch.cuda.device_count())]
    for kind in ("mps", "xpu"):
        count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
        paths += [ScanPath(f"{kind}:{index}", "torch operations") for index in range(count)]
    return (Device(path, functools.partial(upload, path.device)) for path in paths)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, or the tensor inside a `torch.func` transform's wrapper."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local()
    return torch.func.debug_unwrap(tensor) if hasattr(torch.func, "debug_unwrap") else tensor


def _stored_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The elements that count, as a real, strided tensor on the same device."""
    tensor = _local(tensor)
    if tensor.requires_grad:
        tensor = _local(tensor.detach())
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()  # Duplicates add up, perhaps to Inf.
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.is_nested:
        tensor = torch.cat([row.flatten() for row in tensor.unbind()])
    elif tensor.layout != torch.strided:
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    subject = f"cannot scan {name!r}" if name else "cannot scan the tensor"
    if _FORMATS[tensor.dtype] is None:
        raise TypeError(f"{subject}: {tensor.dtype} is not supported")
    if type(tensor) in PLAIN_TYPES and tensor.numel() and not _has_data(tensor):
        raise TypeError(f"{subject}: it is on the meta device, or its storage has been freed")
    return tensor.resolve_neg()


def _has_data(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().nbytes() > 0


def _scan_host(tensors: list[torch.Tensor]) -> Iterable[Figures]:
    found = cpu.scan_in_place(tensors, PLAIN_TYPES, _FORMATS)
    if found:
        return unpack(found[0])
    views = [each.view(_SAME_SIZE_INTEGER[each.itemsize]).numpy(force=True) for each in tensors]
    return map(cpu.measure_bits, views, [_FORMATS[each.dtype] for each in tensors])


def _find_format(dtype: torch.dtype) -> formats.Format | None:
    if str(dtype).startswith("torch.float8"):
        patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
        return patterns.view(dtype).float().numpy().tobytes()
    return CODES.get(dtype)


_FORMATS = formats.FormatTable(_find_format)
