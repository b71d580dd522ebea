"""Traces a Python function that uses JAX, for `nanguard.explain` and for steps without `jit`."""

from __future__ import annotations

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _internals
from nanguard.backends.jax._compile.graph import Node
from nanguard.backends.jax._explain import shards
from nanguard.backends.jax._explain.interpreter import Interpreter
from nanguard.backends.jax._explain.values import Place, TracedArray
from nanguard.backends.jax._moments import DIFFERENTIATING
from nanguard.backends.jax._protect.gradients import marking_gradients
from nanguard.backends.jax._thread import user_guarded
from nanguard.backends.jax._versions import plain
from nanguard.core import tree
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.replay.recorder import Recorder
from nanguard.reporting.failures import WarnOnError

_OF_PARAMETERS = re.compile(r"(^|[._])(params?|parameters|model|net|theta|kernel|variables)\b")
_OF_STATE = re.compile(r"opt_state|batch_stats")


class JaxRecorder(Recorder):
    """Sends every primitive that runs through an interpreter."""

    def __init__(self, interpreter: Interpreter, warn_on_error: WarnOnError | None = None) -> None:
        super().__init__(interpreter.trace, warn_on_error)
        self.interpreter = interpreter
        self._known: dict[Hashable, tuple[Any, Value, Sequence[TracedArray]]] = {}

    def attach(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(DIFFERENTIATING.applied())
        undo.enter_context(marking_gradients())
        undo.enter_context(user_guarded())
        undo.enter_context(_internals.Interceptor(self._run).active())

    def value_of(self, array: Any) -> Value | None:
        """None also for a gradient, which is a target already and must keep that role."""
        known = self._known.get(_identity(array))
        value = known[1] if known else _last_like(self.trace, array)
        return None if (Role.GRADIENT, value) in self.trace.targets else value

    def result(self) -> Trace | None:
        return None if self.failed else self.interpreter.finish()

    def introduce(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        """Names the arguments. A gradient shows which are parameters; until then, names must do."""
        try:
            named = inspect.signature(fn).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            named = {f"arg{at}": each for at, each in enumerate(args)} | kwargs
        for at, (label, argument) in enumerate(named.items()):
            is_model = at == 0 and len(named) > 1 and not hasattr(argument, "shape")
            for name, array in tree.arrays({label: argument}, strict=False):
                role = "parameter" if is_model or _OF_PARAMETERS.search(name) else "input"
                role = "state" if _OF_STATE.search(name) else role
                if isinstance(array, jax.Array | np.ndarray):
                    self._remember(self.interpreter.leaf(array, role, name))

    def _run(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        if not self.recording:
            return primitive.bind(*args, **params)
        eqn = _internals.equation_here(primitive, params)
        operands = [self._recall(each) for each in args]
        results = shards.alone(self.interpreter.step(Node(eqn, [], ()), operands, Place()))
        arrays = []
        for each in results:
            array = each.array if isinstance(each.array, jax.Array) else jax.device_put(each.array)
            arrays.append(self._remember(TracedArray(array, each.value, each.parts)).array)
        return arrays if primitive.multiple_results else arrays[0]

    def _recall(self, array: Any) -> TracedArray:
        known = self._known.get(_identity(array))
        if known is not None:
            return TracedArray(array, *known[1:])
        held = self.interpreter.leaf(array)
        return self._remember(held) if isinstance(array, jax.Array | np.ndarray) else held

    def _remember(self, held: TracedArray) -> TracedArray:
        key, known = _identity(held.array), self._known
        # NumPy's memory must not be reused under the same key; JAX's activations must be freed.
        hold = held.array
        if not isinstance(hold, np.ndarray):
            hold = weakref.ref(hold, lambda _: known.pop(key, None))
        known[key] = (hold, held.value, held.parts)
        return held


def record_call(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Trace | None:
    if not _internals.at_top_level():
        raise TypeError("explain needs concrete values: call it outside jit, grad and vmap")
    recorder = JaxRecorder(Interpreter())
    recorder.introduce(fn, args, kwargs)
    with recorder:
        result = fn(*args, **kwargs)
    # Bad gradients spoil the weights that a step returns, and are nearer to the cause.
    if all(value.stats.finite for _, value in recorder.trace.targets):
        recorder.target(Role.LOSS, result)
    return recorder.result()


def _identity(array: Any) -> Hashable:
    """JAX wraps a NumPy array anew for each operation."""
    array = plain(array) if hasattr(array, "shape") else array
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return id(array)


def _last_like(trace: Trace, result: Any) -> Value | None:
    """For a result that has left JAX, as with `float(loss)`: the last value that could be it."""
    counts = measure(result)[:3]
    outputs = (value for record in reversed(trace.records) for value in record.outputs)
    alike = (v for v in outputs if v.shape == np.shape(result) and v.stats[:3] == counts)
    return (next(alike, None) or trace.leaf(result, "input")) if any(counts) else None
