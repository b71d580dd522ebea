"""Scans and copies CuPy arrays, on the GPU that holds each and on its current stream."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import cupy
import numpy as np

from nanguard.core.frameworks import Device
from nanguard.kernels import array_ops, cuda, device
from nanguard.kernels.figures import Figures

_CUDA = cuda.Framework(
    name="CuPy",
    select=cupy.cuda.Device,
    stream=lambda: cupy.cuda.get_current_stream().ptr,
    upload=cupy.asarray,
    empty=lambda size: cupy.empty(size, np.int64),
    address=lambda array: array.data.ptr,
    download=cupy.asnumpy,
)


def is_array(node: object) -> bool:
    return isinstance(node, cupy.ndarray)


def scan(arrays: Sequence[cupy.ndarray]) -> list[Figures]:
    """One transfer for each GPU."""
    rows: dict[int, Figures] = {}
    for gpu in {array.device.id for array in arrays}:
        places = [index for index, array in enumerate(arrays) if array.device.id == gpu]
        rows.update(zip(places, _scan_on(gpu, [arrays[at] for at in places]), strict=True))
    return [rows[index] for index in range(len(arrays))]


def to_numpy(array: cupy.ndarray) -> np.ndarray:
    return cupy.asnumpy(array)


def duplicate(array: cupy.ndarray) -> cupy.ndarray:
    with array.device:
        return array.copy()


def overwrite(array: cupy.ndarray, source: cupy.ndarray) -> None:
    with array.device:
        array[...] = source


def devices() -> Iterator[Device]:
    def upload(gpu: int, values: np.ndarray) -> cupy.ndarray:
        with cupy.cuda.Device(gpu):
            return cupy.asarray(values)

    for gpu in range(cupy.cuda.runtime.getDeviceCount() if cupy.is_available() else 0):
        yield Device(cuda.scan_path(_CUDA, gpu), functools.partial(upload, gpu))


def _scan_on(gpu: int, arrays: list[cupy.ndarray]) -> list[Figures]:
    kernel = cuda.trusted_kernel(_CUDA, gpu)
    if kernel:
        views = [device.view_of(a.dtype, a.data.ptr, a.shape, a.strides) for a in arrays]
        if None not in views:
            return kernel.scan([view for view in views if view])
    with cupy.cuda.Device(gpu):
        real = [cupy.stack([a.real, a.imag]) if a.dtype.kind == "c" else a for a in arrays]
        return array_ops.scan(real, _reduce_piece, lambda rows: cupy.stack(rows).get())


def _reduce_piece(piece: cupy.ndarray) -> cupy.ndarray:
    is_float64 = piece.dtype == np.float64
    values = piece if is_float64 else piece.astype(np.float32, copy=False)
    return array_ops.reduce_piece(cupy, values, is_float64)
