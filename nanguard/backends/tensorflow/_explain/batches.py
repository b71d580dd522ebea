"""Keeps the data that a graph draws for itself, which a replay cannot take from the arguments."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._internals import private_variable
from nanguard.backends.tensorflow._step.update import UpdateTarget


class FunctionCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def by_name(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def can_keep(structure: Any) -> bool:
    return all(each.dtype not in (tf.resource, tf.variant) for each in _tensors(structure))


class BatchVariables:
    """A variable shares the memory of what is assigned to it, so `keep` copies nothing."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure
        with tf.init_scope():
            empty = [tf.zeros([0], each.dtype) for each in _tensors(structure)]
        self._variables = [private_variable(each, "batch", any_shape=True) for each in empty]

    def keep(self) -> None:
        """In the graph."""
        for variable, tensor in zip(self._variables, _tensors(self._structure), strict=True):
            variable.assign(tensor)

    def contents(self) -> Any:
        values = (variable.read_value() for variable in self._variables)
        flat = [next(values) if tf.is_tensor(each) else each for each in _flat(self._structure)]
        return tf.nest.pack_sequence_as(self._structure, flat, expand_composites=True)


class FirstBadCall:
    """The first call with an incident, of a step function that a compiled loop calls."""

    def __init__(
        self, target: UpdateTarget, counters: Callable[[], tf.Tensor], call: FunctionCall
    ) -> None:
        """Make it just before the call is traced, and call `close` just after.

        `counters` reads the numbers of steps and incidents so far, in the graph.
        """
        self.target, self._counters, self._function = target, counters, call.function
        self._batch = BatchVariables((call.args, call.kwargs))
        self._step = private_variable(np.int64(-1), "step")
        self._before = self._counters()

    def close(self) -> None:
        step, incidents = tf.unstack(self._before)

        def keep() -> None:
            self._batch.keep()
            self._step.assign(step)

        tf.cond((self._counters()[1] > incidents) & (self._step < 0), keep, lambda: None)

    def take(self) -> tuple[int, FunctionCall] | None:
        """On the host: the step and its call, if one has been kept since the last time."""
        step = int(self._step.numpy())
        if step < 0:
            return None
        self._step.assign(-1)
        return step, FunctionCall(self._function, *self._batch.contents())


def _flat(structure: Any) -> list[Any]:
    return tf.nest.flatten(structure, expand_composites=True)


def _tensors(structure: Any) -> list[tf.Tensor]:
    return [each for each in _flat(structure) if tf.is_tensor(each)]
