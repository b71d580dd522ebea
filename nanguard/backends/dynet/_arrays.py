"""Scans DyNet's parameters and expressions. DyNet hands out their values only as copies."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import _dynet  # Importing `dynet` would initialise the library, ahead of the user's settings.
import numpy as np

from nanguard.core.frameworks import SAME_NAME, Device
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu

_PARAMETERS = (_dynet.Parameters, _dynet.LookupParameters)


def is_array(node: Any) -> bool:
    return isinstance(node, (*_PARAMETERS, _dynet.Expression))


def is_inexact(array: Any) -> bool:
    return True


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, _dynet.Tensor):
        return [(SAME_NAME, node.as_numpy())]
    if hasattr(node, "param_collection"):  # the RNN and softmax builders
        node = node.param_collection()
    if not isinstance(node, _dynet.ParameterCollection):
        return None
    parameters = [*node.parameters_list(), *node.lookup_parameters_list()]
    return [(each.name().strip("/").replace("/", "."), each) for each in parameters]


def scan_tensors(names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
    return ScanResult(names, [measure(each) for each in tensors])


def measure(array: Any) -> Stats:
    return Stats._make(cpu.measure(to_numpy(array)))


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(array.as_array() if isinstance(array, _PARAMETERS) else array.npvalue())


def from_numpy(values: np.ndarray, dtype: str) -> _dynet.Expression:
    """An input of the current graph. DyNet has float32 alone."""
    return _dynet.inputTensor(values)


def duplicate(array: Any) -> Any:
    return array  # An expression is constant, and a parameter exists only in its collection.


def devices() -> Iterator[Device]:
    yield Device(cpu.scan_path(), _dynet.inputTensor)
