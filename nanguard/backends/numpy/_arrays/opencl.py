"""Scans and copies PyOpenCL arrays, after their pending events and the work in their queues."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyopencl as cl
from pyopencl.array import Array, to_device

from nanguard.core.frameworks import Device
from nanguard.kernels import cpu, device, opencl
from nanguard.kernels.figures import Figures


def is_array(node: object) -> bool:
    return isinstance(node, Array)


def scan(arrays: Sequence[Array]) -> list[Figures]:
    """One transfer for each queue. What the kernel cannot read is scanned on the host."""
    rows: dict[int, Figures] = {}
    by_queue: dict[cl.CommandQueue, dict[int, device.View]] = {}
    for index, array in enumerate(arrays):
        view = _view_of(array)
        if view is None:
            rows[index] = cpu.measure(to_numpy(array))
        else:
            by_queue.setdefault(_queue_of(array), {})[index] = view
    for queue, views in by_queue.items():
        found = _scan_on(queue, [arrays[index] for index in views], list(views.values()))
        rows.update(zip(views, found, strict=True))
    return [rows[index] for index in range(len(arrays))]


def to_numpy(array: Array) -> np.ndarray:
    return _download(array)[1] if array.size else np.empty(array.shape, array.dtype)


def duplicate(array: Array) -> Array:
    queue = _queue_of(array)
    if not array.flags.forc:  # PyOpenCL copies only contiguous arrays.
        return to_device(queue, to_numpy(array).copy())
    return array.copy(queue=queue)


def overwrite(array: Array, source: Array) -> None:
    if not array.size:
        return
    if array.flags.forc and array.strides == source.strides:
        offsets = {"dst_offset": array.offset, "src_offset": source.offset}
        ready = [*array.events, *source.events]
        copy = functools.partial(cl.enqueue_copy, _queue_of(array), array.base_data)
        array.add_event(copy(source.base_data, byte_count=array.nbytes, wait_for=ready, **offsets))
    else:
        span, values = _download(array)
        values[...] = to_numpy(source)
        cl.enqueue_copy(_queue_of(array), array.base_data, span, dst_offset=_span_of(array)[0])


def devices() -> Iterator[Device]:
    try:
        platforms = cl.get_platforms()
    except cl.LogicError:  # PyOpenCL is installed, but no driver is.
        return
    for target in (each for platform in platforms for each in platform.get_devices()):
        context = cl.Context([target])
        upload = functools.partial(to_device, cl.CommandQueue(context))
        yield Device(opencl.scan_path(context, target), upload)


def _view_of(array: Array) -> device.View | None:
    if isinstance(array.base_data, cl.Buffer) and array.base_data.flags & cl.mem_flags.WRITE_ONLY:
        return None  # A kernel's reading of it is undefined.
    return device.view_of(array.dtype, array.offset, array.shape, array.strides)


def _scan_on(
    queue: cl.CommandQueue, arrays: list[Array], views: list[device.View]
) -> list[Figures]:
    kernel = opencl.trusted_kernel(queue)
    if kernel is None:
        return [cpu.measure(to_numpy(array)) for array in arrays]
    pending = [event for array in arrays for event in array.events]
    return kernel.scan(queue, [array.base_data for array in arrays], views, pending)


def _queue_of(array: Array) -> cl.CommandQueue:
    return array.queue or _spare_queue(array.context)


@functools.lru_cache(maxsize=16)
def _spare_queue(context: cl.Context) -> cl.CommandQueue:
    return cl.CommandQueue(context, context.devices[0])


def _span_of(array: Array) -> tuple[int, int]:
    """The first byte of the buffer that the array uses, and the byte after its last."""
    reach = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = array.offset + sum(step for step in reach if step < 0)
    return first, first + sum(map(abs, reach)) + array.dtype.itemsize


def _download(array: Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes that the array spans, and its view of them. `get` refuses strided arrays."""
    queue, (first, end) = _queue_of(array), _span_of(array)
    span = np.empty(end - first, np.uint8)
    ready = [*array.events, cl.enqueue_marker(queue)]
    cl.enqueue_copy(queue, span, array.base_data, src_offset=first, wait_for=ready)
    return span, np.ndarray(array.shape, array.dtype, span, array.offset - first, array.strides)
