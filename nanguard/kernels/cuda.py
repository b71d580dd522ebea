"""Compiles scan.cl for CUDA with NVRTC, tests it on a GPU, and launches it on the caller's stream.

It is used only where NANGUARD_CUDA_KERNEL=1. Memory comes from the caller's own framework, whose
allocator already orders it with that stream.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from nanguard.kernels import device, selftest
from nanguard.kernels.figures import Figures
from nanguard.kernels.selftest import Pattern, ScanPath

SWITCH = "NANGUARD_CUDA_KERNEL"
GROUP = 256


class Framework(NamedTuple):
    """What the kernel needs of torch or CuPy. All but `select` act on the selected GPU."""

    name: str
    select: Callable[[int], AbstractContextManager[Any]]
    stream: Callable[[], int]
    upload: Callable[[np.ndarray], Any]  # int64 or uint8 values, without waiting
    empty: Callable[[int], Any]  # that many int64
    address: Callable[[Any], int]
    download: Callable[[Any], np.ndarray]


class Kernel:
    """The scan kernel on one GPU. `enqueue` takes the stream, the grid size and two addresses."""

    def __init__(
        self,
        framework: Framework,
        index: int,
        compute_units: int,
        enqueue: Callable[[int, int, int, int], None],
    ) -> None:
        self._framework = framework
        self._index = index
        self._compute_units = compute_units
        self._enqueue = enqueue

    def launch(self, views: Sequence[device.View]) -> tuple[device.Plan, Any]:
        """One launch for all the arrays. The results stay on the GPU, for the plan to read."""
        framework, plan = self._framework, device.Plan(views, self._compute_units)
        with framework.select(self._index):
            table = framework.upload(plan.table)
            results = framework.empty(plan.tasks * device.RESULT_FIELDS)
            addresses = framework.address(table), framework.address(results)
            self._enqueue(framework.stream(), plan.tasks, *addresses)
        return plan, results

    def scan(self, views: Sequence[device.View]) -> list[Figures]:
        plan, results = self.launch(views)
        with self._framework.select(self._index):
            return plan.figures(self._framework.download(results))

    def scan_patterns(self, cases: Sequence[Pattern]) -> list[Figures]:
        with self._framework.select(self._index):
            uploaded = [self._framework.upload(case.bits.view(np.uint8)) for case in cases]
        addresses = map(self._framework.address, uploaded)
        return self.scan(list(map(device.view_of_pattern, cases, addresses)))


def trusted_kernel(framework: Framework, index: int) -> Kernel | None:
    """The kernel for a GPU; None if it is not asked for or, after a warning, fails its test."""
    return _load(framework, index)[0] if _is_asked_for() else None


def scan_path(framework: Framework, index: int) -> ScanPath:
    if _is_asked_for():
        return _load(framework, index)[1]
    return ScanPath(f"cuda:{index}", f"{framework.name} operations")


def compile_for(architecture: str) -> Any:
    """The kernel's object code for an architecture such as "sm_80". This needs no GPU."""
    from cuda.core import Program, ProgramOptions

    settings = ProgramOptions(arch=architecture, define_macro=f"GROUP={GROUP}")
    return Program(device.source(), "c++", settings).compile("cubin")


def _is_asked_for() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("1", "true", "yes", "on")


@functools.cache
def _load(framework: Framework, index: int) -> tuple[Kernel | None, ScanPath]:
    name, fallback = f"cuda:{index}", f"{framework.name} operations"
    try:
        kernel = _build(framework, index)
        selftest.verify(kernel.scan_patterns)
    except Exception as error:
        if isinstance(error, ImportError):
            error = ImportError(f"{error}; the kernel needs the extra nanguard[cuda]")
        failure = selftest.warn_of(error, f"the CUDA kernel on {name}", f"{fallback} scan instead")
        return None, ScanPath(name, fallback, failure)
    return kernel, ScanPath(name, "CUDA kernel")


def _build(framework: Framework, index: int) -> Kernel:
    from cuda import core

    gpu = core.Device(index)
    with framework.select(index):  # It undoes `set_current` on leaving.
        gpu.set_current()
        function = compile_for(f"sm_{gpu.arch}").get_kernel(device.KERNEL_NAME)

    def enqueue(stream: int, tasks: int, table: int, results: int) -> None:
        gpu.set_current()  # A new thread has no context until it makes one current.
        core.launch(
            core.Stream.from_handle(stream) if stream else core.LEGACY_DEFAULT_STREAM,
            core.LaunchConfig(grid=tasks, block=GROUP),
            function,
            *(np.uint64(table), np.uint64(results), np.int64(0)),
        )

    return Kernel(framework, index, gpu.properties.multiprocessor_count, enqueue)
