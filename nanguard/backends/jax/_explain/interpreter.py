"""Runs a jaxpr one primitive at a time, into a trace."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Graph, Node, Slot, bodies_of, inline
from nanguard.backends.jax._compile.operations import NEUTRAL
from nanguard.backends.jax._compile.rewrite import split_scan, split_while
from nanguard.backends.jax._explain import shards
from nanguard.backends.jax._explain.provenance import Provenance, link_derivatives, provenance
from nanguard.backends.jax._explain.values import Place, Run, TracedArray
from nanguard.backends.jax._protect.update import choose
from nanguard.core.measurements import Role
from nanguard.core.sites import Site
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Finding, Record, Remap, Trace, Value

_CALLS = (*_versions.CALLS, "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
_TARGETS = {markers.LOSS: Role.LOSS, markers.GRADIENTS: Role.GRADIENT}
# Operations that people know by the library function that they called, not by the primitive.
_KNOWN_BY_CALL = frozenset({"where", "gather", "max", "solve", "decomposition", "other"})
_BY_GAPS = ("svd", "eig", "eigh")
_UNHELPFUL = re.compile(
    r"(^|_)(op|call|wrap\w*|traced?|bind|rule|jvp|vjp|impl|fun|fn|getitem)(_|$)"
)


class Interpreter:
    def __init__(self, caller: Site | None = None) -> None:
        self.trace = Trace("jax")
        self.graphs: dict[Node, list[Graph]] = {}
        self._origins: list[Provenance] = []
        self._provenance = functools.cache(functools.partial(provenance, caller=caller))
        self._constants: dict[Slot, TracedArray] = {}

    def leaf(self, array: Any, role: str | None = None, name: str = "") -> TracedArray:
        """Without a role: a literal or a mask is the program's, and the rest is data."""
        value = self.trace.leaf(_versions.plain(array), role or "input", name)
        if role is None and (not value.shape or value.stats.neginf > sum(value.stats[:2]) == 0):
            value.role = "constant"
        return TracedArray(array, value)

    def finish(self) -> Trace:
        link_derivatives(self.trace, self._origins)
        return self.trace

    def evaluate(
        self, graph: Graph, args: Sequence[TracedArray], place: Place
    ) -> list[TracedArray]:
        return shards.alone(self.run(graph, args, place))

    def run(self, graph: Graph, args: Sequence[TracedArray], place: Place) -> Run:
        held = dict(zip(graph.ins, args, strict=True))
        last_use = {slot: node for node in graph.nodes for slot in (*node.outs, *node.ins)}
        results = set(graph.outs)
        for node in graph.nodes:
            operands = [self._read(held, slot) for slot in node.ins]
            held.update(zip(node.outs, (yield from self.step(node, operands, place)), strict=True))
            for slot in (*node.ins, *node.outs):  # so that memory stays near the step's own
                if last_use[slot] is node and slot not in results:
                    held.pop(slot, None)
        return [self._read(held, slot) for slot in graph.outs]

    def step(self, node: Node, operands: list[TracedArray], place: Place) -> Run:
        if node.kind is not None:
            return self.marker(node, operands)
        if node.op in _CALLS:
            return (yield from self.run(self._bodies(node)[0], operands, place))
        if node.op == "scan":
            return (yield from self._scan(node, operands, place))
        if node.op == "while":
            return (yield from self._while(node, operands, place))
        if node.op == "cond":
            branch = self._bodies(node)[int(operands[0].array)]
            return (yield from self.run(branch, operands[1:], place))
        if node.op == "shard_map":
            return shards.run_on_devices(self, node, self._bodies(node)[0], operands, place)
        if place.sharded and shards.is_collective(node):
            return (yield node, operands)
        return self.primitive(node, operands, place)

    def marker(self, node: Node, operands: list[TracedArray]) -> list[TracedArray]:
        tag = node.params["tag"]
        if node.kind == markers.PARAMETERS:
            for name, each in zip(tag, operands, strict=True):
                _declare_parameter(each.value, name)
        elif node.kind in _TARGETS:
            for each in operands:
                self.trace.target(_TARGETS[node.kind], each.value)
        kept = markers.passed_on(operands, node.params["kind"], tag)
        if node.kind != markers.LEAVE or all(each.value.stats.finite for each in operands):
            return kept
        arrays = markers.withhold_if_bad(*(each.array for each in operands), **node.params)
        pairs = zip(kept, arrays, strict=True)
        return [self.record(node, "where", [old], [new], Place())[0] for old, new in pairs]

    def primitive(self, node: Node, operands: list[TracedArray], place: Place) -> list[TracedArray]:
        bind = functools.partial(shards.bind_unsharded, node) if place.sharded else node.bind
        arrays = bind([each.array for each in operands])
        op = NEUTRAL.get(node.op, "other" if operands else "constant")
        if node.op == "integer_pow":
            operands = [*operands, self.leaf(float(node.params["y"]))]
        if op == "matmul":
            self._note_sample_axis(node, [each.value for each in operands])
        remap = _remap(node, operands) if op in ("move", "gather") else None
        return self.record(node, op, operands, arrays, place, remap)

    def record(
        self,
        node: Node,
        op: str,
        operands: Sequence[TracedArray],
        arrays: Sequence[Any],
        place: Place,
        remap: Remap | None = None,
    ) -> list[TracedArray]:
        origin = self._provenance(node)
        known = op in vocabulary.REDUCTIONS or op == "transpose"
        record = self.trace.record(
            op,
            [each.value for each in operands],
            [_versions.plain(each.array) for each in operands],
            [_versions.plain(each) for each in arrays],
            name=_name(node, op, origin),
            phase=origin.phase,
            site=origin.site,
            module=origin.module,
            axes=node.params.get("axes", node.params.get("permutation")) if known else None,
            remap=remap,
            context=place.context,
        )
        if origin.routine in _BY_GAPS and op == "div" and origin.differentiated and _born(record):
            what = "singular values" if origin.routine == "svd" else "eigenvalues"
            detail = f"the derivative of {origin.routine} divides by the gaps between {what}"
            record.finding = Finding("singularity", f"{detail}, and two are equal", remedy="matrix")
        # It subtracts the largest term first, so the sum is 0 only if no term is left.
        if op == "log" and "logsumexp" in origin.functions and operands[0].value.stats.finite:
            record.finding = Finding("all-masked", "every term of a logsumexp is masked")
        self._origins.append(origin)
        return list(map(TracedArray, arrays, record.outputs))

    def _note_sample_axis(self, node: Node, values: list[Value]) -> None:
        """Samples are no axis that a product sums over, or that its weights have too."""
        for side, (data, other) in enumerate((values[:2], values[1::-1])):
            if data.learned or not _is_parameter(other):
                continue
            numbers: Any = node.params.get("dimension_numbers")
            if node.op == "dot_general":
                taken = {*numbers[0][side], *numbers[1][side]}
                free = (at for at in range(len(data.shape)) if at not in taken)
                self.trace.sample_axes.setdefault(data.shape, next(free, None))
            elif node.op == "conv_general_dilated" and side == 0:
                self.trace.sample_axes.setdefault(data.shape, numbers.lhs_spec[0])

    def _read(self, held: dict[Slot, TracedArray], slot: Slot) -> TracedArray:
        if slot.constant and slot not in self._constants:
            self._constants[slot] = self.leaf(slot.value)
        return self._constants[slot] if slot.constant else held[slot]

    def _bodies(self, node: Node) -> list[Graph]:
        if node not in self.graphs:
            callers = (node.eqn, *node.callers)
            self.graphs[node] = [inline(body, callers) for body in bodies_of(node.eqn)]
        return self.graphs[node]

    def _scan(self, node: Node, operands: list[TracedArray], place: Place) -> Run:
        consts, carry, xs = split_scan(node, operands)
        body, length = self._bodies(node)[0], node.params["length"]
        rows: dict[int, list[TracedArray]] = {}
        for at in reversed(range(length)) if node.params["reverse"] else range(length):
            inside = place.within(f"in iteration {at} of scan")
            given = [self.item(node, each, at, inside) for each in xs]
            results = yield from self.run(body, [*consts, *carry, *given], inside)
            carry, rows[at] = results[: len(carry)], results[len(carry) :]
        ys = []
        for column, slot in enumerate(body.outs[len(carry) :]):
            parts = [rows[at][column] for at in range(length)]
            stacked = _stack([each.array for each in parts], slot.aval)
            ys += self.record(node, "move", parts, [stacked], place, _restack)
            ys[-1].parts = parts
        return [*carry, *ys]

    def item(self, node: Node, whole: TracedArray, at: int, place: Place) -> TracedArray:
        if whole.parts:  # as saved by the forward loop, for the backward one
            return whole.parts[at]
        item = whole.array[at]
        return self.record(node, "move", [whole], [item], place, functools.partial(_pick, at))[0]

    def _while(self, node: Node, operands: list[TracedArray], place: Place) -> Run:
        tested, consts, carry = split_while(node, operands)
        test, body = self._bodies(node)
        count = 0
        while True:
            inside = place.within(f"in iteration {count} of while_loop")
            (going,) = yield from self.run(test, [*tested, *carry], inside)
            lanes = np.asarray(going.array)
            if not lanes.any():
                return carry
            results = yield from self.run(body, [*consts, *carry], inside)
            if not lanes.all():  # under `vmap`, lanes that are done keep their values
                for at, (new, old) in enumerate(zip(results, carry, strict=True)):
                    kept = choose(lanes, new.array, old.array)
                    results[at] = self.record(node, "where", [new, old], [kept], inside)[0]
            carry, count = results, count + 1


