"""Turns eager operations into records, and links each derivative to its forward operation."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.graph import GraphRecorder, Slot
from nanguard.backends.tensorflow._explain.operations import (
    OpCall,
    Place,
    add_call,
    familiar_name,
    holds_numbers,
)
from nanguard.backends.tensorflow._explain.stack import Caller
from nanguard.backends.tensorflow._explain.values import Values, read
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.diagnosis.trace import Record, Trace


class EagerLog:
    """With `contents` the operations are past ones, and it gives what a variable held then."""

    def __init__(
        self,
        trace: Trace,
        variables: Iterable[Any],
        contents: Callable[[tf.Variable], Any] | None = None,
    ) -> None:
        self.values = Values(trace, variables, contents or read)
        self.live = contents is None
        self._trace = trace
        self._forwards: dict[int | None, Record] = {}  # by the key that their derivatives show
        self._graphs = GraphRecorder(trace)
        self._forward_graphs: dict[Any, Any] = {}  # by a value that they returned

    def add(
        self,
        op_type: str,
        inputs: Sequence[Any],
        attributes: Sequence[Any],
        outputs: Sequence[Any],
        caller: Caller,
    ) -> None:
        """Takes what an operation's callback was given."""
        named = dict(zip(attributes[::2], attributes[1::2], strict=True))
        call = OpCall(op_type, named, inputs, outputs)
        if caller.variables and op_type == "ReadVariableOp":
            self.add_read(caller.variables[0], outputs[0])
        elif caller.variables and not outputs and caller.graph is None:
            self._add_assignment(call, caller)
        elif not op_type.startswith("IteratorGetNext"):  # whose outputs are the step's data
            record = self._add_computation(call, caller)
            if record is not None:
                self._forwards[id(attributes)] = record

    def add_read(self, variable: tf.Variable, tensor: Any) -> None:
        self.values.bind(tensor, self.values.of_variable(variable, tensor))

    def _add_computation(self, call: OpCall, caller: Caller) -> Record | None:
        outputs = [each for each in call.outputs if holds_numbers(each.dtype)]
        if not outputs:
            return None
        inputs = [
            each if each is not None and holds_numbers(each.dtype) else None for each in call.inputs
        ]
        for position, variable in caller.variables.items():
            inputs[position] = self.values.read(variable)
            self.add_read(variable, inputs[position])
        place = _place(caller, self._forwards)._replace(name=caller.custom and caller.custom[0])
        record = self._record(call._replace(inputs=inputs, outputs=outputs), place, caller)
        for tensor, value in zip(outputs, record.outputs, strict=True):
            self.values.bind(tensor, value)
        if caller.custom is not None:
            self._forwards[caller.custom[1]] = record
        matters = caller.taping or caller.stack.backward or not record.finite
        if caller.graph is not None and matters and all(each is not None for each in inputs):
            self._look_inside(call._replace(inputs=inputs), place, caller.graph)
        return record

    def _look_inside(self, call: OpCall, place: Place, graph: Any) -> None:
        """A compiled function runs again one operation at a time. If it cannot, it stays whole."""
        slots = [Slot(each, (self.values.of_tensor(each),)) for each in call.inputs]
        given = (self._forward_graphs.get(each.values[0]) for each in slots)
        if place.phase == "backward" and (forward := next(filter(None, given), None)):
            self._graphs.relate(graph, forward)
        self._graphs.site = place.site
        with contextlib.suppress(Exception), internals.untaped():
            results = self._graphs.run_graph(graph, slots, call.outputs)
            for tensor, result in zip(call.outputs, results, strict=True):
                if not holds_numbers(tensor.dtype) or len(result.values) != 1:
                    continue
                inner = result.values[0]
                if inner.stats.finite == self.values.of_tensor(tensor).stats.finite:
                    self.values.bind(tensor, inner)
                    if place.phase == "forward" and inner.producer:
                        self._forward_graphs[inner] = graph

    def _add_assignment(self, call: OpCall, caller: Caller) -> None:
        variables = list(caller.variables.values())
        given = [each for each in call.inputs if each is not None and holds_numbers(each.dtype)]
        if call.op_type == "AssignVariableOp":
            self.values.assign(variables[0], self.values.of_tensor(given[0]))
            return
        before = [value for value in map(self.values.last_seen, variables) if value is not None]
        inputs = before + [self.values.of_tensor(each) for each in given]
        place = _place(caller, self._forwards)._replace(name=familiar_name(call.op_type))
        for variable in variables:
            self.values.change(variable, inputs, place)
            if self.live:
                self.values.of_variable(variable)

    def _record(self, call: OpCall, place: Place, caller: Caller) -> Record:
        record = add_call(
            self._trace, call, place, lambda at: self.values.of_tensor(call.inputs[at])
        )
        # What takes a gradient and is not itself differentiated, as clipping, serves the update.
        after_gradients = record.phase == "forward" and any(
            value.producer and value.producer.phase != "forward" for value in record.inputs
        )
        if after_gradients and not caller.taping:
            record.phase = "update"
        return record


def _place(caller: Caller, forwards: dict[int | None, Record]) -> Place:
    stack = caller.stack
    if stack.backward:
        return Place("backward", stack.site, None, forwards.get(stack.derivative))
    return Place("update" if stack.updating else "forward", stack.site, caller.scope[:-1] or None)
