"""Reads TensorFlow's tensors, variables and metrics among the script's own variables."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._internals import native
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.core.scan import measure
from nanguard.guard.side_state.variables import VariableReader


class TensorFlowReader(VariableReader):
    opaque = (*VariableReader.opaque, tf.Tensor, tf.Variable, tf.Graph, tf.Operation)

    def attributes(self, value: Any) -> dict[str, Any]:
        """The private ones of a layer are many, and none of the script's."""
        found = super().attributes(value)
        private = not {"keras", "tf_keras", "tensorflow"}.isdisjoint(
            each.__module__.partition(".")[0] for each in type(value).__mro__
        )
        return {k: v for k, v in found.items() if not (private and k.startswith("_"))}

    def array(self, value: Any) -> Any:
        value = native(value)
        if not issubclass(type(value), tf.Tensor | tf.Variable):
            return super().array(value)
        if issubclass(type(value), tf.Tensor):
            return value if is_inexact(value) and not tf.is_symbolic_tensor(value) else None
        spread = isinstance(value, tf.distribute.DistributedValues)
        if spread or not (tf.executing_eagerly() and is_inexact(value)):
            return None
        if not hasattr(value, "handle") or tf.is_symbolic_tensor(value.handle):
            return None  # It is a v1 graph's, and has a value only in a session.
        with tracing.log_paused():
            return value.read_value()

    def is_finite(self, value: Any) -> bool | None:
        if self.is_total(value):
            return False not in map(self.is_finite, value.variables)
        if not issubclass(type(native(value)), tf.Tensor | tf.Variable):
            return super().is_finite(value)
        array = self.array(value) if value.shape == () else None
        return None if array is None else measure(array).finite

    def is_total(self, value: Any) -> bool:
        return any(
            each.__name__ == "Metric" and "keras" in each.__module__ for each in type(value).__mro__
        )

    def reset(self, name: str, value: Any) -> str:
        cleaned = f"tf.where(tf.math.is_finite({name}), {name}, 0)"
        if isinstance(native(value), tf.Variable):
            return f"call {name}.assign({cleaned})"
        return f"set {name} = {cleaned}" if tf.is_tensor(value) else super().reset(name, value)
