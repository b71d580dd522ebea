"""Traces a step of a v1 session, by fetching every tensor that its targets depend on."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain.graph import (
    NESTING,
    GraphRecorder,
    Slot,
    ancestors,
    handles_lists,
)
from nanguard.backends.tensorflow._explain.operations import holds_numbers
from nanguard.backends.tensorflow._explain.optimised import find_path
from nanguard.backends.tensorflow._explain.replay import UNOPTIMISED
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.backends.tensorflow._v1.ancestry import draws_data
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.step import thread

_SWITCHES = frozenset({"Switch", "RefSwitch"})
_GIVING_FLOW = frozenset(f"TensorArray{it}V3" for it in ("", "Write", "Scatter", "Split", "Grad"))
_REJOINING = frozenset({"Merge", "RefMerge", "Exit", "RefExit"})


def trace_session(
    session: tf.compat.v1.Session,
    feed_dict: Mapping[Any, Any] | None,
    targets: Iterable[tuple[Role, Any]],
) -> Trace:
    """Evaluates the targets once more, and nothing that they do not depend on."""
    graph = session.graph
    wanted = [(role, _tensor_in(graph, each)) for role, each in targets if each is not None]
    keys = tf.nest.flatten(list(feed_dict or ()), expand_composites=True)
    fed = {graph.as_graph_element(key).name for key in keys}
    ops = ancestors([tensor for _, tensor in wanted], fed)
    step = _Step(graph, fed)
    fetches = step.fetches(ops)
    arrays = _run(session, fetches, feed_dict)
    trace = step.trace(ops, arrays, wanted)
    if not all(value.stats.finite for _, value in trace.targets):
        return trace

    def fetch(tensors: list[tf.Tensor]) -> Any:
        return _run(session, [fetches[each.name] for each in tensors], feed_dict)

    try:
        path = find_path([tensor for _, tensor in wanted], fetch)
    except KeyError:  # It leads into a loop, from which nothing can be fetched.
        trace.inexact = trace.inexact or UNOPTIMISED
        return trace
    if path is not None:
        step = _Step(graph, fed)
        trace = step.trace(ops, arrays | path.arrays, wanted)
        path.mark(step.recorder)
    return trace


def _run(session: Any, fetches: Any, feed: Any) -> Any:
    """Marked, so that the hooks take nothing in it for the script's."""
    before, thread.replaying = thread.replaying, True
    try:
        return session.run(fetches, feed)
    finally:
        thread.replaying = before


def failed_op(graph: tf.Graph, error: Any) -> tf.Operation | None:
    """For an operation within a branch, the conditional, after which its function is named."""
    within = re.search(r"function_node (\w+)_(?:true|false)_\d+", str(error.__context__))
    if error.op is not None or within is None:
        return error.op
    named = (op for op in graph.get_operations() if re.sub(r"\W", "_", op.name) == within[1])
    return next(named, None)


def trace_failure(session: Any, feed: Mapping[Any, Any], failed: tf.Operation) -> Trace | None:
    """Of the numbers that an operation has refused. None where that would draw another batch."""
    numbers, pending, seen = [], list(failed.inputs), set()
    for tensor in pending:  # An assertion is given a truth value, and sits in a branch.
        if tensor.name not in seen:
            seen.add(tensor.name)
            if tensor.dtype.is_floating and not internals.is_in_v1_control_flow(tensor.op):
                numbers += [] if tensor.op.type in _SWITCHES else [tensor]
            if not numbers or numbers[-1] is not tensor:
                pending += tensor.op.inputs
    keys = tf.nest.flatten(list(feed), expand_composites=True)
    fed = {session.graph.as_graph_element(key).name for key in keys}
    needed = (op for op in ancestors(numbers, fed) if op.outputs[0].name not in fed)
    if not numbers or any(map(draws_data, needed)):
        return None
    return trace_session(session, feed, [(Role.LOSS, each) for each in numbers])


