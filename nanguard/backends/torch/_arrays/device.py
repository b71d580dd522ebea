"""Reduces real, strided tensors that the CPU kernel cannot read: on other devices, or subclasses.

Launching never waits for the device; `download` is the one place that does.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from nanguard.backends.torch import _internals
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


class Reduction(Protocol):
    """Work in flight on one device, for the tensors at `places` in a scan."""

    places: list[int]
    numbers: torch.Tensor  # one-dimensional, to be downloaded

    def norm(self) -> torch.Tensor:
        """The total of the finite norms, on the device."""

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        """Each tensor's figures, and whether they are exact."""


def launch(tensors: Mapping[int, torch.Tensor]) -> list[Reduction]:
    """Start reducing tensors that are not empty, a few launches for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype, bool], dict[int, torch.Tensor]] = {}
    for place, tensor in tensors.items():
        key = tensor.device, tensor.dtype, type(tensor) in PLAIN_TYPES
        groups.setdefault(key, {})[place] = tensor
    reductions: list[Reduction] = []
    for (where, dtype, is_plain), group in groups.items():
        readable = where.type == "cuda" and is_plain and dtype in CODES
        kernel = cuda.trusted_kernel(CUDA, where.index) if readable else None
        reductions.append(ByKernel(group, kernel) if kernel else ByNorms(group))
    return reductions


class ByKernel:
    """Exact figures from the CUDA kernel."""

    def __init__(self, tensors: Mapping[int, torch.Tensor], kernel: cuda.Kernel) -> None:
        self.places = list(tensors)
        self._plan, results = kernel.launch([_view_of(each) for each in tensors.values()])
        self.numbers = results.double()  # to share a transfer with other floats

    def norm(self) -> torch.Tensor:
        squares, exponents = self.numbers.view(-1, device.RESULT_FIELDS)[:, -2:].unbind(1)
        largest = exponents.max()
        total = (squares * torch.exp2(exponents - largest)).sum()
        return total.sqrt() * torch.exp2(largest / 2)

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        return [(row, True) for row in self._plan.figures(np.array(numbers, np.int64))]


class ByNorms:
    """Two fused norms, which settle a healthy tensor and show that a bad one is bad.

    Counting takes twenty launches and ten passes for each tensor, which a healthy step cannot
    afford. So a bad tensor reads as one NaN or one +Inf, until `count` is given it.
    """

    def __init__(self, tensors: Mapping[int, torch.Tensor]) -> None:
        self.places = list(tensors)
        # bfloat16 holds any float8 exactly.
        group = [each if each.dtype in CODES else each.bfloat16() for each in tensors.values()]
        wide = widest_dtype(group[0].device)
        # The public `get_total_norm` gives only the total, and sums in the tensors' own dtype.
        absmax = torch.stack(_internals.norm_all(group, math.inf))
        norms = torch.stack(_internals.norm_all(group, 2, dtype=wide))
        self.numbers = torch.stack([absmax.to(wide), norms], dim=1).flatten()

    def norm(self) -> torch.Tensor:
        absmax, norms = self.numbers.view(-1, 2).unbind(1)
        usable = torch.where(norms.isfinite(), norms, absmax.nan_to_num(0, 0))
        largest = usable.max().clamp(min=torch.finfo(usable.dtype).tiny)
        return torch.linalg.vector_norm(usable / largest) * largest

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        return [self._read_one(*numbers[at : at + 2]) for at in range(0, len(numbers), 2)]

    def _read_one(self, absmax: float, norm: float) -> tuple[Figures, bool]:
        if math.isnan(norm):
            return (1, 0, 0, 0.0, 0.0), False
        if math.isinf(absmax):
            return (0, 1, 0, 0.0, 0.0), False
        lowest, highest = _SAFE_ABSMAX[self.numbers.dtype]
        is_exact = math.isfinite(norm) and (absmax == 0 or lowest < absmax < highest)
        return (0, 0, 0, absmax, max(norm, absmax)), is_exact


def count(tensors: Sequence[torch.Tensor]) -> list[Figures]:
    """Exact figures by torch's ordinary operations, for one host sync."""
    return array_ops.scan(tensors, _reduce_piece, download)


def download(vectors: Sequence[torch.Tensor]) -> list[list[float]]:
    """The values of one-dimensional tensors, for one host sync on each device."""
    lists: dict[int, list[float]] = {}
    for where in dict.fromkeys(vector.device for vector in vectors):
        here = {at: vector for at, vector in enumerate(vectors) if vector.device == where}
        values = iter(torch.cat([each.to(widest_dtype(where)) for each in here.values()]).tolist())
        lists.update({at: [next(values) for _ in range(len(each))] for at, each in here.items()})
    return [lists[at] for at in range(len(vectors))]


def widest_dtype(where: torch.device) -> torch.dtype:
    return torch.float64 if where.type in ("cpu", "cuda") else torch.float32


def _view_of(tensor: torch.Tensor) -> device.View:
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return device.View(CODES[tensor.dtype], tensor.data_ptr(), tensor.shape, strides)


def _reduce_piece(piece: torch.Tensor) -> torch.Tensor:
    is_float64 = piece.dtype == torch.float64
    with piece.device:  # or `asarray` would move the counts to the user's default device
        return array_ops.reduce_piece(torch, piece if is_float64 else piece.float(), is_float64)
