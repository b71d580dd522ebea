"""Copies of a tree, for undoing a step and for rolling back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from nanguard.backends.numpy._arrays import duplicate, overwrite
from nanguard.core.scan import to_numpy
from nanguard.core.tree import flatten


class Snapshot:
    """The arrays' contents, and the containers' too: a step may rebind `params["w"]`."""

    def __init__(self, tree: Any, *, on_host: bool = False) -> None:
        names, arrays = flatten(tree, inexact_only=False, strict=False)
        self._containers = [(each, each.copy()) for each in _containers(tree)]
        self._arrays = arrays
        self._copies = [_copy(array, on_host) for array in arrays]
        self.values = dict(zip(names, self._copies, strict=True))

    def restore(self) -> None:
        for container, contents in self._containers:
            if isinstance(container, list):
                container[:] = contents
            else:
                container.clear()
                container.update(contents)
        for array, saved in zip(self._arrays, self._copies, strict=True):
            if saved is not array:
                assign(array, saved)


def assign(array: Any, values: Any) -> None:
    """Overwrites an array, on any device, with one from there or from the host."""
    if isinstance(values, np.ndarray) and is_on_device(array):
        array.set(np.require(values, array.dtype, "F" if array.flags.f_contiguous else "C"))
    else:
        overwrite(array, values)


def is_on_device(array: Any) -> bool:
    """PyOpenCL's and CuPy's arrays both take values from the host through `set`."""
    return hasattr(array, "set")


def is_writable(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    return not isinstance(array, np.generic | float | complex)


def _copy(array: Any, on_host: bool) -> Any:
    if not is_writable(array):
        return array
    return to_numpy(array) if on_host and is_on_device(array) else duplicate(array)


def _containers(node: Any) -> Iterator[Any]:
    is_instance = dataclasses.is_dataclass(node) and not isinstance(node, type)
    if is_instance or isinstance(node, SimpleNamespace):
        node = getattr(node, "__dict__", None)
    if isinstance(node, dict | list):
        yield node
    if isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _containers(child)
