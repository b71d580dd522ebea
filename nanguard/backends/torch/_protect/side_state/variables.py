"""Reads the variables of the script's functions that are running."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

from nanguard.core.sites import is_user_file, locals_of

_MOST_ITEMS, _MOST_VARIABLES, _DEPTH = 16, 5000, 3
_MODULES_OWN = frozenset(vars(torch.nn.Module()))
_OPAQUE = (type, ModuleType, torch.Tensor, torch.optim.Optimizer)


class Variable(NamedTuple):
    name: str  # as the script would write it, such as "self.state[0]"
    value: Any
    file: str


def visible_variables() -> list[Variable]:
    """Those of the user's frames, innermost first, with the attributes and items that they hold.

    A name that several frames have is given once. Do not keep the result.
    """
    found: dict[str, Variable] = {}
    seen: set[int] = set()
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_user_file(file := frame.f_code.co_filename):
            level = [
                (name, value)
                for name, value in locals_of(frame).items()
                if name not in found and not name.startswith("__")
            ]
            for _ in range(_DEPTH):
                found.update((name, Variable(name, value, file)) for name, value in level)
                fresh = {id(value): (name, value) for name, value in level if id(value) not in seen}
                seen.update(fresh)
                level = [pair for each in fresh.values() for pair in _parts(*each)]
                del level[_MOST_VARIABLES:]
        frame = frame.f_back
    return list(found.values())


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, list | tuple) and len(value) <= _MOST_ITEMS:
        yield from ((f"{name}[{index}]", each) for index, each in enumerate(value))
    elif issubclass(kind, dict) and len(value) <= _MOST_ITEMS:
        yield from ((f"{name}[{key!r}]", each) for key, each in list(dict.items(value)))
    elif not issubclass(kind, _OPAQUE) and kind.__dictoffset__:
        attributes = dict(object.__getattribute__(value, "__dict__"))
        if issubclass(kind, torch.nn.Module):
            attributes = {k: v for k, v in attributes.items() if k not in _MODULES_OWN}
            attributes.update(value.named_children())
        yield from ((f"{name}.{key}", each) for key, each in attributes.items())
