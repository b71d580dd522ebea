"""Questions about what depends on what in a v1 graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._internals import written_inputs

_ASSIGNMENTS = frozenset(
    f"{name}{suffix}"
    for name in ("Assign", "AssignAdd", "AssignSub")
    for suffix in ("", "VariableOp")
)
_PASS_THROUGH = frozenset({"Switch", "RefSwitch", "Enter", "RefEnter", "Identity"})
_NESTING = frozenset({"If", "Case", "While", "StatefulPartitionedCall"})
_RAW_UPDATES = (
    "Apply",
    "SparseApply",
    "Scatter",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceScatter",
)
_PLACEHOLDERS = frozenset({"Placeholder", "PlaceholderV2"})
_DRAWS = ("IteratorGetNext", "QueueDequeue", "MultiDeviceIteratorGetNext", "PyFunc", "EagerPyFunc")
_RANDOM = ("Random", "TruncatedNormal", "Multinomial")


def op_of(node: Any) -> tf.Operation:
    if isinstance(node, tf.IndexedSlices | tf.SparseTensor):
        node = node.values
    return node if isinstance(node, tf.Operation) else node.op


def ancestors(
    nodes: Iterable[Any], *, control: bool = True, fed: Collection[str] = ()
) -> set[tf.Operation]:
    """The operations that run when `nodes` do, themselves included. `fed` are tensors' names."""
    found = set(map(op_of, nodes))
    pending = list(found)
    while pending:
        op = pending.pop()
        inputs = [tensor.op for tensor in op.inputs if tensor.name not in fed]
        for each in inputs + op.control_inputs if control else inputs:
            if each not in found:
                found.add(each)
                pending.append(each)
    return found


def descendants(node: Any) -> set[tf.Operation]:
    """The operations that take the value of `node`, directly or not, and its own."""
    found = {op_of(node)}
    pending = list(found)
    while pending:
        users = {user for each in pending.pop().outputs for user in each.consumers()} - found
        found |= users
        pending += users
    return found


def draws_data(op: tf.Operation) -> bool:
    return op.type.startswith(_DRAWS) and op.type != "PyFuncStateless"


def is_random(op: tf.Operation) -> bool:
    return op.type.startswith(_RANDOM) and not any(it in op.type for it in ("Queue", "Dataset"))


def sources(ops: Iterable[tf.Operation]) -> set[tf.Operation]:
    """Those by which data enters."""
    return {op for op in ops if op.type in _PLACEHOLDERS or draws_data(op)}


def assigned_by(op: tf.Operation) -> tf.Operation | None:
    """The operation of the variable that `op` assigns to, if it does."""
    if op.type not in _ASSIGNMENTS:
        return None
    return _variable_behind(op.inputs[0])


def _variable_behind(tensor: tf.Tensor) -> tf.Operation:
    target = tensor.op
    while target.type in _PASS_THROUGH:
        target = target.inputs[0].op
    return target


def may_write(op: tf.Operation) -> list[tf.Operation | None]:
    """The same, also for a raw update, and for a branch, a loop or a function."""
    if op.type in _NESTING or op.type.startswith(_RAW_UPDATES):
        return list(map(_variable_behind, written_inputs(op)))
    return [assigned_by(op)]


def at_top_level(node: Any) -> bool:
    """Outside every branch and loop, so that it can be fetched and fed."""
    op = op_of(node)
    return not op.graph.building_function and op.graph.is_fetchable(op)
