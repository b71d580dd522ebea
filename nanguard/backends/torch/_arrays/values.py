"""Finds the numbers in any kind of tensor, and scans those that lie in host memory."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from nanguard.backends.torch._arrays.device import CODES, PLAIN_TYPES
from nanguard.backends.torch._internals import inside_transform, wrapped_tensors
from nanguard.kernels import cpu, formats
from nanguard.kernels.figures import Figures, unpack

_KIND = operator.attrgetter("device", "dtype", "layout", "is_nested")
_SAME_SIZE_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _find_format(dtype: torch.dtype) -> formats.Format | None:
    if str(dtype).startswith("torch.float8"):
        patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
        return patterns.view(dtype).float().numpy().tobytes()
    return CODES.get(dtype)


FORMATS = formats.FormatTable(_find_format)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Detached: this rank's shard of a DTensor, or what a `torch.func` transform has wrapped."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    return torch.func.debug_unwrap(tensor) if hasattr(torch.func, "debug_unwrap") else tensor


def stored_values(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The elements that count, as a real, strided tensor on the same device."""
    tensor = local(tensor)
    if type(tensor) not in PLAIN_TYPES and (parts := wrapped_tensors(tensor)) is not None:
        # Few operations work on the wrapper. Its first floats are its values, or their scales.
        floats = (each for each in parts if torch.is_tensor(each) and each.is_floating_point())
        return stored_values(name, next(floats, torch.empty(0, device="cpu")))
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
    if FORMATS[tensor.dtype] is None:
        raise TypeError(f"cannot scan {name or 'the tensor'}: {tensor.dtype} is not supported")
    if type(tensor) in PLAIN_TYPES and tensor.numel() and not _has_data(tensor):
        raise TypeError(
            f"cannot scan {name or 'the tensor'}: it is on the meta device, or its storage is freed"
        )
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def alike_on_a_gpu(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The values of ordinary tensors that share a GPU and a dtype, or else nothing.

    Gradients are mostly so, and `stored_values` for each takes longer than the GPU's work.
    """
    if not (tensors and tensors[0].is_cuda) or inside_transform():
        return ()
    if not set(map(type, tensors)).issubset(PLAIN_TYPES):
        tensors = list(map(local, tensors))
    kind = _KIND(tensors[0])
    if kind[1] not in CODES or kind[2:] != (torch.strided, False):
        return ()
    if not set(map(type, tensors)).issubset(PLAIN_TYPES) or set(map(_KIND, tensors)) != {kind}:
        return ()
    has_data = all(each.numel() and each.untyped_storage().nbytes() for each in tensors)
    return tensors if has_data else ()


def is_on_host(values: torch.Tensor) -> bool:
    """Whether the values lie at `data_ptr`. Some plain tensors only stand for theirs."""
    return values.is_cpu and type(values) in PLAIN_TYPES and values.data_ptr() != 0


def scan_on_host(values: Sequence[torch.Tensor]) -> Iterable[Figures]:
    found = cpu.scan_in_place(values, PLAIN_TYPES, FORMATS)
    if found:
        return unpack(found[0])
    views = [numpy_view(each.view(_SAME_SIZE_INTEGER[each.itemsize])) for each in values]
    return map(cpu.measure_bits, views, [FORMATS[each.dtype] for each in values])


def numpy_view(values: torch.Tensor) -> np.ndarray:
    """Not `Tensor.numpy`, after which the storage can never be resized, as FSDP must resize it."""
    if values.dtype == torch.bool:  # DLPack's bool needs NumPy 1.25.
        return np.from_dlpack(values.view(torch.uint8)).view(bool)
    return np.from_dlpack(values)


def _has_data(tensor: torch.Tensor) -> bool:
    return not tensor.is_meta and tensor.untyped_storage().nbytes() > 0
