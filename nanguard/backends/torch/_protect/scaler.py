"""Follows GradScaler: it hides the loss behind its scale, and skips updates without a word."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from nanguard.backends.torch._protect.backward import tensors_among
from nanguard.backends.torch._protect.optimizer import protected_of
from nanguard.backends.torch._protect.step import scaled_step
from nanguard.backends.torch._thread import thread
from nanguard.guard.step import replaying

_MOST_LOSSES = 16


def on_scale(scale: Callable[..., Any], scaler: Any, outputs: Any, *args: Any, **kw: Any) -> Any:
    if scaler.is_enabled() and not replaying():
        unscaled = thread.unscaled
        unscaled += tensors_among(outputs)
        del unscaled[:-_MOST_LOSSES]
    return scale(scaler, outputs, *args, **kw)


def on_step(
    step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    protected = protected_of(optimizer)
    run = functools.partial(step, scaler, optimizer, *args, **kwargs)
    if (
        protected is None
        or protected.aside
        or protected.scaler is not None
        or not scaler.is_enabled()
    ):
        return run()
    return scaled_step(protected, run, optimizer, scaler)
