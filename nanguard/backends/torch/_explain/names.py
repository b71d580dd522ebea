"""What the script calls a tensor: a variable of its own, or a place in the batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch

from nanguard.core.sites import is_user_file, locals_of, site_among

_MOST_ITEMS = 64


def variables(frames: Iterable[FrameType]) -> dict[int, str]:
    """The tensors that these frames of the user's can name, by id. Give the innermost first."""
    own = [each for each in frames if is_user_file(each.f_code.co_filename)]
    return _tensors_in([locals_of(each) for each in own] + [each.f_globals for each in own])


def library_variables(frames: Iterable[FrameType]) -> dict[int, str]:
    """The same for the installed packages that the user's innermost frame has called."""
    called = itertools.takewhile(lambda it: not is_user_file(it.f_code.co_filename), frames)
    installed = (each for each in called if site_among([(each.f_code.co_filename, 0, "")]))
    return _tensors_in([locals_of(each) for each in installed])


def _tensors_in(tables: list[dict[str, Any]]) -> dict[int, str]:
    named = [
        pair for table in {id(it): it for it in tables}.values() for pair in list(table.items())
    ]
    found: dict[int, str] = {}
    for _ in range(3):  # A plain variable is a better name than an item of a container.
        for name, value in named:
            if issubclass(type(value), torch.Tensor) and not name.startswith(("_", ".")):
                found.setdefault(id(value), name)
        outer, named = named, []
        for name, value in outer:
            with contextlib.suppress(Exception):  # A compiled class may deny its table.
                named += _parts(name, value)
    return found


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def at_path(name: str, path: Iterable[Any]) -> str:
    return name + "".join(f"[{key!r}]" for key in public(path))


def public(path: Iterable[Any]) -> list[Any]:
    """Without the attributes in which a container, such as a `UserDict`, keeps its items."""
    keys = list(path)
    inner = [key for key in keys[:-1] if key != "data" and not str(key).startswith("_")]
    return inner + keys[-1:]


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        items = dict.items(value) if len(value) <= _MOST_ITEMS else ()
        return [(f"{name}[{key!r}]", it) for key, it in items if type(key) in (str, int)]
    if issubclass(kind, Mapping):  # Its own methods may read files, so its table is looked for.
        tables = (each for each in vars(value).values() if type(each) is dict)
        return [pair for each in tables for pair in _parts(name, each)]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return [(f"{name}.{key}", it) for key, it in zip(kind._fields, value, strict=False)]
    if kind in (list, tuple) and len(value) <= _MOST_ITEMS:
        return [(f"{name}[{index}]", each) for index, each in enumerate(value)]
    if kind.__new__ is object.__new__ and kind.__dictoffset__ and not name.startswith("_"):
        attributes = list(object.__getattribute__(value, "__dict__").items())
        return [(f"{name}.{key}", it) for key, it in attributes if not str(key).startswith("_")]
    return []
