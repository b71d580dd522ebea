"""The scan of host memory: by the C extension where it was built, otherwise by NumPy."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nanguard.kernels import formats, numpy_scan, selftest
from nanguard.kernels.figures import Figures, combine, unpack
from nanguard.kernels.selftest import Pattern, ScanPath

Formats = Mapping[Any, formats.Format | None]

_NDARRAY = (np.ndarray,)


def scan(arrays: Sequence[np.ndarray]) -> tuple[Sequence[Figures] | bytes, Figures]:
    """The figures of each floating or complex array, and their total."""
    found = scan_in_place(arrays, _NDARRAY, formats.OF_NUMPY)
    if found:
        return found
    rows = [measure(array) for array in arrays]
    return rows, combine(rows)


def measure(array: np.ndarray) -> Figures:
    """The figures of one floating or complex array."""
    found = scan_in_place((array,), _NDARRAY, formats.OF_NUMPY)
    if found:
        return found[1]
    array = _as_real(array)
    return measure_bits(array, formats.OF_NUMPY[array.dtype])


def measure_bits(bits: np.ndarray, element: formats.Format | None) -> Figures:
    """The figures of an array read as `element`, whatever its own dtype of that size."""
    found = scan_in_place((bits,), _NDARRAY, {bits.dtype: element})
    return found[1] if found else numpy_scan.measure(bits, element)


def scan_in_place(
    arrays: Sequence[Any], types: tuple[type, ...], table: Formats
) -> tuple[bytes, Figures] | None:
    """One call into the C extension (see _cpu.pyi). None if it is absent or cannot read them."""
    function, threads, _ = _load()
    return function(arrays, types, table, threads) if function else None


def scan_path() -> ScanPath:
    return _load()[2]


def _as_real(array: np.ndarray) -> np.ndarray:
    """A complex array as a view of pairs of real numbers."""
    if not formats.is_inexact(array.dtype):
        raise TypeError(f"cannot scan an array of dtype {array.dtype}")
    if "complex" not in array.dtype.name:
        return array
    if not issubclass(array.dtype.type, np.complexfloating):  # the 32-bit ones of ml_dtypes
        array = array.astype(np.complex64)
    return array[..., None].view(array.real.dtype)


@functools.cache
def _load() -> tuple[Callable[..., Any] | None, int, ScanPath]:
    try:
        from nanguard.kernels import _cpu
    except ImportError:
        return None, 1, ScanPath("cpu", "NumPy (the C extension is not built)")

    def scan_pattern(case: Pattern) -> Figures:
        found = _cpu.scan([case.view], _NDARRAY, {case.bits.dtype: case.element}, 1)
        if found is None:
            raise TypeError(f"{case.name} could not be read")
        return next(iter(unpack(found[0])))

    instructions, threads = _cpu.select_instructions(True), _usable_threads()
    try:
        selftest.verify(lambda cases: [scan_pattern(case) for case in cases])
    except Exception as error:
        failure = selftest.warn_of(error, "the C extension", "NumPy scans instead, more slowly")
        return None, 1, ScanPath("cpu", "NumPy", failure)
    method = f"C extension ({instructions}, {threads} thread{'s' * (threads > 1)})"
    return _cpu.scan, threads, ScanPath("cpu", method)


def _usable_threads() -> int:
    """The process's cores, or OMP_NUM_THREADS: launchers set it to share cores among ranks."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cores or 1, int(limit) if limit.isdecimal() else 16))
