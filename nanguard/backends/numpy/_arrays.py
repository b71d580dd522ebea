"""Scans and copies the arrays of NumPy and its kin: SciPy's sparse arrays, PyOpenCL and CuPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from nanguard.core.frameworks import packages_of
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, figures, formats


def is_array(node: Any) -> bool:
    if isinstance(node, np.ndarray | np.generic | float | complex):
        return True
    return _is_sparse(node)


def is_inexact(array: Any) -> bool:
    if isinstance(array, float | complex):
        return True
    dtype = array.dtype
    if dtype.kind == "f":
        return True
    if dtype.kind == "O" or dtype.names:
        raise TypeError(f"arrays of dtype {dtype} are not supported; convert it to a float dtype")
    return formats.is_inexact(dtype)


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
    return ScanResult(names, *cpu.scan([_stored_values(each) for each in tensors]))


def measure(array: Any) -> Stats:
    if isinstance(array, float):
        return Stats._make(figures.of_number(float(array)))
    return Stats._make(cpu.measure(_stored_values(array)))


def to_numpy(array: Any) -> np.ndarray:
    return array.toarray() if _is_sparse(array) else np.asarray(array)


def duplicate(array: Any) -> Any:
    """A copy on the array's own device, to pass to `overwrite` later."""
    return array.copy()


def overwrite(array: Any, source: Any) -> None:
    """Put the values of `source`, a `duplicate`, back into `array`, in place."""
    array[...] = source


def _is_sparse(node: Any) -> bool:
    return "scipy" in packages_of(type(node)) and hasattr(type(node), "tocsr")


def _stored_values(array: Any) -> np.ndarray:
    """The elements that count, as a plain array on the host."""
    if type(array) is np.ndarray:
        return array
    if isinstance(array, np.ma.MaskedArray):
        return array.compressed()
    if _is_sparse(array):
        if array.format not in ("csr", "csc", "bsr", "coo") or not array.has_canonical_format:
            array = array.tocoo(copy=True)
            array.sum_duplicates()
        return array.data
    return np.asarray(array)
