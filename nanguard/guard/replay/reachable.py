"""What a step function's code can reach, which is what a replay could disturb."""

from __future__ import annotations

import contextlib
import dis
import inspect
import io
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_DRAWING = frozenset({"__next__", "get_next", "popleft", "get_nowait"})
# `next(model.parameters()).device` and its like take nothing away.
_FRESH_ITERATORS = frozenset({"parameters", "buffers", "children", "values", "keys", "items"})


class ReachableNames:
    """The globals, closure variables and attributes of `self` that the function's code names."""

    def __init__(self, step: Callable[..., Any]) -> None:
        function = inspect.unwrap(getattr(step, "__func__", getattr(step, "func", step)))
        code = getattr(function, "__code__", None)
        self._codes = [] if code is None else list(_with_nested(code))
        self.names = sorted({name for each in self._codes for name in each.co_names})
        owner = getattr(getattr(step, "__self__", None), "__dict__", {})
        self._tables = [getattr(function, "__globals__", {}), owner]
        self._cells = getattr(function, "__closure__", None) or ()

    def values(self) -> list[Any]:
        return [value for *_, value in (*self._entries(), *self._contents())]

    def draws_data(self) -> bool:
        iterators = (each for each in self.values() if isinstance(each, Iterator))
        return (
            not _DRAWING.isdisjoint(self.names)
            or any(map(_calls_next, self._codes))
            or any(not isinstance(each, io.IOBase) for each in iterators)
        )

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes the body's assignments to these names, and its changes to their containers."""
        entries, contents = self._entries(), self._contents()
        kinds = (list, dict, set, deque)
        containers = [(each, each.copy()) for each in self.values() if type(each) in kinds]
        try:
            yield
        finally:
            for table, name, value in entries:
                table[name] = value
            for cell, value in contents:
                cell.cell_contents = value
            for container, saved in containers:
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(saved)

    def _entries(self) -> list[tuple[dict[str, Any], str, Any]]:
        return [(t, name, t[name]) for t in self._tables for name in self.names if name in t]

    def _contents(self) -> list[tuple[Any, Any]]:
        found = []
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # not yet assigned
                found.append((cell, cell.cell_contents))
        return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _calls_next(code: CodeType) -> bool:
    if "next" not in code.co_names:
        return False
    names = [str(each.argval) for each in dis.get_instructions(code) if "LOAD_" in each.opname]
    calls = (at for at, name in enumerate(names) if name == "next")
    return any(_FRESH_ITERATORS.isdisjoint(names[at + 1 : at + 5]) for at in calls)
