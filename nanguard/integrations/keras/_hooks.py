"""Puts functions around Keras's own, where a callback's methods do not reach."""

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
def overridden(instance: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Shadows a method of one object for a while, unseen by Keras's tracking of attributes."""
    attributes = vars(instance)
    before = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before


def rebuilt_train_function(model: Any, train_step: Callable[..., Any]) -> Callable[..., Any]:
    """What Keras makes of `train_step`, with the options that the model was compiled with."""
    with overridden(model, "train_step", train_step):
        model.make_train_function(force=True)
    return model.train_function
