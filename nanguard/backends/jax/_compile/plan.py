"""Works out, before a step is compiled, what each of its updates must measure and put back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers, pooled, tentative
from nanguard.backends.jax._compile.graph import (
    Graph,
    Node,
    Slot,
    ancestors,
    bodies_of,
    fitting_names,
    inline,
    is_marked,
    markers_in,
    markers_of,
)
from nanguard.backends.jax._compile.operations import COPIES, DEVICE_SUMS, ELEMENTWISE
from nanguard.backends.jax._compile.pairs import BUFFER, Pair, dotted, find_pairs
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect.update import Operands, UpdateTag
from nanguard.core.sites import Site, current_site

CONTROL_FLOW = ("scan", "while", "cond", "shard_map")
_RESCALING = frozenset({"mul", "div", "min", "max", "clamp", "convert_element_type"})
_KEEP_FINITE = COPIES | DEVICE_SUMS | {"broadcast_in_dim", "convert_element_type", "div"}


@dataclass(eq=False)
class UpdatePlan:
    """One update, with everything that its decision looks at."""

    node: Node
    tag: UpdateTag
    given: Operands  # of slots
    unclipped: list[Slot]  # the gradients before any clipping
    local: list[Slot]  # and before they were summed over devices
    results: list[Slot]  # what the gate defines: the updates, then the state
    buffers: list[tuple[str, Slot, Slot]] = field(default_factory=list)  # name, old, new
    data: list[Slot] = field(default_factory=list)  # the arguments that are no state
    losses: list[Slot] = field(default_factory=list)  # those shown since the update before
    cleaned: list[Slot] = field(default_factory=list)  # gradients whose NaN the script replaces
    # The heavy part of the update, and what applies it. They run after the decision, so that XLA
    # can fuse them into one pass as it does without a guard.
    deferred: list[Node] = field(default_factory=list)
    tail: list[Node] = field(default_factory=list)
    used: list[Slot] = field(default_factory=list)  # of the results and the tail's, by the rest

    @property
    def lanes(self) -> int:
        return self.node.params["lanes"]


@dataclass(eq=False)
class JaxprPlan:
    """For one jaxpr: the whole step, or the body of a loop, a branch or a `shard_map`."""

    graph: Graph
    bodies: dict[Node, list[JaxprPlan]]
    pairs: list[Pair]
    gates: dict[Node, UpdatePlan]
    returned: list[tentative.Returned]
    caller: Site | None = None  # of a whole step: the line that first called it

    def walk(self) -> Iterator[JaxprPlan]:
        yield self
        for plans in self.bodies.values():
            for plan in plans:
                yield from plan.walk()

    def all_gates(self) -> list[UpdatePlan]:
        return [gate for plan in self.walk() for gate in plan.gates.values()]

    def all_nodes(self) -> Iterator[Node]:
        return (node for plan in self.walk() for node in plan.graph.nodes)


def plan_step(jaxpr: Any) -> JaxprPlan:
    plan = _plan(inline(jaxpr), result_names(jaxpr), None, markers.OPTIMIZER in markers_in(jaxpr))
    plan.caller = current_site()
    return plan


def result_names(jaxpr: Any) -> list[str]:
    return fitting_names(jaxpr.jaxpr.debug_info.result_paths, len(jaxpr.jaxpr.outvars))


def running_statistics(plan: JaxprPlan) -> list[Pair]:
    """Of a function that takes gradients: the state that its forward pass alone writes."""
    later = {node.ins[0] for node in plan.graph.nodes if node.kind == markers.LOSS}
    for node in plan.graph.nodes:
        if node.backward or not later.isdisjoint(node.ins):
            later.update(node.outs)
    return [p for p in plan.pairs if p.role == BUFFER and plan.graph.outs[p.new] not in later]


def checked_losses(plan: JaxprPlan) -> set[int]:
    """The results that are finite if the losses that the gates see are."""
    pending = [node.ins[0] for node in plan.graph.nodes if node.kind == markers.LOSS]
    known = set(pending)
    while pending:  # the terms of a loss
        node = pending.pop().maker
        if node is not None and node.op in ("add", "sub", "mul", "convert_element_type"):
            pending += [each for each in node.ins if each not in known]
            known.update(node.ins)
    for node in plan.graph.nodes:
        if node.op == "shard_map" and node in plan.bodies:
            known.update(node.outs[at] for at in checked_losses(plan.bodies[node][0]))
        elif node.op in _KEEP_FINITE and all(s in known or s.constant for s in node.ins):
            known.update(node.outs)
    return {at for at, slot in enumerate(plan.graph.outs) if slot in known}


def _plan(
    graph: Graph, names: Sequence[str], carries: list[tuple[int, int]] | None, beside: bool
) -> JaxprPlan:
    """`beside` says whether the whole step has an optimizer's update."""
    bodies = {
        node: _plan_bodies(node, beside)
        for node in graph.nodes
        if node.op in CONTROL_FLOW and is_marked(node.eqn)
    }
    inner = {node: _outer_pairs(node, plans) for node, plans in bodies.items()}
    returned = tentative.returned_gradients(graph)
    if not beside:
        idle = [node for node, plans in bodies.items() if not any(p.all_gates() for p in plans)]
        pooled.mark_pooled(graph, idle)
    tentative.drop_unapplied(graph, lambda: find_pairs(graph, inner, names, carries), beside)
    pairs = find_pairs(graph, inner, names, carries)
    gates = {node: _gate(node) for node in graph.nodes if node.kind == markers.LEAVE}
    for node, gate in gates.items():
        owned = [pair for pair in pairs if pair.owner is node]
        if gate.tag.hand_written and owned and set(node.outs).isdisjoint(graph.outs):
            _judge_after_applying(graph, gate, owned)
    losses: list[Slot] = []
    for node in graph.nodes:
        if node in gates:
            gates[node].losses, losses = losses, []
        elif node.kind == markers.LOSS:
            losses.append(node.ins[0])
    state = {graph.ins[pair.old] for pair in pairs}
    for gate in gates.values():
        _hoist(graph, gate)
        gate.data = [s for s in graph.ins if s not in state and is_inexact(s.aval)]
        gate.buffers = _buffers_before(graph, gate, pairs)
        node = gate.node  # takes all that it looks at, so that an interpreter keeps that for it
        buffers = [slot for _, *both in gate.buffers for slot in both]
        node.ins = [*node.ins, *gate.unclipped, *gate.local, *gate.losses, *gate.cleaned, *buffers]
    taken: set[Node] = set()
    for gate in gates.values():
        _defer(graph, gate, taken)
        if gate.deferred:
            _find_tail(graph, gate)
            taken.update(gate.tail)
    return JaxprPlan(graph, bodies, pairs, gates, returned)


