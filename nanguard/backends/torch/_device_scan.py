"""Scans real, strided tensors that the CPU kernel cannot read: on other devices, or subclasses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from nanguard.kernels import array_ops, cuda, device, formats
from nanguard.kernels.figures import Figures

CODES = {getattr(torch, name): code for name, code in formats.CODES.items()}
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

CUDA = cuda.Framework(
    name="torch",
    select=torch.cuda.device,
    stream=lambda: torch.cuda.current_stream().cuda_stream,
    upload=lambda values: torch.from_numpy(values).to("cuda", non_blocking=True),
    empty=lambda size: torch.empty(size, dtype=torch.int64, device="cuda"),
    address=lambda tensor: tensor.data_ptr(),
    download=lambda tensor: tensor.cpu().numpy(),
)

# Where absmax is in this range, squares summed in that dtype neither overflow nor underflow.
_SAFE_ABSMAX = {torch.float32: (2.0**-45, 2.0**45), torch.float64: (2.0**-450, 2.0**450)}


def scan(tensors: Sequence[torch.Tensor]) -> list[Figures]:
    """The figures of each tensor, for one host sync if all are healthy."""
    return _scan_by_cuda_kernel(tensors) or scan_by_operations(tensors)


def scan_by_operations(tensors: Sequence[torch.Tensor]) -> list[Figures]:
    """Two fused norms settle healthy tensors. The others are counted, for a second host sync.

    Counting takes a dozen launches for each tensor, which a healthy step cannot afford.
    """
    rows = _glance(tensors)
    unsettled = [index for index in range(len(tensors)) if index not in rows]
    counted = array_ops.scan([tensors[index] for index in unsettled], _reduce_piece, _download)
    rows.update(zip(unsettled, counted, strict=True))
    return [rows[index] for index in range(len(tensors))]


def _scan_by_cuda_kernel(tensors: Sequence[torch.Tensor]) -> list[Figures] | None:
    place = tensors[0].device
    if place.type != "cuda" or not all(_kernel_reads(each, place) for each in tensors):
        return None
    kernel = cuda.trusted_kernel(CUDA, place.index)
    return kernel.scan([view_of(each) for each in tensors]) if kernel else None


def _kernel_reads(tensor: torch.Tensor, place: torch.device) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.dtype in CODES and tensor.device == place


def view_of(tensor: torch.Tensor) -> device.View:
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return device.View(CODES[tensor.dtype], tensor.data_ptr(), tensor.shape, strides)


def _glance(tensors: Sequence[torch.Tensor]) -> dict[int, Figures]:
    """The figures of those tensors, by index, that their two norms show to be ordinary."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.numel():
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)
    norms = [_two_norms([tensors[index] for index in group]) for group in groups.values()]
    order = [index for group in groups.values() for index in group]
    rows: dict[int, Figures] = {}
    for index, (absmax, norm) in zip(order, _download_blocks(norms) if norms else [], strict=True):
        lowest, highest = _SAFE_ABSMAX[_widest_dtype(tensors[index].device)]
        if math.isfinite(norm) and (absmax == 0 or lowest < absmax < highest):
            rows[index] = (0, 0, 0, absmax, norm)
    return rows


def _two_norms(group: list[torch.Tensor]) -> torch.Tensor:
    """A row of absmax and L2 norm for each tensor of one device and dtype."""
    if group[0].dtype not in CODES:
        group = [tensor.to(torch.bfloat16) for tensor in group]  # It holds any float8 exactly.
    wide = _widest_dtype(group[0].device)
    # The public `get_total_norm` gives only the total, and sums in the tensors' own dtype.
    absmax = torch.stack(torch._foreach_norm(group, math.inf))
    norm = torch.stack(torch._foreach_norm(group, 2, dtype=wide))
    return torch.stack([absmax.to(wide), norm], dim=1)


def _widest_dtype(place: torch.device) -> torch.dtype:
    return torch.float64 if place.type in ("cpu", "cuda") else torch.float32


def _reduce_piece(piece: torch.Tensor) -> torch.Tensor:
    is_float64 = piece.dtype == torch.float64
    with piece.device:  # or `asarray` would move the counts to the user's default device
        return array_ops.reduce_piece(torch, piece if is_float64 else piece.float(), is_float64)


def _download(rows: list[torch.Tensor]) -> list[list[float]]:
    return _download_blocks([row[None] for row in rows])


def _download_blocks(blocks: list[torch.Tensor]) -> list[list[float]]:
    """The one host sync. Blocks on other GPUs are gathered on the first."""
    first = blocks[0].device
    if any(block.device.type != first.type for block in blocks):
        return [row for block in blocks for row in block.tolist()]
    return torch.cat([block.to(first) for block in blocks]).tolist()