def _born(record: Record) -> bool:
    return not record.finite and all(each.stats.finite for each in record.inputs)


def _is_parameter(value: Value) -> bool:
    while value.producer is not None and value.producer.op in ("reshape", "transpose", "cast"):
        value = value.producer.inputs[0]
    return value.role == "parameter"


def _declare_parameter(value: Value, name: str) -> None:
    value.learned = True
    while value.producer is not None and len(value.producer.inputs) == 1:
        if value.producer.op not in ("reshape", "move", "cast"):
            return
        value = value.producer.inputs[0]
        value.learned = True
    if value.producer is None:
        value.role, value.name = "parameter", name or value.name


def _name(node: Node, op: str, origin: Provenance) -> str:
    site = origin.site and (origin.site.inside or origin.site)
    call = ((site and site.call) or "").strip("_")
    if origin.routine is not None:
        return origin.routine
    if op in _KNOWN_BY_CALL and call.isidentifier() and not _UNHELPFUL.search(call):
        return call
    return (
        op if op in ("matmul", "where", "cast", "pow", "add") else node.op.removeprefix("reduce_")
    )


def _remap(node: Node, operands: Sequence[TracedArray]) -> Remap:
    indices = [None if each.value.dtype else each.array for each in operands]

    def remap(labels: list[np.ndarray | None]) -> list[Any]:
        given = [
            i if a is None else a.astype(np.float32) for i, a in zip(indices, labels, strict=True)
        ]
        return shards.bind_unsharded(node, given)

    return remap


def _stack(arrays: list[Any], aval: Any) -> Any:
    if not arrays:
        return jnp.zeros((0, *aval.shape), aval.dtype)
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return jnp.stack(arrays)
    return np.stack([np.asarray(each, aval.dtype) for each in arrays])  # with nothing to compile


def _restack(labels: Any) -> list[Any]:
    return [np.stack(labels)]


def _pick(at: int, labels: Any) -> list[Any]:
    return [labels[0][at]]
