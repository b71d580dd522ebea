"""The host's side of scan.cl, for OpenCL and CUDA alike: it plans tasks and reads their results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import numpy as np

from nanguard.kernels import formats
from nanguard.kernels.figures import Figures
from nanguard.kernels.selftest import Pattern

KERNEL_NAME = "nanguard_scan"
SLOTS = 32  # buffers in one OpenCL launch
RESULT_FIELDS = 7

_TASK_FIELDS = 7
_TASKS_PER_UNIT = 8  # enough to keep a compute unit busy, and to even out the load
_SMALLEST_TASK = 1 << 15
_LARGEST_TASK = 1 << 30  # the kernel counts in 32 bits within a task


def source() -> str:
    return resources.files(__package__).joinpath("scan.cl").read_text(encoding="utf-8")


class View(NamedTuple):
    """An array on a device. `offset` and `strides` are in bytes, and multiples of the item size.

    The offset is from the start of an OpenCL buffer; for CUDA it is the address.
    """

    element: int
    offset: int
    shape: Sequence[int]
    strides: Sequence[int]


def view_of(
    dtype: np.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]
) -> View | None:
    """The view of an array that is described in NumPy's terms; None if the kernel can't read it."""
    if issubclass(dtype.type, np.complexfloating):
        dtype = np.empty(0, dtype).real.dtype
        shape, strides = (*shape, 2), (*strides, dtype.itemsize)
    element = formats.OF_NUMPY[dtype]
    if not isinstance(element, int) or element & formats.SWAPPED:
        return None
    if any(place % dtype.itemsize for place in (offset, *strides)):
        return None
    return View(element, offset, shape, strides)


def view_of_pattern(case: Pattern, address: int = 0) -> View:
    offset = address + case.start * case.bits.itemsize
    return View(case.element, offset, case.view.shape, case.view.strides)


class Plan:
    """The tasks for some arrays: at least one each, and otherwise as many as fill the device.

    `table` goes to the device. Array `i` has the tasks from `starts[i]` up to `starts[i + 1]`.
    """

    def __init__(self, views: Sequence[View], compute_units: int) -> None:
        layouts = [_simplify(view) for view in views]
        share = sum(layout.size for layout in layouts) // (compute_units * _TASKS_PER_UNIT)
        size = min((share // _SMALLEST_TASK + 1) * _SMALLEST_TASK, _LARGEST_TASK)
        begins = [range(0, max(layout.size, 1), size) for layout in layouts]
        self.starts = np.cumsum([0, *map(len, begins)])
        self.tasks = int(self.starts[-1])
        self._repeats = np.array([layout.repeats for layout in layouts], np.int64)

        tasks: list[int] = []
        dims: list[int] = []
        for index, (view, layout) in enumerate(zip(views, layouts, strict=True)):
            dims_at = self.tasks * _TASK_FIELDS + len(dims)
            array = (index % SLOTS, layout.offset, view.element, dims_at, len(layout.dims))
            for begin in begins[index]:
                tasks += (*array, begin, min(begin + size, layout.size))
            dims += (number for dim in layout.dims for number in dim)
        self.table = np.array(tasks + dims, np.int64)

    def figures(self, results: np.ndarray) -> list[Figures]:
        """Each array's figures, from the kernel's int64 results."""
        results, starts = results.reshape(self.tasks, RESULT_FIELDS), self.starts[:-1]
        counts = np.add.reduceat(results[:, :3], starts) * self._repeats[:, None]
        top, squares = results[:, 3].astype(np.float64), results[:, 5].astype(np.uint64)
        top_exponent, exponent = results[:, 4].astype(np.intc), results[:, 6].astype(np.intc)
        with np.errstate(all="ignore"):
            absmax = np.maximum.reduceat(np.ldexp(top, top_exponent), starts)
            halved = np.maximum.reduceat(exponent, starts) // 2
            scaled = np.ldexp(squares, exponent - 2 * np.repeat(halved, np.diff(self.starts)))
            norm = np.ldexp(np.sqrt(np.add.reduceat(scaled, starts) * self._repeats), halved)
        columns = (*counts.T, absmax, np.maximum(norm, absmax))
        return list(zip(*(column.tolist() for column in columns), strict=True))


class _Layout(NamedTuple):
    offset: int
    size: int  # elements to read
    repeats: int  # how often broadcasting shows each element
    dims: list[tuple[int, int]]  # sizes and strides in elements, innermost first


def _simplify(view: View) -> _Layout:
    """The order of elements does not matter, so dimensions are flipped, sorted and merged."""
    if 0 in view.shape:
        return _Layout(view.offset, 0, 1, [])
    item_size, offset, repeats = formats.ITEM_SIZES[view.element], int(view.offset), 1
    dims: list[tuple[int, int]] = []
    for size, stride in sorted(zip(view.shape, view.strides, strict=True), key=lambda d: abs(d[1])):
        offset += min(0, (size - 1) * stride)
        stride = abs(stride) // item_size
        if size == 1 or stride == 0:
            repeats *= size
        elif dims and stride == dims[-1][0] * dims[-1][1]:
            dims[-1] = (dims[-1][0] * size, dims[-1][1])
        else:
            dims.append((size, stride))
    count = math.prod(size for size, _ in dims)
    return _Layout(offset, count, repeats, [] if dims == [(count, 1)] else dims)
