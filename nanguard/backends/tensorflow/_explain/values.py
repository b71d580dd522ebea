"""Which value of a trace each eager tensor and variable holds. No tensor is kept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.diagnosis.trace import Trace, Value

# A variable is an argument, or `self`, in one of the few frames nearest to an operation on it.
_NEAR_FRAMES = 8


class Values:
    def __init__(self, trace: Trace, variables: Iterable[Any]) -> None:
        self._trace = trace
        self._tensors: dict[int | None, Value] = {}
        self._arguments: list[Value] = []
        # By the id of the variable's handle.
        self._variables: dict[int | None, tuple[tf.Variable, str, str]] = {}
        self._contents: dict[int | None, Value] = {}
        for variable in variables:
            self._meet(variable)

    def bind(self, tensor: Any, value: Value) -> None:
        self._tensors[internals.tensor_id(tensor)] = value

    def declare(self, name: str, array: Any) -> None:
        """Names an argument of the step."""
        value = self._trace.leaf(array, "input", name)
        if internals.tensor_id(array) is None:
            self._arguments.append(value)
        else:
            self.bind(array, value)

    def of_tensor(self, tensor: Any, caller: FrameType | None = None) -> Value:
        """`caller` is the frame that ran the operation which the tensor went into."""
        key = internals.tensor_id(tensor)
        if key not in self._tensors:
            self._tensors[key] = self._stranger(tensor, caller)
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
        key = internals.tensor_id(variable.handle)
        _, role, name = self._variables[key]
        now = self._trace.leaf(read(variable) if tensor is None else tensor, role, name)
        known = self._contents.get(key)
        if known is None or known.stats != now.stats:  # it was changed out of our sight
            self._contents[key] = now
        return self._contents[key]

    def last_seen(self, variable: tf.Variable) -> Value | None:
        return self._contents.get(internals.tensor_id(variable.handle))

    def assign(self, variable: tf.Variable, value: Value) -> None:
        self._contents[internals.tensor_id(variable.handle)] = value

    def variable_behind(self, handle: Any, caller: FrameType | None) -> tf.Variable | None:
        key = internals.tensor_id(handle)
        if key not in self._variables:
            for each in _locals_near(caller, _NEAR_FRAMES):
                self._meet(each)
        return self._variables[key][0] if key in self._variables else None

    def _meet(self, candidate: Any) -> tf.Variable | None:
        variable = internals.as_variable(candidate)
        if variable is not None:
            name = getattr(candidate, "path", None) or variable.name.partition(":")[0]
            role = "parameter" if candidate.trainable else "state"
            self._variables.setdefault(internals.tensor_id(variable.handle), (variable, role, name))
        return variable

    def _stranger(self, tensor: Any, caller: FrameType | None) -> Value:
        """A tensor that no recorded operation made."""
        leaf = self._trace.leaf(tensor, "input")
        # An operation that is handed a variable reads it in C++, which no callback sees.
        for variable in map(self._meet, _locals_near(caller, 1)):
            if variable is not None and variable.shape == tensor.shape:
                contents = self.of_variable(variable)
                if contents.stats == leaf.stats:
                    return contents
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


def read(variable: tf.Variable) -> tf.Tensor:
    with internals.untaped():
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)


def _locals_near(frame: FrameType | None, depth: int) -> Iterator[Any]:
    for _ in range(depth):
        if frame is None:
            return
        for each in list(frame.f_locals.values()):
            yield from each if type(each) in (list, tuple) else (each,)
        frame = frame.f_back
