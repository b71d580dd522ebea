"""Builds scan.cl for an OpenCL device, tests it there, and launches it."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from nanguard.kernels import device, selftest
from nanguard.kernels.figures import Figures
from nanguard.kernels.selftest import Pattern, ScanPath

_LARGEST_GROUP = 256


class Kernel:
    """The scan kernel on one device."""

    def __init__(
        self, context: cl.Context, target: cl.Device, group: int, options: Sequence[str] = ()
    ) -> None:
        with warnings.catch_warnings():
            # A compiler's remarks on our source are no concern of the user's. Errors still raise.
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = cl.Program(context, device.source())
            program.build([f"-DGROUP={group}", *options], devices=[target])
        self._kernel = cl.Kernel(program, device.KERNEL_NAME)
        self._group = group
        self._lock = threading.Lock()  # A kernel object holds its arguments until it is launched.

    def scan(
        self,
        queue: cl.CommandQueue,
        buffers: Sequence[Any],
        views: Sequence[device.View],
        wait_for: Sequence[cl.Event] = (),
    ) -> list[Figures]:
        """Scan after `wait_for` and all that is in the queue, with one transfer back."""
        plan = device.Plan(views, queue.device.max_compute_units)
        results = np.empty((plan.tasks, device.RESULT_FIELDS), np.int64)
        flags = cl.mem_flags
        table = cl.Buffer(queue.context, flags.READ_ONLY | flags.COPY_HOST_PTR, hostbuf=plan.table)
        output = cl.Buffer(queue.context, flags.WRITE_ONLY, results.nbytes)
        ready = [*wait_for, cl.enqueue_marker(queue)]  # The queue may be out of order.
        launches = []
        for first in range(0, len(views), device.SLOTS):
            slots = buffers[first : first + device.SLOTS]
            begin, end = plan.starts[first], plan.starts[first + len(slots)]
            # An empty array has no buffer. It reads nothing, nor do the unused slots.
            filled = [table if slot is None else slot for slot in slots]
            filled += [table] * (device.SLOTS - len(slots))
            size = (int(end - begin) * self._group,), (self._group,)
            with self._lock:
                for index, argument in enumerate([table, output, np.int64(begin), *filled]):
                    self._kernel.set_arg(index, argument)
                launches.append(cl.enqueue_nd_range_kernel(queue, self._kernel, *size, None, ready))
        cl.enqueue_copy(queue, results, output, wait_for=launches, is_blocking=True)
        return plan.figures(results)

    def scan_patterns(self, queue: cl.CommandQueue, cases: Sequence[Pattern]) -> list[Figures]:
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        buffers = [
            cl.Buffer(queue.context, flags, hostbuf=case.bits) if case.bits.size else None
            for case in cases
        ]
        return self.scan(queue, buffers, [device.view_of_pattern(case) for case in cases])


def trusted_kernel(queue: cl.CommandQueue) -> Kernel | None:
    """The kernel for a queue's device; None, after one warning, if it fails its self-test."""
    return _load(queue.context, queue.device)[0]


def scan_path(context: cl.Context, target: cl.Device) -> ScanPath:
    return _load(context, target)[1]


@functools.lru_cache(maxsize=16)  # An entry keeps its context alive.
def _load(context: cl.Context, target: cl.Device) -> tuple[Kernel | None, ScanPath]:
    name = target.name.strip()
    try:
        kernel = Kernel(context, target, _group_size(target))
        # On a queue of its own: the user's may be waiting for something.
        selftest.verify(functools.partial(kernel.scan_patterns, cl.CommandQueue(context, target)))
    except Exception as error:
        instead = "its arrays are copied to the host to be scanned"
        failure = selftest.warn_of(error, f"the OpenCL kernel on {name}", instead)
        return None, ScanPath(name, "a copy to the host", failure)
    return kernel, ScanPath(name, "OpenCL kernel")


def _group_size(target: cl.Device) -> int:
    if target.type & cl.device_type.CPU:
        return 1  # Each core then reads one contiguous range.
    limit = min(_LARGEST_GROUP, target.max_work_group_size, target.max_work_item_sizes[0])
    return 1 << (limit.bit_length() - 1)
