"""Turns eager operations into records, and links each derivative to its forward operation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.graph import GraphRecorder, Slot
from nanguard.backends.tensorflow._explain.operations import (
    OpCall,
    Place,
    add_call,
    add_opaque,
    familiar_name,
    holds_numbers,
)
from nanguard.backends.tensorflow._explain.stack import read_stack
from nanguard.backends.tensorflow._explain.values import Values, read
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.diagnosis.trace import Record, Trace


class EagerLog:
    def __init__(self, trace: Trace, variables: Iterable[Any]) -> None:
        self.values = Values(trace, variables)
        self._trace = trace
        self._forwards: dict[int | None, Record] = {}  # by the key that their derivatives show

    def add(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Sequence[Any],
        outputs: Sequence[Any],
        caller: FrameType,
    ) -> None:
        """Takes what an operation's callback was given, and the frame that ran the operation."""
        named = dict(zip(attributes[::2], attributes[1::2], strict=True))
        record = self._add(OpCall(op_type, named, inputs, outputs), caller)
        if record is not None:
            self._forwards[id(attributes)] = record

    def _add(self, call: OpCall, caller: FrameType) -> Record | None:
        variables = {
            position: variable
            for position, each in enumerate(call.inputs)
            if each.dtype is tf.resource
            and (variable := self.values.variable_behind(each, caller)) is not None
        }
        if variables and call.op_type == "ReadVariableOp":
            (tensor,) = call.outputs
            self.values.bind(tensor, self.values.of_variable(variables[0], tensor))
        elif variables and not call.outputs:
            self._add_assignment(call, list(variables.values()), caller)
        elif not call.op_type.startswith("IteratorGetNext"):  # whose outputs are the step's data
            return self._add_computation(call, variables, caller)
        return None

    def _add_computation(
        self, call: OpCall, variables: dict[int, tf.Variable], caller: FrameType
    ) -> Record | None:
        outputs = [each for each in call.outputs if holds_numbers(each.dtype)]
        if not outputs:
            return None
        inputs = [each if holds_numbers(each.dtype) else None for each in call.inputs]
        for position, variable in variables.items():
            inputs[position] = read(variable)
            self.values.bind(inputs[position], self.values.of_variable(variable))
        custom = internals.custom_gradient_call(caller) if call.op_type == "Identity" else None
        place = self._place(caller)._replace(name=custom and custom[0])
        record = self._record(call._replace(inputs=inputs, outputs=outputs), place, caller)
        for tensor, value in zip(outputs, record.outputs, strict=True):
            self.values.bind(tensor, value)
        if custom is not None:
            self._forwards[custom[1]] = record
        if record.op == "other" and place.phase == "forward" and not record.finite:
            self._look_inside(call._replace(inputs=inputs), place, caller)
        return record

    def _look_inside(self, call: OpCall, place: Place, caller: FrameType) -> None:
        """Some functions stay compiled: `tf.vectorized_map`, a concrete one, a loaded model."""
        graph = internals.called_graph(call.op_type, caller)
        if graph is None or any(each is None for each in call.inputs):
            return
        slots = [Slot(each, (self.values.of_tensor(each),)) for each in call.inputs]
        # If it cannot run one operation at a time, it is blamed as a whole.
        with contextlib.suppress(Exception), internals.untaped():
            results = GraphRecorder(self._trace, place.site).run_graph(graph, slots)
            for tensor, result in zip(call.outputs, results, strict=True):
                if holds_numbers(tensor.dtype) and not result.values[0].stats.finite:
                    self.values.bind(tensor, result.values[0])

    def _add_assignment(
        self, call: OpCall, variables: list[tf.Variable], caller: FrameType
    ) -> None:
        given = [each for each in call.inputs if holds_numbers(each.dtype)]
        if call.op_type == "AssignVariableOp":
            self.values.assign(variables[0], self.values.of_tensor(given[0], caller))
            return
        before = [value for value in map(self.values.last_seen, variables) if value is not None]
        inputs = before + [self.values.of_tensor(each, caller) for each in given]
        place = self._place(caller)._replace(name=familiar_name(call.op_type))
        record = add_opaque(self._trace, inputs, [read(each) for each in variables], place)
        for variable, value in zip(variables, record.outputs, strict=True):
            self.values.assign(variable, value)

    def _record(self, call: OpCall, place: Place, caller: FrameType) -> Record:
        record = add_call(
            self._trace, call, place, lambda at: self.values.of_tensor(call.inputs[at], caller)
        )
        # What takes a gradient and is not itself differentiated, as clipping, serves the update.
        after_gradients = record.phase == "forward" and any(
            value.producer and value.producer.phase != "forward" for value in record.inputs
        )
        if after_gradients and not internals.is_taping():
            record.phase = "update"
        return record

    def _place(self, caller: FrameType) -> Place:
        stack = read_stack(caller)
        if stack.backward:
            return Place("backward", stack.site, stack.layer, self._forwards.get(stack.derivative))
        return Place("update" if stack.updating else "forward", stack.site, stack.layer)