def _plan_bodies(node: Node, beside: bool) -> list[JaxprPlan]:
    graphs = [inline(body, (node.eqn, *node.callers)) for body in bodies_of(node.eqn)]
    for slot, source in zip(reversed(graphs[-1].ins), reversed(node.ins), strict=False):
        slot.name = slot.name or source.name
    if node.op == "scan":
        first, count = _versions.scan_sizes(node.params)
        return [_plan(graphs[0], (), [(first + at, at) for at in range(count)], beside)]
    if node.op == "while":
        # Putting back what the test reads, such as a counter, could make the loop endless.
        tested = ancestors(graphs[0].outs)
        slots = graphs[0].ins[node.params["cond_nconsts"] :]
        first = node.params["body_nconsts"]
        carries = [(first + at, at) for at, slot in enumerate(slots) if slot not in tested]
        return [_plan(graphs[1], (), carries, beside)]
    return [_plan(graph, (), None, beside) for graph in graphs]


def _outer_pairs(node: Node, plans: list[JaxprPlan]) -> list[Pair]:
    """The bodies' pairs, as positions among the node's operands, which end with the body's."""
    skipped = len(node.ins) - len(plans[0].graph.ins)
    return [pair._replace(old=pair.old + skipped) for plan in plans for pair in plan.pairs]


def _gate(node: Node) -> UpdatePlan:
    tag = node.params["tag"]
    given = tag.split(node.ins)
    unclipped = [_upstream(slot, frozenset()) for slot in given.unclipped or given.gradients]
    local = [_upstream(slot, DEVICE_SUMS) for slot in unclipped]
    cleaned = [found for slot in unclipped if (found := _before_cleaning(slot)) is not None]
    return UpdatePlan(node, tag, given, unclipped, local, node.outs, cleaned=cleaned)


def _before_cleaning(slot: Slot) -> Slot | None:
    """A gradient as it was before the script replaced its NaN, as `nan_to_num` does."""
    while (node := slot.maker) is not None and node.op == "select_n" and not node.backward:
        test, kept = node.ins[0].maker, [each for each in node.ins[1:] if not _is_fill(each)]
        if test is None or len(kept) != 1:
            break
        slot = kept[0]
        if test.op in ("ne", "is_finite") and set(test.ins) == {slot}:
            return slot
    return None


def _upstream(slot: Slot, also: frozenset[str]) -> Slot:
    """Follows a gradient back through the user's scaling and clipping, to the backward pass."""
    found = slot
    while (node := slot.maker) is not None:
        if node.op not in also and (node.op not in _RESCALING or node.backward):
            break
        whole = [each for each in node.ins if each.shape == slot.shape and not _is_fill(each)]
        if len(whole) != 1 or not is_inexact(whole[0].aval):
            break
        slot = whole[0]
        # Dividing the sum over devices by their number is no clipping, and not worth a pass.
        if slot.maker is None or slot.maker.op not in DEVICE_SUMS - also:
            found = slot
    return found


