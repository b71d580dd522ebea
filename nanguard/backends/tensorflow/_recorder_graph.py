"""Traces a step of a v1 graph, by fetching every tensor that its targets depend on."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _recorder_internals as internals
from nanguard.backends.tensorflow._recorder_ops import Call, Place, add_call, holds_numbers
from nanguard.backends.tensorflow._recorder_stack import read_traceback
from nanguard.core.evidence import Role
from nanguard.diagnosis.trace import Record, Trace, Value

_VARIABLE_READS = frozenset({"ReadVariableOp", "VariableV2", "Variable"})
_TABLE_LOOKUPS = frozenset({"ResourceGather", "ResourceGatherNd"})


def trace_session(
    session: tf.compat.v1.Session,
    feed_dict: Mapping[Any, Any] | None,
    targets: Iterable[tuple[Role, Any]],
) -> Trace:
    """Evaluates the targets once more, and nothing that they do not depend on."""
    graph = session.graph
    wanted = [(role, _tensor_in(graph, each)) for role, each in targets if each is not None]
    fed = {part.name for key in feed_dict or () for part in _parts(graph, key)}
    tracer = _GraphTracer(graph, fed)
    ops = _ancestors(graph, [tensor for _, tensor in wanted], fed)
    tracer.arrays = session.run(tracer.fetches(ops), feed_dict)
    for op in ops:
        tracer.add(op)
    for role, tensor in wanted:
        for value in tracer.values_behind([tensor]):
            tracer.trace.target(role, value)
    return tracer.trace


class _GraphTracer:
    """Tensors go by name, since they cannot be hashed."""

    def __init__(self, graph: tf.Graph, fed: set[str]) -> None:
        self.trace = Trace("tensorflow")
        self.arrays: dict[str, Any] = {}
        self._graph = graph
        self._fed = fed
        self._values: dict[str, Value] = {}
        self._records: dict[tf.Operation | None, Record] = {}
        self._differentiated: set[tf.Operation | None] = set()
        keys = tf.compat.v1.GraphKeys
        self._trainable = {each.op for each in graph.get_collection(keys.TRAINABLE_VARIABLES)}
        self._variables = {each.op: each for each in graph.get_collection(keys.GLOBAL_VARIABLES)}

    def fetches(self, ops: list[tf.Operation]) -> dict[str, Any]:
        self._differentiated = {internals.original_op(op) for op in ops}
        fetches = {
            tensor.name: tensor
            for op in ops
            for tensor in op.outputs
            if self._is_visible(tensor) and (tensor.name in self._fed or not self._is_fed(op))
        }
        for op in ops:
            if op.type in _TABLE_LOOKUPS and op.inputs[0].op in self._variables:
                fetches[op.inputs[0].name] = self._variables[op.inputs[0].op]
        return fetches

    def add(self, op: tf.Operation) -> None:
        outputs = [tensor for tensor in op.outputs if tensor.name in self.arrays]
        if not outputs:
            return
        role, name = self._leaf_role(op)
        if role is None:
            record = self._records[op] = self._record(op, [self.arrays[t.name] for t in outputs])
            values = record.outputs
        else:
            values = [self.trace.leaf(self.arrays[each.name], role, name) for each in outputs]
        self._values.update(zip((tensor.name for tensor in outputs), values, strict=True))

    def values_behind(self, tensors: Iterable[tf.Tensor]) -> list[Value]:
        """The tensors' values; for one inside a loop or a branch, those that went in."""
        pending, seen, found = list(tensors), set(), []
        for tensor in pending:
            if tensor.name in self._values and tensor.name not in seen:
                found.append(self._values[tensor.name])
            elif tensor.name not in seen:
                pending += tensor.op.inputs
            seen.add(tensor.name)
        return found

    def _record(self, op: tf.Operation, outputs: list[Any]) -> Record:
        inputs = self.values_behind(op.inputs)
        place = self._place(op, inputs)
        if any(tensor.name not in self._values for tensor in op.inputs):
            call = Call("ControlFlow", {}, [True] * len(inputs), outputs)
            name = place.site.call if place.site else None
            return add_call(self.trace, call, place._replace(name=name), inputs.__getitem__)
        names = [name for name in op.node_def.attr if not name.startswith("_")]
        attributes = {name: op.get_attr(name) for name in names}
        call = Call(op.type, attributes, [self.arrays[t.name] for t in op.inputs], outputs)
        return add_call(self.trace, call, place, lambda at: self._values[op.inputs[at].name])

    def _place(self, op: tf.Operation, inputs: list[Value]) -> Place:
        stack = read_traceback((f.filename, f.lineno, f.name) for f in reversed(list(op.traceback)))
        if stack.backward:
            forward = self._records.get(internals.original_op(op))
            return Place("backward", stack.site, forward=forward)
        after_gradients = op not in self._differentiated and any(
            value.producer and value.producer.phase != "forward" for value in inputs
        )
        phase = "update" if stack.updating or after_gradients else "forward"
        return Place(phase, stack.site, op.name.rpartition("/")[0] or None)

    def _leaf_role(self, op: tf.Operation) -> tuple[str | None, str]:
        if self._is_fed(op):
            return "input", op.name
        if op.type in _VARIABLE_READS or op in self._variables:
            source = op.inputs[0].op if op.inputs else op
            return "parameter" if source in self._trainable else "state", source.name
        if op.type == "Const":
            # No mask is made of NaN, so such an array is data that was built into the graph.
            array = self.arrays[op.outputs[0].name]
            holds_data = array.ndim > 0 and bool((array != array).any())
            return "input" if holds_data else "constant", op.name
        if op.type.startswith(("IteratorGetNext", "QueueDequeue")):
            return "input", op.name
        return None, ""

    def _is_fed(self, op: tf.Operation) -> bool:
        return any(tensor.name in self._fed for tensor in op.outputs)

    def _is_visible(self, tensor: tf.Tensor) -> bool:
        """Tensors in v1 loops and branches cannot be fetched, and one side of a Switch is dead."""
        op = tensor.op
        hidden = internals.is_in_while_loop(op) or op.type in ("Switch", "RefSwitch")
        return holds_numbers(tensor.dtype) and self._graph.is_fetchable(op) and not hidden


def _ancestors(graph: tf.Graph, tensors: list[tf.Tensor], fed: set[str]) -> list[tf.Operation]:
    """The operations that compute the tensors, in the order of their making."""
    found: set[tf.Operation] = set()
    pending = list(tensors)
    for tensor in pending:
        if tensor.op not in found and tensor.name not in fed:
            pending += tensor.op.inputs
        found.add(tensor.op)
    return [op for op in graph.get_operations() if op in found]


def _tensor_in(graph: tf.Graph, target: Any) -> tf.Tensor:
    return graph.as_graph_element(target.values if isinstance(target, tf.IndexedSlices) else target)


def _parts(graph: tf.Graph, key: Any) -> list[tf.Tensor]:
    return [graph.as_graph_element(each) for each in tf.nest.flatten(key, expand_composites=True)]
