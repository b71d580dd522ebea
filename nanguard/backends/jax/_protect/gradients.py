"""Marks the loss and the parameters of each `jax.grad`, under `watch` or `nanguard.install`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from nanguard.backends.jax import _internals, _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._leaves import is_inexact, named_leaves
from nanguard.backends.jax._thread import GradientCall, remember, thread
from nanguard.guard.step import replaying

# Above 0 it counts the installations, and -1 is a watched step. It is part of JAX's cache keys, so
# a function that was traced with other markers, or with none, is traced again.
_marking = _versions.make_user_context(0)


class _Automatic:
    """What `nanguard.install` asks of every `jax.grad`, in all threads."""

    active = False
    count = 0  # of installations. Each has its own supervisor, which its markers name.
    # Takes gradients and parameters, and guards them if they turn out to be applied by hand.
    guard_hand_written: Callable[[Any, Any], Any] | None = None

    def start(self, guard_hand_written: Callable[[Any, Any], Any]) -> None:
        self.active, self.guard_hand_written = True, guard_hand_written
        self.count += 1
        _marking.set_global(self.count)

    def stop(self) -> None:
        self.active, self.guard_hand_written = False, None
        _marking.set_global(0)


automatic = _Automatic()


def marking_gradients() -> contextlib.AbstractContextManager[object]:
    """A context in which `jax.grad` marks its loss. Under `install`, it does so anyway."""
    return contextlib.nullcontext() if _marking.value else _marking(-1)


_fresh_keys = itertools.count(-2, -1)


def traced_afresh() -> contextlib.AbstractContextManager[object]:
    """A context that marks gradients too, and shares no trace with any other."""
    return _marking(next(_fresh_keys))


def on_vjp(vjp: Callable[..., Any], fun: Any, *primals: Any, **options: Any) -> Any:
    # A derivative inside the loss, as in a physics model, is just part of that loss. One inside
    # the update is a line search's trial, which may well fail.
    if not _marking.value or thread.differentiating or thread.transform_depth:
        return vjp(fun, *primals, **options)
    params = primals[0] if len(primals) == 1 else primals
    markers.show_parameters(params)
    thread.differentiating = True
    try:
        loss, pull_back, *aux = vjp(fun, *primals, **options)
    finally:
        thread.differentiating = False
    if not is_inexact(loss) or jnp.ndim(loss):
        return (loss, pull_back, *aux)
    leaves = named_leaves(primals)[1]
    shapes = tuple(leaf.shape for leaf in leaves)

    def pull_back_and_show(cotangent: Any) -> Any:
        gradients = pull_back(cotangent)
        if _internals.at_top_level() and leaves:
            again = functools.partial(_repeat, vjp, fun, primals, options)
            remember(GradientCall([shapes], lambda: float(loss.real), leaves[0], None, again))
        else:
            markers.show_loss(loss, shapes)
            markers.mark(markers.GRADIENTS, None, named_leaves(gradients)[1])
        if automatic.guard_hand_written is None or thread.user_guarded or replaying():
            return gradients
        if len(primals) > 1:
            return automatic.guard_hand_written(gradients, params)
        return (automatic.guard_hand_written(gradients[0], params),)

    return (loss, pull_back_and_show, *aux)


def on_scaled_gradient(
    original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Marks Flax's loss scale where the loss is seen, which tells overflow from bad data."""
    if _marking.value:
        markers.show_scale(scaler.scale)
    return original(scaler, *args, **kwargs)


def _repeat(vjp: Callable[..., Any], fun: Any, primals: Any, options: dict[str, Any]) -> None:
    with marking_gradients():
        loss, pull_back, *_ = on_vjp(vjp, fun, *primals, **options)
        pull_back(jnp.ones_like(loss))
