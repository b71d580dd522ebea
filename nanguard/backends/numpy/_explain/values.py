"""Which value of the trace each live array holds, through views and in-place writes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nanguard.core.scan import measure
from nanguard.core.stats import Stats
from nanguard.core.tree import arrays
from nanguard.diagnosis.trace import Trace, Value


def is_tracked(item: Any) -> bool:
    if isinstance(item, np.ndarray | np.generic):
        return item.dtype.kind in "biufc"
    return isinstance(item, float) or (isinstance(item, int) and abs(item) < 2**63)


@dataclass
class _Memory:
    """An allocation: the value that it began with, and those written into it since."""

    values: list[Value] = field(default_factory=list)
    version: int = 0


class Values:
    def __init__(self, trace: Trace, params: Sequence[Any]) -> None:
        self._trace = trace
        self._known: dict[int, tuple[Value, int]] = {}
        self._memory: dict[int, _Memory] = {}
        self._alive: list[Any] = []  # numbers, so that their ids stay theirs; weak references
        self._at_start: dict[int, Stats] = {}
        for tree in params:
            for name, array in arrays(tree):
                self._at_start[id(array)] = self._add_leaf(array, "parameter", name).stats

    def name_inputs(self, arguments: Any) -> None:
        for _, array in arrays(arguments, strict=False):
            if is_tracked(array):
                self._add_leaf(array, "input")

    def has_worsened(self, array: Any) -> bool:
        return sum(measure(array)[:3]) > sum(self._at_start.get(id(array), Stats())[:3])

    def of(self, array: Any) -> Value:
        value, version = self._known.get(id(array), (None, 0))
        memory = self._memory.get(id(_root(array)))
        if value is not None and (memory is None or memory.version == version):
            return value
        if memory is None:
            is_array = isinstance(array, np.ndarray | np.generic)
            return self._add_leaf(array, "input" if is_array else "constant")
        # A view that we did not see being made, or one whose memory has been written since.
        sources = [value, *memory.values[version - memory.version :]] if value else [*memory.values]
        record = self._trace.record("move", sources, [None] * len(sources), [array], name="view")
        self.bind([array], record.outputs)
        return record.outputs[0]

    def bind(self, outputs: Sequence[Any], values: Sequence[Value], in_place: bool = False) -> None:
        for array, value in zip(outputs, values, strict=True):
            root = _root(array)
            if isinstance(array, np.ndarray) and (in_place or array is root):
                self._forget_when_freed(root, self._memory)
                memory = self._memory.setdefault(id(root), _Memory())
                memory.values.append(value)
                memory.version += in_place
            self._forget_when_freed(array, self._known)
            self._known[id(array)] = (value, self._memory.get(id(root), _Memory()).version)

    def _add_leaf(self, array: Any, role: str, name: str = "") -> Value:
        value = self._trace.leaf(array, role, name)
        if not isinstance(array, int):
            self.bind([array], [value])
        return value

    def _forget_when_freed(self, array: Any, table: dict[int, Any]) -> None:
        if not isinstance(array, np.ndarray):
            self._alive.append(array)
        elif id(array) not in table:
            key = id(array)
            self._alive.append(weakref.ref(array, lambda _: table.pop(key, None)))


def _root(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array
