"""Records the forward pass of the live graph."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nanguard.backends.dynet._explain import operations
from nanguard.backends.dynet._explain.tables import ParameterNames
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._internals.graph import Node
from nanguard.core.sites import Site
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Record, Remap, Trace, Value

_EXACT_IN_FLOAT32 = 2**24
_BATCH_VARIANTS = ("SumDimension", "MomentDimension", "StdDimension")


class Forward:
    """Every value is laid out as (batch, ..., columns, rows), all with one rank.

    That is DyNet's memory read in C order, and NumPy then broadcasts as DyNet does.
    """

    def __init__(
        self,
        trace: Trace,
        nodes: Sequence[Node],
        sites: Sequence[Site | None],
        names: ParameterNames,
    ) -> None:
        self.trace, self.nodes = trace, nodes
        self.values: dict[int, Value] = {}
        self.records: dict[int, Record] = {}
        self._sites, self._names = sites, names
        self._rank = max([1, *(len(node.dims) for node in nodes)])

    def record(self, wanted: Sequence[int]) -> None:
        """`wanted` is in order, and has the arguments of all its nodes."""
        sums = self._running_sums(wanted)
        for index in wanted:
            node = self.nodes[index]
            if node.kind in operations.PARAMETERS or node.kind in operations.INPUTS:
                self.values[index] = self._leaf(index)
                continue
            record = self._sum(index, sums[index]) if index in sums else self._operation(index)
            self.records[index], self.values[index] = record, record.outputs[0]

    def shape(self, index: int) -> tuple[int, ...]:
        node = self.nodes[index]
        return (node.batch, *[1] * (self._rank - len(node.dims)), *node.dims[::-1])

    def array(self, index: int) -> np.ndarray:
        return graph.value(index, self.nodes[index]).reshape(self.shape(index))

    def _leaf(self, index: int) -> Value:
        node, array = self.nodes[index], self.array(index)
        if node.kind in operations.INPUTS:
            return self.trace.leaf(array, "constant" if _is_a_mask(array) else "input")
        return self.trace.leaf(array, "parameter", self._names.of_node(node.storages, array))

    def _sum(self, index: int, terms: list[int]) -> Record:
        inputs, operands = [self.values[t] for t in terms], [self.array(t) for t in terms]
        site = self._sites[index]
        return self.trace.record(
            "add_n", inputs, operands, [self.array(index)], name="add", site=site
        )

    def _operation(self, index: int) -> Record:
        node, output = self.nodes[index], self.array(index)
        op, name = operations.describe(node.kind)
        args = list(node.args)
        if node.kind == "CwiseSum" and self._is_subtraction(index):
            op, name, args[1] = "sub", "subtract", self.nodes[args[1]].args[0]
        if node.kind in _BATCH_VARIANTS:
            name += "_batches" if node.batch < self.nodes[args[0]].batch else "_dim"
        inputs, operands = [self.values[each] for each in args], [self.array(each) for each in args]
        clean_operands = all(value.marks is None for value in inputs)
        if node.kind in operations.WITH_A_NUMBER and not np.isfinite(output).all():
            op, name = self._add_number(index, op, name, inputs, operands)
        record = self.trace.record(
            op,
            inputs,
            operands,
            [output],
            name=name,
            site=self._sites[index],
            axes=_axes(op, operands, output, len(self.nodes[args[0]].dims)) if args else None,
        )
        if not record.finite and op in ("move", "gather"):
            record.remap = self._remap(index)
        if not record.finite and clean_operands and args:
            nan = record.outputs[0].stats.nan > 0
            record.finding = operations.find_fault(node.kind, name, operands, nan)
        return record

    def _is_subtraction(self, index: int) -> bool:
        """DyNet builds `a - b` as `a + (-b)`."""
        args = self.nodes[index].args
        return len(args) == 2 and args[1] < index and self.nodes[args[1]].kind == "Negate"

    def _add_number(
        self, index: int, op: str, name: str, inputs: list[Value], operands: list[np.ndarray]
    ) -> tuple[str, str]:
        """Makes the number inside the node an operand, finding it by a neutral argument."""
        node = self.nodes[index]
        neutral = np.full(node.size, op == "mul", np.float32)
        number = graph.rerun_forward(index, node, [neutral])[0]
        if op == "mul" and np.isinf(number):  # `x / 0` is built as `x * (1 / 0)`
            op, name, number = "div", "divide", np.float32(0)
        position = 0 if op == "sub" else 1
        role = "input" if np.isnan(number) or (np.isinf(number) and op == "sub") else "constant"
        inputs.insert(position, self.trace.leaf(number, role))
        operands.insert(position, np.asarray(number))
        return op, name

    def _remap(self, index: int) -> Remap | None:
        """Lets the node move its operands' positions now, while the graph lives."""
        node = self.nodes[index]
        ends = np.cumsum([self.nodes[each].size for each in node.args])
        if node.shares_value:
            return lambda arrays: [arrays[0]]
        if not graph.can_rerun(node) or ends[-1] > _EXACT_IN_FLOAT32:
            return None
        positions = np.split(np.arange(ends[-1], dtype=np.float32), ends[:-1])
        taken = graph.rerun_forward(index, node, positions).astype(np.int32)
        return lambda arrays: [np.concatenate([np.ravel(each) for each in arrays])[taken]]  # type: ignore[arg-type]

    def _running_sums(self, wanted: Sequence[int]) -> dict[int, list[int]]:
        """The terms of each `total = total + loss` over like scalars, which is a list too."""
        nodes = self.nodes
        uses = Counter(arg for index in wanted for arg in nodes[index].args)
        chains: dict[int, list[int]] = {}
        for index in wanted:
            node = nodes[index]
            if node.kind != "CwiseSum" or node.size != 1:
                continue
            total, term = node.args
            if total in chains and uses[total] == 1 and self._sites[total] == self._sites[index]:
                chains[index] = chains.pop(total)
                chains[index].append(term)
            else:
                chains[index] = [total, term]
        sums = {index: self._samples(terms) for index, terms in chains.items()}
        return {index: terms for index, terms in sums.items() if terms}

    def _samples(self, terms: list[int]) -> list[int]:
        if not self.nodes[terms[0]].args and not self.array(terms[0]).any():
            terms = terms[1:]  # the 0 that the total starts from
        alike = len({self._maker(each) for each in terms}) <= len(terms) // 2
        return terms if alike and len(terms) > 2 else []

    def _maker(self, index: int) -> tuple[str, Site | None]:
        return self.nodes[index].kind, self._sites[index]


