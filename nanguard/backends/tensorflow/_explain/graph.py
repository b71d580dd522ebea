"""Records the operations of a graph, and runs those that a session cannot show.

No tensor can be fetched from inside a loop, a branch or a function. So these run again here,
eagerly and one operation at a time, on what the session fetched. Variables are only read.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._explain.operations import (
    OpCall,
    Place,
    add_call,
    add_opaque,
    familiar_name,
    holds_numbers,
)
from nanguard.backends.tensorflow._explain.stack import Stack, read_traceback
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.sites import Site
from nanguard.diagnosis.trace import Record, Trace, Value

NESTING = frozenset(
    "While StatelessWhile If StatelessIf Case StatelessCase PartitionedCall "
    "StatefulPartitionedCall".split()
)
_ACTING = frozenset(
    "PyFunc PyFuncStateless EagerPyFunc IteratorGetNext IteratorGetNextSync "
    "IteratorGetNextAsOptional QueueDequeueV2 QueueDequeueManyV2 QueueDequeueUpToV2".split()
)
_DERIVATIVE_SCOPE = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


class Slot(NamedTuple):
    """What a tensor held. For a variable's handle, that is the variable's contents."""

    array: Any
    values: tuple[Value, ...]  # one, but for a list of tensors: all that went into it


class GraphRecorder:
    """`site` stands in where operations have no line, as those of a loaded model."""

    def __init__(self, trace: Trace, site: Site | None = None) -> None:
        self.trace = trace
        self.site = site
        self._records: dict[tf.Operation | None, Record] = {}
        self._stacks: dict[tf.Operation, Stack] = {}
        self._forward_graphs: dict[tf.Graph, tf.Graph] = {}  # by the graph of their derivative
        self._iteration: int | None = None

    def relate(self, derivative: tf.Graph, forward: tf.Graph) -> None:
        """Says whose operations those of a function's derivative are named after."""
        self._forward_graphs[derivative] = forward

    def add(self, op: tf.Operation, inputs: Sequence[Slot], outputs: Sequence[Any]) -> list[Slot]:
        """Records an operation whose numeric outputs are known."""
        call = OpCall(op.type, _attributes(op), [_numbers(each) for each in inputs], outputs)
        place = self._place(op, [value for each in inputs for value in each.values])
        record = add_call(self.trace, call, place, lambda at: inputs[at].values[0])
        return self._slots(op, record, outputs)

    def add_opaque(
        self, op: tf.Operation, inputs: Sequence[Value], outputs: Sequence[Any]
    ) -> list[Slot]:
        """Records an operation whose inside, or some of whose inputs, could not be seen."""
        place = self._place(op, inputs)
        place = place._replace(name=familiar_name((place.site and place.site.call) or op.type))
        return self._slots(op, add_opaque(self.trace, inputs, outputs, place), outputs)

    def add_constant(self, op: tf.Operation, array: Any) -> Slot:
        value = self.trace.leaf(array, "constant", op.name)
        if value.shape and value.stats.nan:  # no mask is made of NaN: this is data, built in
            value.role = "input"
        return Slot(array, (value,))

    def run(
        self, op: tf.Operation, inputs: Sequence[Slot], known: Sequence[Any] | None = None
    ) -> list[Slot]:
        """Runs an operation and records it. Raises where it cannot run outside its session.

        `known` are the outputs that it really gave, where all of them were seen.
        """
        if op.type in NESTING:
            return self._run_nested(op, inputs)
        if op.type == "Const":
            return [self.add_constant(op, tf.make_ndarray(op.get_attr("value")))]
        if op.type in ("ReadVariableOp", "Identity", "IdentityN"):
            return list(inputs)
        outputs = known or _compute(op, [each.array for each in inputs])
        if handles_lists(op) or not all(holds_numbers(each.dtype) for each in op.outputs):
            held = tuple(dict.fromkeys(value for each in inputs for value in each.values))
            return [self._taken_out(op, held, array) for array in outputs]
        return self.add(op, inputs, outputs)

    def _run_nested(self, op: tf.Operation, inputs: Sequence[Slot]) -> list[Slot]:
        graphs, forward = internals.inner_graphs(op), self._forward_of(op)
        if forward is not None and forward.type in NESTING:
            self._forward_graphs.update(zip(graphs, internals.inner_graphs(forward), strict=True))
        if op.type.endswith("While"):
            return self._run_loop(*graphs, inputs=inputs)
        if op.type.endswith("Call"):
            return self.run_graph(graphs[0], inputs)
        choice = int(not inputs[0].array) if op.type.endswith("If") else int(inputs[0].array)
        return self.run_graph(graphs[choice if 0 <= choice < len(graphs) else -1], inputs[1:])

    def _run_loop(self, condition: Any, body: Any, *, inputs: Sequence[Slot]) -> list[Slot]:
        outer, state = self._iteration, list(inputs)
        try:
            for self._iteration in itertools.count():
                if not self.run_graph(condition, state)[0].array:
                    break
                state = self.run_graph(body, state)
        finally:
            self._iteration = outer
        return state

    def run_graph(
        self, graph: Any, inputs: Sequence[Slot], results: Sequence[Any] = ()
    ) -> list[Slot]:
        """`results` are those of the real call. Under a tape they include most inner tensors."""
        slots = {tensor.name: slot for tensor, slot in zip(graph.inputs, inputs, strict=True)}
        seen = {_behind_identities(t).name: a for t, a in zip(graph.outputs, results, strict=False)}
        self.run_ops(graph.outputs, slots, seen)
        return [slots[tensor.name] for tensor in graph.outputs]

    def run_ops(self, tensors: Sequence[Any], slots: dict[str, Slot], seen: dict[str, Any]) -> None:
        """Fills `slots` as far as the tensors. `seen` has arrays from the real call, by name."""
        for op in ancestors(tensors, slots):
            if op.outputs[0].name not in slots:
                known = [seen[each.name] for each in op.outputs if each.name in seen]
                given = [slots[tensor.name] for tensor in op.inputs]
                outputs = self.run(op, given, known if len(known) == len(op.outputs) else None)
                slots.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))

    def record_of(self, op: tf.Operation) -> Record | None:
        return self._records.get(op)

    def _taken_out(self, op: tf.Operation, held: tuple[Value, ...], array: Any) -> Slot:
        """A result of an operation on lists: another list, one element, or several joined."""
        if not holds_numbers(array.dtype):
            return Slot(array, held)
        taken = self.trace.leaf(array, "constant")
        held = tuple(value for value in held if value.dtype == taken.dtype)
        for value in reversed(held):
            if (value.shape, value.stats) == (taken.shape, taken.stats):
                return Slot(array, (value,))
        return self.add_opaque(op, held, [array])[0]

    def _slots(self, op: tf.Operation, record: Record, outputs: Sequence[Any]) -> list[Slot]:
        self._records[op] = record
        if self._iteration is not None and record.phase == "forward":
            record.context = f"in iteration {self._iteration} of the loop"
        return [Slot(array, (value,)) for array, value in zip(outputs, record.outputs, strict=True)]

    def _place(self, op: tf.Operation, inputs: Sequence[Value]) -> Place:
        if op not in self._stacks:
            frames = reversed(list(op.traceback or ()))
            self._stacks[op] = read_traceback((f.filename, f.lineno, f.name) for f in frames)
        stack = self._stacks[op]
        if stack.backward:
            return Place("backward", stack.site, None, self._records.get(self._forward_of(op)))
        phase = "update" if stack.updating else "forward"
        return Place(phase, stack.site or self.site, op.name.rpartition("/")[0] or None)

    def _forward_of(self, op: tf.Operation) -> tf.Operation | None:
        """Within a function, only a derivative's name leads back."""
        scope = _DERIVATIVE_SCOPE.search(op.name)
        if scope is None or op.graph not in self._forward_graphs:
            return internals.original_op(op)
        try:
            return self._forward_graphs[op.graph].get_operation_by_name(scope[1])
        except KeyError:
            return None


