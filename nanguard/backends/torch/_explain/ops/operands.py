"""The traced value of each operand, and the role of those that come from before the trace."""

from __future__ import annotations

import math
from typing import Any

import torch

from nanguard.backends.torch._explain.ops.call import measurable
from nanguard.backends.torch._explain.ops.memory import Memory
from nanguard.backends.torch._explain.ops.place import Names
from nanguard.backends.torch._internals import tracing as internals
from nanguard.diagnosis.trace import Trace, Value


class Operands:
    def __init__(self, trace: Trace, names: Names) -> None:
        self.memory = Memory(trace, self._new_leaf)
        self._trace = trace
        self._names = names
        self._data: set[Value] = set()
        self._numbers: dict[str, Value] = {}  # by repr, as NaN equals nothing
        self._extracted: dict[str, Value] = {}

    def declare(self, tensor: torch.Tensor, name: str, *, surely_data: bool) -> Value | None:
        """Notes an argument of the step, whose first axis is likely the batch."""
        if self._is_the_models(tensor):
            return None
        value = self._trace.leaf(measurable(tensor), "input", name)
        self.memory.show(tensor, value)
        if surely_data:
            self._data.add(value)
        return value

    def read(self, operand: Any) -> Value:
        if not isinstance(operand, torch.Tensor):
            return self.extracted(operand) or self._number(operand)
        value = self.memory.read(operand)
        if value.learned or not value.dtype or value in self._data or not self._is_weight(operand):
            return value
        if value.marks and value.producer and not isinstance(operand, torch.nn.Parameter):
            return value
        # How a weight was initialised is no part of the step, even if the trace saw it.
        return self.memory.restart(operand)

    def extract(self, tensor: torch.Tensor, number: Any) -> None:
        """Follows a NaN or Inf through `item()`."""
        if isinstance(number, float) and not math.isfinite(number):
            self._extracted[repr(number)] = self.memory.read(tensor)

    def extracted(self, number: Any) -> Value | None:
        return self._extracted.get(repr(number))

    def is_data_set(self, tensor: torch.Tensor) -> bool:
        """Whether nothing is known of it. A batch that is cut from it is then the leaf."""
        return not (
            tensor.requires_grad or self._is_the_models(tensor) or self.memory.has_seen(tensor)
        )

    def _number(self, number: complex) -> Value:
        key = repr(number)
        if key not in self._numbers:
            inexact = number if isinstance(number, complex) else float(number)
            self._numbers[key] = self._trace.leaf(inexact, "constant")
        return self._numbers[key]

    def _is_the_models(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, torch.nn.Parameter) or self._names.of_tensor(tensor) is not None

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        """Beside a model, a plain tensor that asks for its gradient is data, as for a penalty."""
        if isinstance(tensor, torch.nn.Parameter):
            return True
        is_leaf = tensor.requires_grad and not internals.is_view(tensor) and tensor.is_leaf
        return is_leaf and not (self._names.has_weights and tensor.dim())

    def _new_leaf(self, tensor: torch.Tensor) -> Value:
        role, name = self._names.as_called(tensor)
        given = "parameter" if self._is_weight(tensor) else role, name
        role, name = self._names.of_tensor(tensor) or given
        return self._trace.leaf(measurable(tensor), role, name)
