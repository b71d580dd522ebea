"""Sees the loss and the parameters of every `jax.grad`, where nanguard has been asked to look."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from nanguard.backends.jax import _calls, _internals, _markers
from nanguard.backends.jax._update import nesting

# Part of JAX's cache keys, so that a function traced without markers is traced again.
looking = jax.make_user_context(False)


class _Hooks:
    always = False  # under `nanguard run`
    # There, what guards gradients that no optimizer may follow.
    guard_bare: Callable[[Any, Any], Any] | None = None


class _Thread(threading.local):
    inside = False
    claimed = False


hooks, _thread = _Hooks(), _Thread()


@functools.cache
def install() -> None:
    _internals.intercept_grad(_differentiate)


def look() -> Any:
    """A context in which `jax.grad` shows its loss."""
    install()
    return looking(not hooks.always)


@contextlib.contextmanager
def claim() -> Iterator[None]:
    """The script guards these gradients itself."""
    before, _thread.claimed = _thread.claimed, True
    try:
        yield
    finally:
        _thread.claimed = before


def _differentiate(vjp: Callable[..., Any], fun: Any, *primals: Any, **options: Any) -> Any:
    # A derivative inside the loss, as in a physics model, is just part of that loss. One inside
    # the update is a line search's trial, which may well fail.
    if not (hooks.always or looking.value) or _thread.inside or nesting.depth:
        return vjp(fun, *primals, **options)
    params = primals[0] if len(primals) == 1 else primals
    _markers.show_parameters(params)
    _thread.inside = True
    try:
        loss, pull_back, *aux = vjp(fun, *primals, **options)
    finally:
        _thread.inside = False
    if not _markers.is_inexact(loss) or jnp.ndim(loss):
        return (loss, pull_back, *aux)
    leaves = _markers.named_leaves(primals)[1]
    shapes = tuple(leaf.shape for leaf in leaves)

    def pull_back_and_show(cotangent: Any) -> Any:
        gradients = pull_back(cotangent)
        if _internals.at_top_level() and leaves:
            again = functools.partial(_repeat, vjp, fun, primals, options)
            _calls.remember(
                _calls.Source([shapes], lambda: float(loss.real), leaves[0], None, again)
            )
            return gradients
        _markers.show_loss(loss, shapes)
        _markers.mark(_markers.GRADIENTS, None, _markers.named_leaves(gradients)[1])
        if hooks.guard_bare is None or _thread.claimed or len(primals) > 1:
            return gradients
        return (hooks.guard_bare(gradients[0], params),)

    return (loss, pull_back_and_show, *aux)


def _repeat(vjp: Callable[..., Any], fun: Any, primals: Any, options: dict[str, Any]) -> None:
    with look():
        loss, pull_back, *_ = _differentiate(vjp, fun, *primals, **options)
        pull_back(jnp.ones_like(loss))
