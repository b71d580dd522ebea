"""Reduces real, strided tensors that the CPU kernel cannot read: on other devices, or subclasses.

Launching never waits for the device; `download` is the one place that does.
"""

from __future__ import annotations

import enum
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from nanguard.backends.torch import _internals
from nanguard.kernels import array_ops, cuda, device, figures, formats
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

# Counting needs a temporary, so it goes through this many pieces of what it is given.
_PIECES, _SMALLEST_PIECE = 32, 1 << 18

# Where absmax is in this range, squares summed in that dtype neither overflow nor underflow.
_SAFE_ABSMAX = {torch.float32: (2.0**-45, 2.0**45), torch.float64: (2.0**-450, 2.0**450)}


class Detail(enum.Enum):
    """How much a scan must tell. With less than all, it reads each tensor once, not twice."""

    ALL = enum.auto()
    NORM = enum.auto()  # `absmax` is only bounded by the norm
    # Also summed in float32, which many GPUs do much faster. A norm beyond 1.8e19 then reads as
    # Inf until it is counted, so this is for tensors that stay as they are until they are read.
    GLANCE = enum.auto()


class Reduction(Protocol):
    """Work in flight on one device, for the tensors at `places` in a scan."""

    places: list[int]
    numbers: torch.Tensor  # one-dimensional, to be downloaded

    def norm(self) -> torch.Tensor:
        """The total of the finite norms, on the device."""

    def plain_norm(self) -> torch.Tensor:
        """The total norm, on the device. It is NaN or Inf if any element is."""

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        """Each tensor's figures, and whether they are exact."""


def launch(tensors: Mapping[int, torch.Tensor], detail: Detail = Detail.ALL) -> list[Reduction]:
    """Start reducing tensors that are not empty, a few launches for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype, bool], dict[int, torch.Tensor]] = {}
    for place, tensor in tensors.items():
        key = tensor.device, tensor.dtype, type(tensor) in PLAIN_TYPES
        groups.setdefault(key, {})[place] = tensor
    return [reduce_alike(group, detail) for group in groups.values()]


def reduce_alike(tensors: Mapping[int, torch.Tensor], detail: Detail) -> Reduction:
    """For tensors of one device, dtype and type."""
    first = next(iter(tensors.values()))
    if first.is_cuda and type(first) in PLAIN_TYPES and first.dtype in CODES and not capturing():
        kernel = cuda.trusted_kernel(CUDA, first.device.index)
        if kernel is not None:
            return ByKernel(tensors, kernel)
    if detail is not Detail.ALL and first.dtype in CODES:
        # No square of a float16 overflows float32, nor one of a float32 float64.
        if first.dtype == torch.float16 or (detail is Detail.GLANCE and first.itemsize <= 4):
            return ByOneNorm(tensors, torch.float32)
        if first.itemsize < widest_dtype(first.device).itemsize:
            return ByOneNorm(tensors, torch.float64)
    return ByNorms(tensors)


def capturing() -> bool:
    """Whether a CUDA graph is being captured. Nothing runs then, and a host sync is an error."""
    return bool(torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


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

    def plain_norm(self) -> torch.Tensor:
        nan, posinf, neginf = self.numbers.view(-1, device.RESULT_FIELDS)[:, :3].sum(0)
        norm = torch.where(posinf + neginf > 0, math.inf, self.norm())
        return torch.where(nan > 0, math.nan, norm)

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        return [(row, True) for row in self._plan.figures(np.array(numbers, np.int64))]


class ByOneNorm:
    """One fused norm, summed in `dtype`. See `ByNorms` for how a bad tensor reads."""

    def __init__(self, tensors: Mapping[int, torch.Tensor], dtype: torch.dtype) -> None:
        self.places = list(tensors)
        self.numbers = torch.stack(_internals.norm_all(list(tensors.values()), 2, dtype=dtype))

    def norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(self.numbers.nan_to_num(0, 0))

    def plain_norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(self.numbers)

    def read(self, numbers: list[float]) -> list[tuple[Figures, bool]]:
        return [
            ((0, 0, 0, norm, norm), True) if norm < math.inf else (figures.of_number(norm), False)
            for norm in numbers
        ]


class ByNorms:
    """Two fused norms, which settle a healthy tensor and show that a bad one is bad.

    Counting takes a dozen launches and passes for each tensor, which a healthy step cannot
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

    def plain_norm(self) -> torch.Tensor:
        return torch.linalg.vector_norm(self.numbers[1::2])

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
    piece = max(sum(each.numel() for each in tensors) // _PIECES, _SMALLEST_PIECE)
    return array_ops.scan(tensors, _reduce_piece, download, piece)


def download(vectors: Sequence[torch.Tensor]) -> list[list[float]]:
    """The values of one-dimensional tensors, for one host sync on each device."""
    lists: dict[int, list[float]] = {}
    for where in dict.fromkeys(vector.device for vector in vectors):
        here = {at: vector for at, vector in enumerate(vectors) if vector.device == where}
        parts = list(here.values())
        lists.update(zip(here, split(join(parts).tolist(), parts), strict=True))
    return [lists[at] for at in range(len(vectors))]


def join(vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One vector of several on a device. Given mixed dtypes, `cat` would copy each on its own."""
    widest = torch.float64 if any(each.itemsize == 8 for each in vectors) else torch.float32
    runs = (list(run) for _, run in itertools.groupby(vectors, operator.attrgetter("dtype")))
    return torch.cat([(torch.cat(run) if run[1:] else run[0]).to(widest) for run in runs])


def split(values: list[float], vectors: Sequence[torch.Tensor]) -> list[list[float]]:
    """The inverse of `join`, on the host."""
    ends = itertools.accumulate(map(len, vectors), initial=0)
    return [values[start:end] for start, end in itertools.pairwise(ends)]


def widest_dtype(where: torch.device) -> torch.dtype:
    return torch.float64 if where.type in ("cpu", "cuda") else torch.float32


def _view_of(tensor: torch.Tensor) -> device.View:
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return device.View(CODES[tensor.dtype], tensor.data_ptr(), tensor.shape, strides)


def _reduce_piece(piece: torch.Tensor) -> torch.Tensor:
    """The numbers of `array_ops.reduce_piece`, with one temporary in place of ten."""
    values = piece if piece.dtype == torch.float64 else piece.float()
    scratch = torch.empty_like(values)  # Summing flags would first widen them to int64.
    counts = [torch.ne(values, values, out=scratch).sum()]
    counts += [torch.eq(values, each, out=scratch).sum() for each in (math.inf, -math.inf)]
    absmax = torch.nan_to_num(values, 0.0, 0.0, 0.0, out=scratch).abs_().amax()
    scale = array_ops.scale_for(torch, absmax, values.dtype == torch.float64)
    return torch.stack([*counts, absmax, scratch.mul_(scale).square_().sum(), scale])
