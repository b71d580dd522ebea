"""Scans torch tensors, each on the device that holds it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import formats, numpy_scan

_CODES = {
    torch.float16: formats.FLOAT16,
    torch.bfloat16: formats.BFLOAT16,
    torch.float32: formats.FLOAT32,
    torch.float64: formats.FLOAT64,
}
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
        return node.state_dict().items()
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> ScanResult:
    return ScanResult(names, [measure(tensor) for tensor in tensors])


def measure(array: torch.Tensor) -> Stats:
    values = _stored_values(array).cpu()
    bits = values.view(_SAME_SIZE_INTEGER[values.element_size()]).numpy()
    return Stats._make(numpy_scan.measure(bits, _format_of(values.dtype)))


def to_numpy(array: torch.Tensor) -> np.ndarray:
    tensor = _local(array.detach())
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.complex32:
        tensor = tensor.to(torch.complex64)
    elif tensor.dtype == torch.bfloat16 or (tensor.is_floating_point() and tensor.itemsize == 1):
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _stored_values(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that count, as a real, strided tensor on the same device."""
    tensor = _local(tensor.detach())
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg()


@functools.cache
def _format_of(dtype: torch.dtype) -> formats.Format:
    if dtype in _CODES:
        return _CODES[dtype]
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    return patterns.view(dtype).float().numpy().tobytes()
