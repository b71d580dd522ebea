"""Scans and copies the arrays of NumPy and its kin: SciPy's sparse arrays, PyOpenCL and CuPy."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from nanguard.core.frameworks import Device, packages_of
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu, figures, formats

# Each is imported on meeting its library's arrays. They offer the same functions.
_DEVICE_MODULES = {
    "pyopencl": "nanguard.backends.numpy._arrays.opencl",
    "cupy": "nanguard.backends.numpy._arrays.cupy",
}


def is_array(node: Any) -> bool:
    if isinstance(node, np.ndarray | np.generic | float | complex) or _is_sparse(node):
        return True
    module = _device_module(node)
    return module is not None and module.is_array(node)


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
    bases = {base.__name__ for base in type(node).__mro__}
    if "pyopencl" in packages_of(type(node)) and bases & {"MemoryObjectHolder", "SVMPointer"}:
        raise TypeError("an OpenCL buffer has no dtype; wrap it in a pyopencl.array.Array")
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
    found = cpu.scan_in_place(tensors, (np.ndarray,), formats.OF_NUMPY)
    if found:
        return ScanResult(names, *found)
    values = [_stored_values(each) for each in tensors]
    modules = [_device_module(each) for each in values]
    rows = {}
    for module in set(modules):
        own = [each for each, its in zip(values, modules, strict=True) if its is module]
        rows[module] = iter(module.scan(own) if module else figures.unpack(cpu.scan(own)[0]))
    return ScanResult(names, [next(rows[module]) for module in modules])


def measure(array: Any) -> Stats:
    if isinstance(array, float):
        return Stats._make(figures.of_number(float(array)))
    values = _stored_values(array)
    module = _device_module(values)
    return Stats._make(module.scan([values])[0] if module else cpu.measure(values))


def to_numpy(array: Any) -> np.ndarray:
    dense = array.toarray() if _is_sparse(array) else array
    module = _device_module(dense)
    return module.to_numpy(dense) if module else np.asarray(dense)


def from_numpy(values: np.ndarray, dtype: str) -> np.ndarray:
    is_widened = values.dtype.kind in "fc" and values.dtype.name != dtype
    if is_widened and not formats.is_inexact(np.dtype(dtype)):
        raise ValueError(f"{dtype!r} is not a floating dtype")
    return values.astype(dtype) if is_widened else values


def devices() -> Iterator[Device]:
    yield Device(cpu.scan_path(), np.array)


def duplicate(array: Any) -> Any:
    """A copy on the array's own device, to pass to `overwrite` later."""
    module = _device_module(array)
    return module.duplicate(array) if module else copy.deepcopy(array)


def overwrite(array: Any, source: Any) -> None:
    """Put the values of `source`, a `duplicate`, back into `array`, in place."""
    if _is_sparse(array):
        vars(array).update(vars(source.copy()))  # The pattern may have changed with the values.
    elif module := _device_module(array):
        module.overwrite(array, source)
    else:
        array[...] = source


def _device_module(array: Any) -> ModuleType | None:
    if not isinstance(array, np.ndarray | np.generic):
        for package in packages_of(type(array)):
            if package in _DEVICE_MODULES:
                return importlib.import_module(_DEVICE_MODULES[package])
    return None


def _is_sparse(node: Any) -> bool:
    kind = type(node)
    return hasattr(kind, "tocsr") and not {"scipy", "cupyx"}.isdisjoint(packages_of(kind))


def _stored_values(array: Any) -> Any:
    """The elements that count, as a dense array on the same device."""
    if type(array) is np.ndarray or _device_module(array):
        return array
    if isinstance(array, np.ma.MaskedArray):
        return array.compressed()
    if _is_sparse(array):
        if array.format not in ("csr", "csc", "bsr", "coo") or not array.has_canonical_format:
            array = array.tocoo(copy=True)
            with np.errstate(all="ignore"):
                array.sum_duplicates()  # They may add up to Inf.
        return array.data
    return np.asarray(array)