def _is_a_mask(array: np.ndarray) -> bool:
    masked = array == -np.inf
    return bool(masked.any() and (masked | (array == 0)).all())


def _axes(
    op: str, operands: list[np.ndarray], output: np.ndarray, rank: int
) -> tuple[int, ...] | None:
    """DyNet does not tell them. The shapes do, and where those tie, the pattern of bad elements."""
    source = operands[0]
    if op in vocabulary.SOFTMAXES:
        ruined = np.isnan(output)
        by_column = rank < 2 or (ruined.any(-1) == ruined.all(-1)).all()
        return (source.ndim - (1 if by_column else 2),)
    if op not in vocabulary.REDUCTIONS:
        return None
    if len(operands) > 1:
        return ()  # across a list, element by element
    batch = (0,) if len(output) < len(source) else ()
    inner = [axis for axis in range(1, source.ndim) if source.shape[axis] > 1]
    candidates = [
        (*batch, *axes)
        for count in range(len(inner) + 1)
        for axes in itertools.combinations(inner[::-1], count)
        if math.prod(source.shape[each] for each in (*batch, *axes)) * output.size == source.size
    ]
    if len(candidates) > 1 and not np.isfinite(output).all():
        bad, spoiled = ~np.isfinite(source), ~np.isfinite(output).ravel()
        candidates.sort(
            key=lambda axes: min(
                (each.ravel() != spoiled).sum() for each in (bad.any(axes), bad.all(axes))
            )
        )
    return candidates[0] if candidates else None
