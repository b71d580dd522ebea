"""Which of the gradients that `nanguard.install` has marked are applied to weights by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Graph, Node, Slot, ancestors, markers_of
from nanguard.backends.jax._compile.operations import COPIES, ELEMENTWISE
from nanguard.backends.jax._compile.pairs import Pair
from nanguard.backends.jax._compile.pooled import origin
from nanguard.backends.jax._protect.update import UpdateTag


class Returned(NamedTuple):
    """Gradients that a function returns as they are. The script may apply them outside."""

    tag: UpdateTag
    weights: list[int]  # among the arguments
    gradients: list[int]  # among the results


def returned_gradients(graph: Graph) -> list[Returned]:
    ins, outs = ({slot: at for at, slot in enumerate(each)} for each in (graph.ins, graph.outs))
    found = []
    for node in graph.nodes:
        if node.kind == markers.LEAVE and (tag := node.params["tag"]).tentative:
            weights = tag.split(node.ins).params
            if weights and set(weights) <= ins.keys() and set(node.outs) <= outs.keys():
                found.append(Returned(tag, [ins[w] for w in weights], [outs[g] for g in node.outs]))
    return found


def drop_unapplied(graph: Graph, find_pairs: Callable[[], list[Pair]], beside: bool) -> None:
    """Takes the tentative markers out of the graph, but for those of a hand-written update.

    `beside` says whether the whole step has an optimizer. A loop of gradient steps beside that
    makes its data, as an attack or a sampler does.
    """
    leaves = [n for n in graph.nodes if n.kind == markers.LEAVE and n.params["tag"].tentative]
    if not leaves:
        return
    real = [node for node in graph.nodes if markers.OPTIMIZER in markers_of(node.eqn)]
    passed_on = ancestors(slot for node in real for slot in _gradients_of(node))
    taken = [n for n in leaves if (beside and not real) or not passed_on.isdisjoint(n.outs)]
    _bypass(graph, taken)
    if left := [node for node in leaves if node not in taken]:
        pairs = find_pairs()
        _bypass(graph, [node for node in left if not _trains(graph, node, pairs)])


def _gradients_of(node: Node) -> list[Slot]:
    return list(node.params["tag"].split(node.ins).gradients if node.kind else node.ins)


def _trains(graph: Graph, node: Node, pairs: list[Pair]) -> bool:
    # A sampler's leapfrog step also adds gradients to its state, but not where it took them.
    weights = set(map(origin, node.params["tag"].split(node.ins).params))
    moved = [graph.outs[p.new] for p in pairs if p.owner is node and graph.ins[p.old] in weights]
    return bool(moved) and not (len(weights) == 1 and _perturbs(node, moved[0]))


def _perturbs(gate: Node, result: Slot) -> bool:
    """Whether one array moves by its gradient's sign or with noise, as an input does."""
    seen, pending = set(), [result]
    while pending:
        node = pending.pop().maker
        if node is not None and node not in seen and node.op in ELEMENTWISE | COPIES:
            seen.add(node)
            if node.op == "erf_inv" or (node.op == "sign" and node.ins[0].maker is gate):
                return True
            pending += node.ins
    return False


def _bypass(graph: Graph, leaves: list[Node]) -> None:
    source: dict[Slot, Slot] = {}
    gone: set[Node | None] = set()
    for node in leaves:
        source.update(zip(node.outs, _gradients_of(node), strict=True))
        gone.add(node)
        if (enter := node.ins[0].maker) is not None and enter.kind == markers.ENTER:
            gone.add(enter)
    if gone:
        graph.nodes[:] = [node for node in graph.nodes if node not in gone]
        for slots in (graph.outs, *(node.ins for node in graph.nodes)):
            slots[:] = [source.get(slot, slot) for slot in slots]
