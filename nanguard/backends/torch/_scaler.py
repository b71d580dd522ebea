"""Follows GradScaler: it hides the loss behind its scale, and skips updates without a word."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nanguard.backends.torch import _intake, _internals
from nanguard.backends.torch._gate import gate_of
from nanguard.guard.sandbox import replaying

_MOST_LOSSES = 16
_wrapped: set[type] = set()


def install(kind: type) -> None:
    """Wraps the class for good: a wrapper on a scaler would be pickled along with it."""
    for name, handler in (("scale", _scale), ("step", _step)):
        if name in vars(kind) and kind not in _wrapped:
            setattr(kind, name, _internals.intercept(vars(kind)[name], handler))
    _wrapped.add(kind)


def _scale(scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    if scaler.is_enabled() and not replaying():
        unscaled = _intake.thread.unscaled
        unscaled += _intake.tensors_among(outputs)
        del unscaled[:-_MOST_LOSSES]
    return scale(scaler, outputs)


def _step(step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    gate = gate_of(optimizer)
    run = functools.partial(step, scaler, optimizer, *args, **kwargs)
    if gate is None or gate.scaler is not None or not scaler.is_enabled():
        return run()
    return gate.scaled_step(run, optimizer, scaler)