def _is_fill(slot: Slot) -> bool:
    """Whether the slot is a literal scalar, or a scalar spread over an array."""
    if slot.maker is not None and slot.maker.op == "broadcast_in_dim":
        return not slot.maker.ins[0].shape
    return slot.constant and not slot.shape


def _judge_after_applying(graph: Graph, gate: UpdatePlan, owned: list[Pair]) -> None:
    """Moves a gate on gradients behind the hand-written update, so that it sees the result too."""
    node = gate.node
    direct = dict(zip(node.outs, gate.given.updates, strict=True))
    for each in graph.nodes:
        each.ins = [direct.get(slot, slot) for slot in each.ins]
    old, new = [graph.ins[pair.old] for pair in owned], [graph.outs[pair.new] for pair in owned]
    gate.results = node.outs = [Slot(slot.aval, maker=node) for slot in new]
    for pair, slot in zip(owned, gate.results, strict=True):
        graph.outs[pair.new] = slot
    names = [dotted(slot.name) or f"state.{at}" for at, slot in enumerate(old)]
    gate.tag = dataclasses.replace(gate.tag, state_names=tuple(names))
    gate.given = gate.given._replace(updates=[], new_state=new, old_state=old)
    node.ins = [slot for group in gate.given for slot in group]
    graph.nodes.remove(node)
    graph.nodes.append(node)


def _hoist(graph: Graph, gate: UpdatePlan) -> None:
    """Moves what does not depend on the gate ahead of it: buffers are often updated last."""
    at = graph.nodes.index(gate.node)
    free, bound, blocked = [], [], set(gate.results)
    for node in graph.nodes[at + 1 :]:
        if node.eqn.effects or markers_of(node.eqn) or not blocked.isdisjoint(node.ins):
            bound.append(node)
            blocked.update(node.outs)
        else:
            free.append(node)
    graph.nodes[at:] = [*free, gate.node, *bound]


def _buffers_before(
    graph: Graph, gate: UpdatePlan, pairs: list[Pair]
) -> list[tuple[str, Slot, Slot]]:
    later = {slot for node in graph.nodes[graph.nodes.index(gate.node) :] for slot in node.outs}
    buffers = []
    for pair in pairs:
        old, new = graph.ins[pair.old], graph.outs[pair.new]
        if pair.role == BUFFER and is_inexact(old.aval) and new not in later:
            buffers.append((dotted(old.name) or f"state.{pair.old}", old, new))
    return buffers


def _defer(graph: Graph, gate: UpdatePlan, taken: set[Node]) -> None:
    """`taken` are the nodes that an earlier gate runs."""
    given, at = gate.given, graph.nodes.index(gate.node)
    results = [*given.updates, *given.new_state]
    floats = [each.aval for each in (*results, *given.params) if is_inexact(each.aval)]
    if gate.lanes or any(aval.dtype.itemsize < 4 for aval in floats):
        return  # in 16 bits, nothing short of the whole result shows that an update is safe
    wanted, needed = set(results), set(graph.outs)
    needed.update(given.gradients, given.params, given.old_state, gate.unclipped, gate.local)
    needed.update(slot for node in graph.nodes[at + 1 :] for slot in node.ins)
    needed.update(gate.losses, gate.cleaned, (new for *_, new in gate.buffers))
    for node in reversed(graph.nodes[:at]):
        if (
            node not in taken
            and _is_heavy(node)
            and node.outs[0] in wanted
            and node.outs[0] not in needed
        ):
            gate.deferred.append(node)
            wanted.update(node.ins)
        else:
            needed.update(node.ins)
    gate.deferred.reverse()


def _find_tail(graph: Graph, gate: UpdatePlan) -> None:
    at = graph.nodes.index(gate.node)
    reached = set(gate.results)
    later, used = set[Slot](), set(graph.outs)
    for node in graph.nodes[at + 1 :]:
        if _is_heavy(node) and not reached.isdisjoint(node.ins) and later.isdisjoint(node.ins):
            gate.tail.append(node)
            reached.update(node.outs)
        else:
            later.update(node.outs)
            used.update(node.ins)
    defined = [*gate.results, *(node.outs[0] for node in gate.tail)]
    gate.used = [slot for slot in defined if slot in used]


def _is_heavy(node: Node) -> bool:
    """Whether the node works element by element on arrays of one shape, and on scalars."""
    shape = node.outs[0].shape if len(node.outs) == 1 else ()
    plain = node.op in ELEMENTWISE and all(each.shape in ((), shape) for each in node.ins)
    return bool(shape) and (plain or _is_fill(node.outs[0]))
