"""Finds hand-written updates whose gradients are pooled first, over a `vmap` or a loop.

A tentative marker stands where gradients are taken. Here another is put where they are applied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Graph, Node, Slot, ancestors, bodies_of, inline
from nanguard.backends.jax._compile.operations import COPIES, ELEMENTWISE


def origin(slot: Slot) -> Slot:
    """What a slot is a copy of, in whatever shape."""
    while slot.maker is not None and slot.maker.op in COPIES | {"broadcast_in_dim"}:
        slot = slot.maker.ins[0]
    return slot


def mark_pooled(graph: Graph, loops: Sequence[Node]) -> None:
    """`loops` are the nodes of the graph whose bodies hold markers, but no update."""
    arguments, done = set(graph.ins), set[Slot]()
    for maker in list(graph.nodes):
        if maker not in loops and not (maker.kind == markers.LEAVE and maker.params["lanes"]):
            continue
        for eqn, weights in _taken_at(maker):
            shapes = tuple(each.shape for each in weights)
            if not arguments.issuperset(weights) or not done.isdisjoint(weights):
                continue
            if shapes == eqn.params["tag"].optimizer.shapes and _mark(graph, maker, eqn, weights):
                done.update(weights)


def _taken_at(node: Node) -> Iterator[tuple[Any, list[Slot]]]:
    """Each tentative marker in a node, with the weights as the node's graph has them."""
    if node.kind == markers.LEAVE and (tag := node.params["tag"]).tentative:
        yield node.eqn, [origin(each) for each in tag.split(node.ins).params]
    elif node.op in ("scan", "while", "shard_map"):
        body = inline(bodies_of(node.eqn)[-1])
        # What a loop carries is no weight that waits for its update, but a sampler's position.
        fixed = node.params.get("body_nconsts")
        fixed = _versions.scan_sizes(node.params)[0] if node.op == "scan" else fixed
        given = node.ins[len(node.ins) - len(body.ins) :]
        outer = dict(zip(body.ins[:fixed], given, strict=False))
        for inner in body.nodes:
            for eqn, weights in _taken_at(inner):
                if all(each in outer for each in weights):
                    yield eqn, [origin(outer[each]) for each in weights]


def _mark(graph: Graph, maker: Node, eqn: Any, weights: list[Slot]) -> bool:
    reached = set(maker.outs)
    # For each slot, the weights and the pooled gradients that it is made of element by element.
    parts: dict[Slot, dict[Slot, None]] = {each: {each: None} for each in weights}
    for node in graph.nodes:
        if node is not maker and not reached.isdisjoint(node.ins):
            reached.update(node.outs)
        for slot in node.outs:
            same = [each for each in node.ins if math.prod(each.shape) == math.prod(slot.shape)]
            found = {k: None for each in same for k in parts.get(each, ())}
            reshaped = node.op in COPIES and all(each.shape != slot.shape for each in found)
            if node.op in ELEMENTWISE | COPIES and found and not (reshaped and slot in reached):
                parts[slot] = found
            elif slot in reached:
                parts[slot] = {slot: None}
    pooled: dict[Slot, Slot] = {}
    for result in graph.outs:
        made_of = [each for each in parts.get(result, ()) if each.shape == result.shape]
        own = [each for each in made_of if each not in reached]
        if len(own) == 1 and len(made_of) > 1:
            pooled.setdefault(own[0], next(each for each in made_of if each in reached))
    gradients = [pooled[each] for each in weights if each in pooled]
    if len(set(gradients)) < len(weights):
        return False
    # Its place does not matter: the plan moves it behind the update, or takes it out again.
    before = ancestors(gradients)
    users = [node for node in graph.nodes if before.isdisjoint(node.outs)]
    gate = Node(eqn.replace(params=eqn.params | {"lanes": 0}), [*gradients * 2, *weights], ())
    gate.outs = [Slot(each.aval, maker=gate) for each in gradients]
    marked = dict(zip(gradients, gate.outs, strict=True))
    for node in users:
        node.ins = [marked.get(each, each) for each in node.ins]
    graph.nodes.insert(0, gate)
    return True
