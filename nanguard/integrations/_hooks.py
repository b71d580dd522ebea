"""Puts functions around a trainer's own, where a callback's methods do not reach."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def hook(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """From now on `replacement` gets each call, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, hooked)


@contextlib.contextmanager
def overridden(instance: Any, name: str, value: Any) -> Iterator[None]:
    """Shadows an attribute of one object for a while, unseen by any `__setattr__`."""
    attributes = vars(instance)
    before = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before
