"""Reads the variables of the script's functions that are running."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from nanguard.core.sites import is_user_file, locals_of

_MOST_ITEMS, _MOST_VARIABLES, _DEPTH = 16, 5000, 3


class Variable(NamedTuple):
    name: str  # as the script would write it, such as "self.state[0]"
    value: Any
    file: str
    level: int  # of its frame; that of a caller is higher


class VariableReader:
    """Knows Python's numbers and NumPy's arrays. An adapter's subclass adds its own tensors."""

    opaque: tuple[type, ...] = (type, ModuleType, np.ndarray)  # whose attributes are not read
    finite_test = "math.isfinite(loss)"

    def attributes(self, value: Any) -> dict[str, Any]:
        return dict(object.__getattribute__(value, "__dict__"))

    def array(self, value: Any) -> Any:
        """The value as an array of floats that can be scanned, or None."""
        return value if type(value) is np.ndarray and value.dtype.kind in "fc" else None

    def is_finite(self, value: Any) -> bool | None:
        """None for what is no single number."""
        kind = type(value)
        if issubclass(kind, float | np.floating) or (
            kind is np.ndarray and value.ndim == 0 and value.dtype.kind == "f"
        ):
            return math.isfinite(value)
        return True if kind is int else None

    def is_total(self, value: Any) -> bool:
        """Whether it adds up what it is given, as a metric does."""
        return False

    def is_computed(self, value: Any) -> bool:
        """Whether the array itself shows that the model made it."""
        return False

    def reset(self, name: str, value: Any) -> str:
        """How to take NaN and Inf out of a variable."""
        return f"set {name} = np.nan_to_num({name}, posinf=0, neginf=0)"

    def visible(self) -> list[Variable]:
        """Those of the user's frames, innermost first, with their attributes and items.

        A name that several frames have is given once. Do not keep the result.
        """
        found: dict[str, Variable] = {}
        seen: set[int] = set()
        frame: FrameType | None = sys._getframe(1)
        level = 0
        while frame is not None:
            if is_user_file(file := frame.f_code.co_filename):
                level += 1
                named = [
                    (name, value)
                    for name, value in locals_of(frame).items()
                    if name not in found and not name.startswith("__")
                ]
                for _ in range(_DEPTH):
                    found.update((name, Variable(name, it, file, level)) for name, it in named)
                    fresh = {id(it): (name, it) for name, it in named if id(it) not in seen}
                    seen.update(fresh)
                    named = [pair for each in fresh.values() for pair in self._parts(*each)]
                    del named[_MOST_VARIABLES:]
            frame = frame.f_back
        return list(found.values())

    def _parts(self, name: str, value: Any) -> list[tuple[str, Any]]:
        # Compiled classes may deny their table, and a subclass may do anything when it is read.
        with contextlib.suppress(Exception):
            return list(self._read_parts(name, value))
        return []

    def _read_parts(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, list | tuple) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
        elif issubclass(kind, dict) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{key!r}]", each) for key, each in list(dict.items(value)))
        elif not issubclass(kind, self.opaque) and kind.__dictoffset__:
            yield from ((f"{name}.{key}", each) for key, each in self.attributes(value).items())
