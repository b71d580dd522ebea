"""Finds a fault that only the compiled graph has: the optimiser or XLA has changed its rounding.

Looking at every tensor undoes what they did. So this walks back from the bad result, and looks at
the inputs of one operation at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._explain.graph import GraphRecorder, Slot, ancestors
from nanguard.backends.tensorflow._explain.operations import holds_numbers
from nanguard.backends.tensorflow._explain.values import Values
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.limits import current_limit
from nanguard.diagnosis.trace import Trace

Fetch = Callable[[list[tf.Tensor]], Sequence[Any]]

_READS = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape"})
_ONLY_COMPILED = (
    "but only once {} has rearranged the graph, which can lose a small constant to rounding; "
    "one operation at a time, the step is finite"
)


class Path(NamedTuple):
    """From a bad result back to the operation whose inputs were all finite."""

    culprit: tf.Operation
    arrays: dict[str, Any]  # by the tensors' names

    def mark(self, recorder: GraphRecorder, xla: bool = False) -> None:
        record = recorder.record_of(self.culprit)
        if record is not None:
            record.context = _ONLY_COMPILED.format("XLA" if xla else "TensorFlow's optimiser")


def find_path(goals: list[tf.Tensor], fetch: Fetch) -> Path | None:
    """None if the goals are finite in the compiled graph too."""
    arrays: dict[str, Any] = {}
    culprit, tensors = None, goals
    while True:
        current_limit().check()
        tensors = [each for each in tensors if holds_numbers(each.dtype)]
        found = list(zip(tensors, fetch(tensors) if tensors else (), strict=True))
        arrays.update((tensor.name, array) for tensor, array in found)
        stats = [(it, measure(array)) for it, array in found if it.dtype.is_floating]
        bad = [(tensor, each) for tensor, each in stats if not each.finite]
        if not bad:
            return Path(culprit, arrays) if culprit is not None and tensors else None
        # The loss comes before the gradients. Further up, what holds only -inf is often a mask.
        bad = bad[:1] if culprit is None else bad
        culprit = max(bad, key=lambda pair: bool(pair[1].nan or pair[1].posinf))[0].op
        tensors = list(culprit.inputs)


class GraphCall(NamedTuple):
    """One call of a `tf.function`'s graph, and the tensors in it that have to be finite."""

    graph: Any
    inputs: Sequence[Any]  # with those that it has captured
    goals: Sequence[tuple[Role, Any]]
    xla: bool

    def trace(self, variables: Sequence[Any]) -> Trace | None:
        """None unless compiling is what makes it fail. It writes nothing, and runs no Python."""
        goals = [(role, it) for role, each in self.goals for it in _tensors_in(each)]
        tensors = [tensor for _, tensor in goals]
        given = dict(zip((each.name for each in self.graph.inputs), self.inputs, strict=True))
        types = {op.type for op in ancestors(tensors, given) if op.outputs[0].name not in given}
        if not all(each in _READS or internals.is_pure(each) for each in types):
            return None
        path = find_path(tensors, functools.partial(self._fetch, given))
        if path is None:
            return None
        trace = Trace("tensorflow")
        recorder, values = GraphRecorder(trace), Values(trace, variables)
        behind = {internals.tensor_id(each.handle): each for each in self.graph.variables}
        slots = {}
        for name, tensor in given.items():
            if (variable := behind.get(internals.tensor_id(tensor))) is not None:
                slots[name] = Slot(values.read(variable), (values.of_variable(variable),))
            elif holds_numbers(tensor.dtype):
                slots[name] = Slot(tensor, (values.of_tensor(tensor),))
        recorder.run_ops(tensors, slots, path.arrays)
        for role, tensor in goals:
            trace.target(role, slots[tensor.name].values[0])
        path.mark(recorder, self.xla)
        return trace

    def _fetch(self, given: dict[str, Any], tensors: list[tf.Tensor]) -> Any:
        numbers = {name: each for name, each in given.items() if each.dtype is not tf.resource}

        def copy(arguments: list[tf.Tensor]) -> list[Any]:
            graph = tf.compat.v1.get_default_graph()
            made = given | dict(zip(numbers, arguments, strict=True))
            for op in ancestors(tensors, given):
                if op.outputs[0].name not in given:
                    inputs = [
                        tf.identity(made[each.name])
                        if each.dtype is tf.resource
                        else made[each.name]
                        for each in op.inputs
                    ]
                    dtypes = [each.dtype for each in op.outputs]
                    new = graph.create_op(op.type, inputs, dtypes, attrs=dict(op.node_def.attr))
                    made.update(zip((each.name for each in op.outputs), new.outputs, strict=True))
            return [made[each.name] for each in tensors]

        compiled = tf.function(copy, autograph=False, jit_compile=self.xla)
        arguments = list(numbers.values())
        return compiled.get_concrete_function(arguments)(arguments)


def _tensors_in(structure: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(structure, expand_composites=True)
    return [each for each in flat if isinstance(each, tf.Tensor) and each.dtype.is_floating]
