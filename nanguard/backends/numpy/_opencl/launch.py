"""One kernel launch: its floating arrays as they were before it, and a way to run it again."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from nanguard.backends.numpy._arrays import opencl
from nanguard.backends.numpy._internals import arguments_of, enqueue_unseen
from nanguard.core.stats import Stats
from nanguard.kernels import cpu

_DTYPES = {"half": "f2", "float": "f4", "double": "f8", "cfloat_t": "f4", "cdouble_t": "f8"}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


class Launch:
    """Make it before the launch. `geometry` is what follows the kernel in the enqueue call."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        kernel: cl.Kernel,
        geometry: dict[str, Any],
        wait_for: Sequence[cl.Event],
    ) -> None:
        self.name: str = kernel.function_name
        self._queue, self._kernel, self._geometry = queue, kernel, geometry
        self._arguments = dict(arguments_of(kernel))
        self.arrays: dict[int, Array] = {}  # the floating buffers, by argument
        self._saved: dict[int, Array] = {}  # every buffer that the kernel may write, as it was
        ready = [*wait_for, cl.enqueue_marker(queue)]
        for index, (value, _, _) in sorted(self._arguments.items()):
            if not isinstance(value, cl.MemoryObjectHolder) or isinstance(value, cl.Image):
                continue
            dtype = self._dtype_of(index)
            size = value.get_info(cl.mem_info.SIZE) // dtype.itemsize
            array = Array(queue, size, dtype, data=value, events=list(ready))
            if dtype.kind == "f":
                self.arrays[index] = array
            if not self._info(index, "TYPE_QUALIFIER") & cl.kernel_arg_type_qualifier.CONST:
                self._saved[index] = opencl.duplicate(array)
        self.ready = [*ready, *(event for each in self._saved.values() for event in each.events)]

    @property
    def scalars(self) -> dict[int, float]:
        values = {index: argument.value for index, argument in self._arguments.items()}
        return {
            at: float(each) for at, each in values.items() if isinstance(each, float | np.floating)
        }

    @property
    def source(self) -> str:
        return self._kernel.program.source

    @property
    def options(self) -> str:
        options = cl.program_build_info.OPTIONS
        return self._kernel.program.get_build_info(self._queue.device, options)

    @property
    def own_source(self) -> str:
        """The program without comments, and without the bodies of its other kernels."""
        text = _COMMENT.sub(" ", self.source)
        for other in set(self._kernel.program.kernel_names.split(";")) - {self.name}:
            if found := re.search(rf"\b{re.escape(other)}\s*\([^{{;]*{{", text):
                text = text[: found.start()] + text[_end_of_block(text, found.end()) :]
        return text

    def argument_name(self, index: int) -> str:
        return self._info(index, "NAME")

    def before(self) -> dict[int, Stats]:
        return _scan({index: self._saved.get(index, each) for index, each in self.arrays.items()})

    def inputs(self) -> dict[int, Stats]:
        """The arrays that the launch left alone. What an output held before may be garbage."""
        now, spoilt = _scan(self.arrays), self.newly_bad()
        return {at: was for at, was in self.before().items() if was == now[at] and at not in spoilt}

    def newly_bad(self, outputs: dict[int, Array] | None = None) -> dict[int, Stats]:
        """The NaN and Inf that the launch wrote, by argument. A fresh buffer may hold any bits."""
        outputs = outputs or self.arrays
        written = {index: outputs[index] for index in self.arrays if index in self._saved}
        bad = {index: stats for index, stats in _scan(written).items() if not stats.finite}
        earlier = _scan({index: self._saved[index] for index in bad})
        fresh = {
            index: _new_faults(self._saved[index], written[index])
            for index, stats in bad.items()
            if stats.nan or stats != earlier[index]  # An untouched mask is not worth downloading.
        }
        return {index: stats for index, stats in fresh.items() if not stats.finite}

    def run_again(self, source: str, options: str) -> dict[int, Stats] | None:
        """`newly_bad` for a variant of the kernel, on copies; None if it does not compile."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = cl.Program(self._queue.context, source).build(options)
        except cl.Error:
            return None
        kernel = cl.Kernel(program, self.name)
        copies = {index: opencl.duplicate(each) for index, each in self._saved.items()}
        for index, argument in self._arguments.items():
            argument.set_on(kernel, copies[index].base_data if index in copies else argument.value)
        self._queue.finish()
        enqueue_unseen(self._queue, kernel, **self._geometry)
        return self.newly_bad(copies)

    @property
    def can_run_again(self) -> bool:
        """Images and shared virtual memory are not copied, so a rerun would write the script's."""
        kinds = (cl.Image, cl.SVMPointer)
        return not any(isinstance(each.value, kinds) for each in self._arguments.values())

    def _info(self, index: int, field: str) -> Any:
        return self._kernel.get_arg_info(index, getattr(cl.kernel_arg_info, field))

    def _dtype_of(self, index: int) -> np.dtype:
        """The dtype of a pointer to floats or to vectors of them; bytes for any other."""
        name = self._info(index, "TYPE_NAME").rstrip("* ")
        if alias := re.search(rf"\btypedef\s+(\w+)\s+{re.escape(name)}\s*;", self.source):
            name = alias[1]
        # A 3-vector has a fourth element, of no defined value.
        return np.dtype(_DTYPES.get(re.sub(r"(2|4|8|16)$", "", name), "u1"))


def _scan(arrays: dict[int, Array]) -> dict[int, Stats]:
    rows = opencl.scan(list(arrays.values()))
    return dict(zip(arrays, map(Stats._make, rows), strict=True))


def _new_faults(before: Array, after: Array) -> Stats:
    """By bits: a NaN that is written over a garbage NaN is still new."""
    old, new = opencl.to_numpy(before), opencl.to_numpy(after)
    bits = f"u{new.itemsize}"
    return Stats._make(cpu.measure(new[new.view(bits) != old.view(bits)]))


def _end_of_block(text: str, position: int) -> int:
    """Just past the brace that closes the block open at `position`."""
    depth = 1
    for brace in re.compile("[{}]").finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.end()
    return len(text)
