"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nanguard.backends.jax import _internals
from nanguard.backends.jax._explain.interpreter import Interpreter
from nanguard.backends.jax._explain.recorder import JaxRecorder
from nanguard.backends.jax._patches import check_gradient_hook
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    if not _internals.at_top_level():
        raise TypeError("explain needs concrete values: call it outside jit, grad and vmap")
    check_gradient_hook()
    recorder = JaxRecorder(Interpreter())
    recorder.introduce(fn, args, kwargs)
    with recorder:
        result = fn(*args, **kwargs)
    # Bad gradients spoil the weights that a step returns, and are nearer to the cause.
    if all(value.stats.finite for _, value in recorder.trace.targets):
        recorder.target(Role.LOSS, result)
    return recorder.result()
