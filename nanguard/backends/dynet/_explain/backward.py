"""Records the part of the live graph's backward pass in which gradients are not finite."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from nanguard.backends.dynet._explain import operations
from nanguard.backends.dynet._explain.forward import Forward
from nanguard.backends.dynet._internals import graph
from nanguard.core.measurements import Role
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Finding, Record, Value

# Their derivatives do not read their operands.
_LINEAR = frozenset({"add", "sub", "neg", "add_n", "sum", *vocabulary.MOVES})
# Their derivatives have poles; any other's can only overflow.
_WITH_POLES = frozenset(
    {"sqrt", "log", "pow", "norm", "std", "normalize", "asin", "acos", "acosh", "atanh", "logdet"}
)


class Backward:
    """DyNet keeps each node's whole gradient. The share of each of its users is recomputed."""

    def __init__(self, forward: Forward, involved: Sequence[int]) -> None:
        self._forward, self._trace, self._nodes = forward, forward.trace, forward.nodes
        self._involved = involved
        self._uses = Counter(arg for node in self._nodes for arg in node.args)
        self._gradients: dict[int, np.ndarray | None] = {}
        self._bad: dict[int, bool] = {}
        self._shares: dict[int, list[tuple[Value, np.ndarray | None]]] = defaultdict(list)

    def record(self) -> None:
        for index in reversed(self._involved):
            node = self._nodes[index]
            shares = self._shares.pop(index, [])
            if node.kind in operations.PARAMETERS:
                if node.kind != "ConstParameterNode" and self._is_bad(index):
                    self._target(index, shares)
            elif node.shares_gradient:
                # Its users have written straight into its argument's gradient.
                self._shares[node.args[0]] += [self._reshaped(index, each) for each in shares]
            elif node.args and node.kind != "NoBackprop":
                slots = [slot for slot, arg in enumerate(node.args) if self._is_bad(arg)]
                if slots:
                    incoming = self._total(index, shares)
                    for slot in slots:
                        self._pass_on(index, slot, incoming)

    def _gradient(self, index: int) -> np.ndarray | None:
        if index not in self._gradients:
            flat = graph.gradient(index, self._nodes[index])
            shaped = None if flat is None else flat.reshape(self._forward.shape(index))
            self._gradients[index] = shaped
        return self._gradients[index]

    def _is_bad(self, index: int) -> bool:
        if index not in self._bad:
            gradient = self._gradient(index)
            self._bad[index] = gradient is not None and not np.isfinite(gradient).all()
        return self._bad[index]

    def _target(self, index: int, shares: list[tuple[Value, np.ndarray | None]]) -> None:
        for value in [value for value, _ in shares] or [self._total(index, [])]:
            self._trace.target(Role.GRADIENT, value)

    def _total(self, index: int, shares: list[tuple[Value, np.ndarray | None]]) -> Value:
        gradient = self._gradient(index)
        if not self._is_bad(index):
            return self._trace.leaf(gradient, "constant")
        if len(shares) == 1:
            return shares[0][0]
        inputs = [value for value, _ in shares]
        record = self._add("add_n", inputs, gradient, self._forward.records.get(index))
        if not shares and record.outputs[0].stats.nan:
            # Autobatching also derives nodes that the loss does not use, and 0 * NaN is NaN.
            record.finding = Finding("unknown", "no operation that the loss uses made this NaN")
        elif not shares:
            record.finding = Finding("overflow", "the sum of a node's gradients exceeds float32")
        return record.outputs[0]

    def _pass_on(self, index: int, slot: int, incoming: Value) -> None:
        node, forward = self._nodes[index], self._forward.records[index]
        arg = node.args[slot]
        if incoming.marks is not None and self._nodes[arg].kind in operations.PARAMETERS:
            # Nothing is learnt from one more product, which is as large as the parameter.
            self._shares[arg].append((incoming, None))
            return
        share = self._share(index, slot, incoming)
        if share is None or np.isfinite(share).all():
            return
        inputs = [incoming]
        if incoming.marks is None and forward.op not in _LINEAR:
            inputs += [*forward.inputs, *forward.outputs]
        pointwise = forward.op in vocabulary.ELEMENTWISE
        record = self._add("elementwise" if pointwise else "other", inputs, share, forward)
        if all(value.marks is None for value in inputs):
            record.finding = _find_fault(forward, incoming)
        self._shares[arg].append((record.outputs[0], share))

    def _share(self, index: int, slot: int, incoming: Value) -> np.ndarray | None:
        node = self._nodes[index]
        arg, gradient = node.args[slot], self._gradient(index)
        if gradient is None:
            return None
        if self._uses[arg] == 1 and not self._nodes[arg].shares_gradient:
            return self._gradient(arg)
        if graph.can_rerun_backward(node):
            share = graph.rerun_backward(index, node, gradient, slot, self._nodes[arg].size)
            return share.reshape(self._forward.shape(arg))
        # Softmaxes, joins, pooling and dropout: they pass trouble on, but start none.
        nan_operand = any(value.stats.nan for value in self._forward.records[index].inputs)
        return self._gradient(arg) if incoming.marks is not None or nan_operand else None

    def _reshaped(
        self, index: int, share: tuple[Value, np.ndarray | None]
    ) -> tuple[Value, np.ndarray | None]:
        value, array = share
        if array is None:
            return share
        array = array.reshape(self._forward.shape(self._nodes[index].args[0]))
        return self._add("reshape", [value], array, self._forward.records[index]).outputs[0], array

    def _add(self, op: str, inputs: list[Value], output: object, forward: Record | None) -> Record:
        operands = [None] * len(inputs)
        name = "gradient" if forward is None else forward.name
        return self._trace.record(
            op, inputs, operands, [output], name=name, phase="backward", forward=forward
        )


def _find_fault(forward: Record, incoming: Value) -> Finding | None:
    """Why a derivative is not finite at finite operands, where the general rules cannot say."""
    if forward.op == "std" and forward.inputs[0].shape == forward.outputs[0].shape:
        return Finding("empty-reduction", f"{forward.name} of one element has no derivative")
    if forward.op in _WITH_POLES:
        return None
    if forward.op == "div":
        detail = f"the derivative of {forward.name} divides by the square of a number near 0"
        return Finding("singularity", detail, remedy="division")
    detail = (
        f"the derivative of {forward.name}, times a gradient of up to "
        f"{incoming.stats.absmax:.3g}, exceeds float32"
    )
    return Finding("overflow", detail)
