"""Traces a Python function that uses JAX, for `nanguard.explain` and for steps without `jit`."""

from __future__ import annotations

import contextlib
import inspect
import re
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from nanguard.backends.jax import _gradients, _internals, _shards
from nanguard.backends.jax._graph import Node
from nanguard.backends.jax._interpreter import Held, Interpreter, Place
from nanguard.core import tree
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace, Value

_OF_PARAMETERS = re.compile(r"(^|[._])(params?|parameters|model|net|theta|kernel|variables)\b")
_OF_STATE = re.compile(r"opt_state|batch_stats")


class Recorder:
    """While `recording`, every primitive that runs goes through the interpreter."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self._known: dict[Hashable, tuple[Any, Value, Sequence[Held]]] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _gradients.look(), _gradients.claim(), _internals.Interceptor(self._run).active():
            yield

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

    def target(self, role: Role, result: Any) -> None:
        trace = self.interpreter.trace
        for _, array in tree.leaves(result, strict=False):
            known = self._known.get(_identity(array))
            value = known[1] if known else _last_like(trace, array)
            if value is not None and (Role.GRADIENT, value) not in trace.targets:
                trace.target(role, value)

    def _run(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        eqn = core.new_jaxpr_eqn([], [], primitive, params, set(), source_info_util.current())
        operands = [self._recall(each) for each in args]
        results = _shards.alone(self.interpreter.step(Node(eqn, [], ()), operands, Place()))
        arrays = []
        for each in results:
            array = each.array if isinstance(each.array, jax.Array) else jax.device_put(each.array)
            arrays.append(self._remember(Held(array, each.value, each.parts)).array)
        return arrays if primitive.multiple_results else arrays[0]

    def _recall(self, array: Any) -> Held:
        known = self._known.get(_identity(array))
        if known is not None:
            return Held(array, *known[1:])
        held = self.interpreter.leaf(array)
        return self._remember(held) if isinstance(array, jax.Array | np.ndarray) else held

    def _remember(self, held: Held) -> Held:
        key, known = _identity(held.array), self._known
        # NumPy's memory must not be reused under the same key; JAX's activations must be freed.
        hold = held.array
        if not isinstance(hold, np.ndarray):
            hold = weakref.ref(hold, lambda _: known.pop(key, None))
        known[key] = (hold, held.value, held.parts)
        return held


def _identity(array: Any) -> Hashable:
    """JAX wraps a NumPy array anew for each operation."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.shape, array.strides, array.dtype
    return id(array)


def _last_like(trace: Trace, result: Any) -> Value | None:
    """For a result that has left JAX, as with `float(loss)`: the last value that could be it."""
    counts = measure(result)[:3]
    outputs = (value for record in reversed(trace.records) for value in record.outputs)
    alike = (v for v in outputs if v.shape == np.shape(result) and v.stats[:3] == counts)
    return (next(alike, None) or trace.leaf(result, "input")) if any(counts) else None


def trace_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Trace:
    if not _internals.at_top_level():
        raise TypeError("explain needs concrete values: call it outside jit, grad and vmap")
    recorder = Recorder(Interpreter())
    recorder.introduce(fn, args, kwargs)
    with recorder.recording():
        result = fn(*args, **kwargs)
    trace = recorder.interpreter.trace
    # Bad gradients spoil the weights that a step returns, and are nearer to the cause.
    if all(value.stats.finite for _, value in trace.targets):
        recorder.target(Role.LOSS, result)
    return recorder.interpreter.finish()
