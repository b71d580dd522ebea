"""Which value of a trace each eager tensor and variable holds. No tensor is kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain.operations import Place, add_opaque
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace, Value


def read(variable: tf.Variable) -> tf.Tensor:
    with internals.untaped():
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


class Values:
    """`variables` are only for their Keras names. `read` gives a variable's contents."""

    def __init__(
        self, trace: Trace, variables: Iterable[Any], read: Callable[[tf.Variable], Any] = read
    ) -> None:
        self.read = read
        self._trace = trace
        self._tensors: dict[int | None, Value] = {}
        self._arguments: list[Value] = []
        self._labels: dict[int | None, str] = {}
        # By the id of the variable's handle.
        self._names: dict[int | None, tuple[str, str]] = {}
        self._contents: dict[int | None, Value] = {}
        self._changes: dict[int | None, tuple[list[Value], Place]] = {}
        for variable in variables:
            self._meet(variable)

    def bind(self, tensor: Any, value: Value) -> None:
        self._tensors[internals.tensor_id(tensor)] = value

    def declare(self, name: str, array: Any) -> None:
        """Names an argument of the step, unless it is known how that was made."""
        if internals.tensor_id(array) is None:
            self._arguments.append(self._trace.leaf(array, "input", name))
        elif internals.tensor_id(array) not in self._tensors:
            self.bind(array, self._trace.leaf(array, "input", name))

    def name(self, tensor: Any, name: str) -> None:
        """Names a tensor, in case it turns out to be no copy of a value that is known."""
        self._labels[internals.tensor_id(tensor)] = name

    def of_tensor(self, tensor: Any) -> Value:
        key = internals.tensor_id(tensor)
        if key not in self._tensors:
            self._tensors[key] = self._stranger(tensor)
        return self._tensors[key]

    def of_result(self, array: Any) -> Value:
        """Of a variable, a tensor, or a host copy of one such as `float(loss)`."""
        variable = self._meet(array)
        if variable is not None:
            return self.of_variable(variable)
        if internals.tensor_id(array) is not None:
            return self.of_tensor(array)
        leaf = self._trace.leaf(array, "input")
        return self._original(leaf) or leaf

    def of_variable(self, variable: tf.Variable, tensor: Any = None) -> Value:
        """The variable's present contents. `tensor` is those, if they have just been read."""
        self._meet(variable)
        key = internals.tensor_id(variable.handle)
        tensor = self.read(variable) if tensor is None else tensor
        if key in self._changes:
            inputs, place = self._changes.pop(key)
            self._contents[key] = add_opaque(self._trace, inputs, [tensor], place).outputs[0]
        now, known = self._trace.leaf(tensor, *self._names[key]), self._contents.get(key)
        if known is None or known.stats != now.stats:  # it was changed out of our sight
            self._contents[key] = now
        return self._contents[key]

    def last_seen(self, variable: tf.Variable) -> Value | None:
        return self._contents.get(internals.tensor_id(variable.handle))

    def assign(self, variable: tf.Variable, value: Value) -> None:
        key = internals.tensor_id(variable.handle)
        self._contents[key] = value
        self._changes.pop(key, None)

    def change(self, variable: tf.Variable, inputs: list[Value], place: Place) -> None:
        """A write in place. It is recorded when the variable is next read, and its result known."""
        key = internals.tensor_id(variable.handle)
        earlier, first = self._changes.get(key, ([], place))
        poisoned = any(not each.stats.finite for each in earlier)
        self._changes[key] = earlier + inputs, first if poisoned else place

    def _meet(self, candidate: Any) -> tf.Variable | None:
        variable = internals.as_variable(candidate)
        if variable is not None:
            name = getattr(candidate, "path", None) or variable.name.partition(":")[0]
            role = "parameter" if candidate.trainable else "state"
            self._names.setdefault(internals.tensor_id(variable.handle), (role, name))
        return variable

    def _stranger(self, tensor: Any) -> Value:
        """A tensor that no recorded operation made."""
        leaf = self._trace.leaf(tensor, "input", self._labels.get(internals.tensor_id(tensor), ""))
        if leaf.shape == () and not leaf.stats.nan:
            leaf.role = "constant"
            return leaf
        return self._original(leaf) or leaf

    def _original(self, copy: Value) -> Value | None:
        """The value that a non-finite array was copied from, perhaps by way of NumPy."""
        if copy.marks is None:
            return None
        made = (value for record in reversed(self._trace.records) for value in record.outputs)
        for value in (*self._arguments, *made):
            alike = value.shape == copy.shape and value.stats[:3] == copy.stats[:3]
            close = np.isclose(value.stats.norm, copy.stats.norm, rtol=0.01) if alike else False
            if close and np.array_equal(value.kinds(), copy.kinds()):
                return value
        return None


def arrays_in(result: Any) -> list[Any]:
    if internals.as_variable(result) is not None:
        return [result]
    found = (array for _, array in leaves(result, strict=False))
    # Of sparse and ragged tensors, the values; their indices come along, and are finite.
    return tf.nest.flatten(list(found), expand_composites=True)