def ancestors(tensors: Sequence[tf.Tensor], given: Collection[str]) -> list[tf.Operation]:
    """The operations that compute the tensors from those named, each after its inputs."""
    order: list[tf.Operation] = []
    seen: set[tf.Operation] = set()
    pending = [(tensor, False) for tensor in reversed(tensors)]
    while pending:
        tensor, ready = pending.pop()
        if ready:
            order.append(tensor.op)
        elif tensor.op not in seen:
            seen.add(tensor.op)
            inputs = () if tensor.name in given else reversed(tensor.op.inputs)
            pending += [(tensor, True), *((each, False) for each in inputs)]
    return order


def _behind_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def handles_lists(op: tf.Operation) -> bool:
    return any(tensor.dtype is tf.variant for tensor in (*op.inputs, *op.outputs))


def _compute(op: tf.Operation, arrays: list[Any]) -> list[Any]:
    if op.type == "VariableShape":
        return [tf.constant(arrays[0].shape, op.outputs[0].dtype)]
    if op.type == "ResourceGather":
        axis = op.get_attr("batch_dims")
        return [tf.gather(arrays[0], arrays[1], axis=axis, batch_dims=axis)]
    if op.type.startswith("CheckNumerics"):
        return arrays
    if op.type in _ACTING or op.type.startswith("Collective"):
        raise NotImplementedError(f"{op.type} must not run a second time")
    return internals.run_op(op.type, arrays, _attributes(op), len(op.outputs))


def _numbers(slot: Slot) -> Any:
    return slot.array if len(slot.values) == 1 else None


def _attributes(op: tf.Operation) -> dict[str, Any]:
    found = {name: op.get_attr(name) for name in op.node_def.attr if not name.startswith("_")}
    return {
        name: tf.TensorShape(value) if hasattr(value, "unknown_rank") else value
        for name, value in found.items()
    }
