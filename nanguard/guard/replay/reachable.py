"""The values that one function's own code names."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any


class ReachableNames:
    """The globals, closure variables and attributes of `self` that the function's code names."""

    def __init__(self, step: Callable[..., Any]) -> None:
        function = inspect.unwrap(getattr(step, "__func__", getattr(step, "func", step)))
        code = getattr(function, "__code__", None)
        self._codes = [] if code is None else list(with_nested(code))
        self.names = sorted({name for each in self._codes for name in each.co_names})
        owner = getattr(getattr(step, "__self__", None), "__dict__", {})
        self._tables = [getattr(function, "__globals__", {}), owner]
        self._cells = getattr(function, "__closure__", None) or ()

    def values(self) -> list[Any]:
        return [value for *_, value in (*self._entries(), *self._contents())]

    def _entries(self) -> list[tuple[dict[str, Any], str, Any]]:
        return [(t, name, t[name]) for t in self._tables for name in self.names if name in t]

    def _contents(self) -> list[tuple[Any, Any]]:
        found = []
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # not yet assigned
                found.append((cell, cell.cell_contents))
        return found


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)