class _Step:
    """Tensors go by name, since they cannot be hashed."""

    def __init__(self, graph: tf.Graph, fed: set[str]) -> None:
        self.recorder = GraphRecorder(Trace("tensorflow"))
        self.fed = fed
        self.arrays: dict[str, Any] = {}
        self._graph = graph
        self._hidden: set[tf.Operation] = set()
        self._slots: dict[str, Slot] = {}
        keys = tf.compat.v1.GraphKeys
        variables = graph.get_collection(keys.GLOBAL_VARIABLES)
        self._variables = {each.op: each for each in variables}

    def fetches(self, ops: list[tf.Operation]) -> dict[str, Any]:
        fetches = {op.outputs[0].name: self._variables[op] for op in ops if op in self._variables}
        flows = _flows(ops)
        for op in ops:
            if self._may_be_dead(op):
                self._hidden.add(op)
            elif self._graph.is_fetchable(op):
                given = [tensor for tensor in op.outputs if tensor.name in self.fed]
                shown = (t for t in given or op.outputs if t.name not in flows)
                fetches |= {t.name: t for t in shown if holds_numbers(t.dtype)}
        return fetches

    def trace(
        self, ops: list[tf.Operation], arrays: dict[str, Any], wanted: list[tuple[Role, Any]]
    ) -> Trace:
        self.arrays = arrays
        with internals.eager_mode():
            for op in ops:
                self.add(op)
        for role, tensor in wanted:
            for value in self.values_behind([tensor]):
                self.recorder.trace.target(role, value)
        return self.recorder.trace

    def add(self, op: tf.Operation) -> None:
        if (op.type in NESTING or handles_lists(op)) and self._look_inside(op):
            return
        names = [tensor.name for tensor in op.outputs if tensor.name in self.arrays]
        if names:
            slots = self._record(op, [self.arrays[name] for name in names])
            self._slots.update(zip(names, slots, strict=True))

    def values_behind(self, tensors: Iterable[tf.Tensor]) -> list[Value]:
        """The tensors' values; for one that could not be seen, those that went into it."""
        pending, seen = list(tensors), set()
        found: list[Value] = []
        for tensor in pending:
            if tensor.name in self._slots and tensor.name not in seen:
                found += self._slots[tensor.name].values
            elif tensor.name not in seen:
                pending += tensor.op.inputs
            seen.add(tensor.name)
        return found

    def _look_inside(self, op: tf.Operation) -> bool:
        try:
            slots = self.recorder.run(op, [self._slots[tensor.name] for tensor in op.inputs])
        except Exception:  # it needs its session, as for a lookup table: blame it as a whole
            logging.getLogger("nanguard").debug("nanguard: cannot run %s", op.name, exc_info=True)
            return False
        self._slots.update(zip((tensor.name for tensor in op.outputs), slots, strict=True))
        return True

    def _record(self, op: tf.Operation, outputs: list[Any]) -> list[Slot]:
        role, name = self._leaf_role(op)
        if role is not None:
            return [Slot(each, (self.recorder.trace.leaf(each, role, name),)) for each in outputs]
        if op.type == "Const":
            return [self.recorder.add_constant(op, outputs[0])]
        if op.type in NESTING or any(tensor.name not in self._slots for tensor in op.inputs):
            return self.recorder.add_opaque(op, self.values_behind(op.inputs), outputs)
        return self.recorder.add(op, [self._slots[tensor.name] for tensor in op.inputs], outputs)

    def _leaf_role(self, op: tf.Operation) -> tuple[str | None, str]:
        fed = any(tensor.name in self.fed for tensor in op.outputs)
        if fed or op.type.startswith(("IteratorGetNext", "QueueDequeue")):
            return "input", op.name
        source = op.inputs[0].op if op.type == "ReadVariableOp" else op
        if source in self._variables:
            return "parameter" if self._variables[source].trainable else "state", source.name
        # Keras keeps its variables out of the graph's collections.
        return "parameter" if op.type == "ReadVariableOp" else None, source.name

    def _may_be_dead(self, op: tf.Operation) -> bool:
        """In v1 control flow, whatever follows a Switch may never run, until a Merge or an Exit."""
        if op.type in _SWITCHES or internals.is_in_v1_control_flow(op):
            return True
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        # Gradients hang constants on an Identity of a Switch, which is no ancestor by data.
        pivots = (t.op.type for each in op.control_inputs for t in each.inputs)
        follows = not self._hidden.isdisjoint(earlier) or not _SWITCHES.isdisjoint(pivots)
        return follows and op.type not in _REJOINING


def _flows(ops: list[tf.Operation]) -> set[str]:
    """The zeros that stand for the older kind of `TensorArray`, and would hide what is in it."""
    arrays = [op for op in ops if op.type.startswith("TensorArray")]
    taken = [op.inputs[-1] for op in arrays if op.type != "TensorArrayV3"]
    given = [op.outputs[-1] for op in arrays if op.type in _GIVING_FLOW]
    return {each.name for each in (*taken, *given)}


def _tensor_in(graph: tf.Graph, target: Any) -> tf.Tensor:
    return graph.as_graph_element(target.values if isinstance(target, tf.IndexedSlices) else target)
