"""Which results of a step are new values of its arguments: the state that a skip puts back."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Graph, Node, Slot, ancestors, markers_of
from nanguard.backends.jax._compile.operations import COPIES, DEVICE_SUMS, ELEMENTWISE
from nanguard.backends.jax._leaves import is_inexact

_KEEP_PLACES = ELEMENTWISE | COPIES | DEVICE_SUMS | {"broadcast_in_dim"}

WEIGHT = "weight"  # an optimizer's updates flow into it
MOMENT = "moment"  # an optimizer's own state
BUFFER = "buffer"  # running statistics and counters
CLOCK = "clock"  # a count of steps, by which the script may pick its batches or name its saves
METRIC = "metric"  # named so, or a scalar that each step replaces; it may be NaN by design
# Feeds the next step's loss, like an RNN's state or a clock that picks the data. Always putting
# it back could repeat the bad batch for ever, so that is done only if it is spoiled.
CARRY = "carry"


class Pair(NamedTuple):
    old: int  # the position among the arguments
    new: int  # among the results
    role: str
    owner: Node | None = None  # the LEAVE marker whose update it holds


class Lineage(NamedTuple):
    """What a value is, element by element, a function of."""

    sources: frozenset[Slot] = frozenset()  # arguments
    role: str | None = None
    owner: Node | None = None


def find_pairs(
    graph: Graph,
    inner: Mapping[Node, Sequence[Pair]],
    result_names: Sequence[str] = (),
    carries: Sequence[tuple[int, int]] | None = None,
) -> list[Pair]:
    """`inner` has the pairs of loops and the like, as positions in their own operands and results.

    For a loop's body, `carries` are the only candidates.
    """
    lineages = _trace_lineages(graph, inner)
    fed = ancestors(_learning_inputs(graph, inner))
    # Unless the loss is known, `loss + penalty` looks just like a running total.
    knows_loss = any(markers.LOSS in markers_of(node.eqn) for node in graph.nodes)
    if carries is None:
        matches = _match(graph, lineages, result_names)
    else:
        evolving = {graph.ins[old] for old, new in carries if _evolves(graph, old, new)}
        matches = [
            (old, new, True)
            for old, new in carries
            if graph.ins[old] in evolving or _is_derived(graph.outs[new], lineages, evolving)
        ]
    pairs = []
    learned = [slot for slot in graph.outs if lineages.get(slot, Lineage()).role]
    trained = functools.cache(lambda: ancestors(learned))
    for old, new, certain in matches:
        before, lineage = graph.ins[old], lineages.get(graph.outs[new], Lineage())
        direct = before in lineage.sources
        aside = direct and before not in fed
        if direct and lineage.role:
            pairs.append(Pair(old, new, lineage.role, lineage.owner))
        elif not is_inexact(before.aval):
            # Keys, and counters that seed them, go on: they may be what draws the next batch.
            if aside:
                is_clock = _counts_steps(before, graph.outs[new], trained)
                pairs.append(Pair(old, new, CLOCK if is_clock else BUFFER))
        elif carries is not None:
            pairs.append(Pair(old, new, BUFFER if aside else CARRY))
        elif certain or (aside and (before.shape or knows_loss)):
            is_metric = not (direct or before.shape) or "metrics" in re.findall(r"\w+", before.name)
            pairs.append(Pair(old, new, METRIC if is_metric else BUFFER))
    return pairs


def _counts_steps(old: Slot, new: Slot, trained: Callable[[], set[Slot]]) -> bool:
    """Whether an integer goes up by one, and is not a hand-written optimizer's or a metric's."""
    while new.maker is not None and new.maker.op in COPIES | {"convert_element_type"}:
        new = new.maker.ins[0]
    terms = new.maker.ins if new.maker is not None and new.maker.op == "add" else ()
    if not any(each.constant and np.all(each.value == 1) for each in terms):
        return False
    name = "".join(re.findall(r"\w+", old.name)[-1:])
    return name.endswith("step") or not (re.search("count|total", name) or old in trained())


def _evolves(graph: Graph, old: int, new: int) -> bool:
    before, after = graph.ins[old], graph.outs[new]
    return after is not before and before in ancestors([after])


def _is_derived(slot: Slot, lineages: Mapping[Slot, Lineage], state: set[Slot]) -> bool:
    return slot.maker is not None and not state.isdisjoint(lineages.get(slot, Lineage()).sources)


def _learning_inputs(graph: Graph, inner: Mapping[Node, Sequence[Pair]]) -> Iterator[Slot]:
    """The loss, the gradients, and what a loop that holds an update takes besides its state."""
    for node in graph.nodes:
        if node.kind in (markers.LOSS, markers.ENTER):
            yield from node.ins
        elif node in inner:
            state = {pair.old for pair in inner[node] if pair.role != CARRY}
            yield from (slot for at, slot in enumerate(node.ins) if at not in state)


def _trace_lineages(graph: Graph, inner: Mapping[Node, Sequence[Pair]]) -> dict[Slot, Lineage]:
    found = {slot: Lineage(frozenset([slot])) for slot in graph.ins}

    def inherit(new: Slot, old: Slot, role: str | None, owner: Node | None) -> None:
        lineage = found.get(old, Lineage())
        found[new] = Lineage(lineage.sources, role, owner) if role else lineage

    for node in graph.nodes:
        if node.kind == markers.LEAVE:
            given = node.params["tag"].split(node.ins)
            count = len(given.updates)
            found.update(dict.fromkeys(node.outs[:count], Lineage(role=WEIGHT, owner=node)))
            for new, old in zip(node.outs[count:], given.old_state, strict=True):
                inherit(new, old, MOMENT, node)
        elif node in inner:
            for pair in inner[node]:
                role = pair.role if pair.owner else None
                inherit(node.outs[pair.new], node.ins[pair.old], role, pair.owner)
        elif node.op in _KEEP_PLACES and len(node.outs) == 1:
            size = math.prod(node.outs[0].shape)
            parts = [found[s] for s in node.ins if s in found and math.prod(s.shape) == size]
            if parts:
                owned = next((each for each in parts if each.owner), Lineage())
                sources = frozenset().union(*(each.sources for each in parts))
                found[node.outs[0]] = owned._replace(sources=sources)
    return found


def _match(
    graph: Graph, lineages: Mapping[Slot, Lineage], result_names: Sequence[str]
) -> list[tuple[int, int, bool]]:
    """(argument, result, whether their names agree). Each argument is taken once."""
    places = {slot: at for at, slot in enumerate(graph.ins)}
    paths = {slot: _path(slot.name) for slot in graph.ins}
    by_last_key: dict[str, list[Slot]] = {}
    for slot, path in paths.items():
        by_last_key.setdefault(path[-1] if path else "", []).append(slot)

    results = [_path(name) for name in result_names] or [[] for _ in graph.outs]
    arguments = _siblings([re.findall(r"^\w*", each.name) + paths[each] for each in graph.ins])
    returned = _siblings(results)

    def same_field(old: Slot, new: int) -> bool:
        """A batch and the metrics may share a key, but not all of them."""
        return _shared(paths[old], results[new]) > 0 and arguments[places[old]] <= returned[new]

    options = []
    for new, (slot, path) in enumerate(zip(graph.outs, results, strict=True)):
        sources = lineages.get(slot, Lineage()).sources - {slot}
        # One field may be made from another, as Haiku's corrected average is from its raw one.
        key = path[-1] if path else ""
        settled = any(key.isdigit() or _shared(paths[each], path) for each in sources)
        alike = by_last_key.get(key, ()) if key and not settled else ()
        namesakes = [each for each in alike if same_field(each, new)]
        ranked = sorted(
            (each for each in {*sources, *namesakes} if _interchangeable(each, slot)),
            key=lambda each: (-_shared(paths[each], path), each is not slot, places[each]),
        )
        if ranked and ranked[0] is not slot:
            agreement = _shared(paths[ranked[0]], path)
            options.append((ranked[0] not in sources, len(ranked), -agreement, new, ranked))

    # An average of the weights comes from itself and from them; they come from themselves alone.
    matches, taken = [], set()
    for *_, new, ranked in sorted(options, key=lambda option: option[:4]):
        old = next((each for each in ranked if each not in taken), None)
        if old is not None:
            taken.add(old)
            matches.append((places[old], new, same_field(old, new)))
    return sorted(matches)


def _siblings(paths: list[list[str]]) -> list[set[str]]:
    """For each leaf, the keys of the container that holds it."""
    keys: dict[tuple[str, ...], set[str]] = {}
    for path in paths:
        for depth, key in enumerate(path):
            keys.setdefault(tuple(path[:depth]), set()).add(key)
    return [keys.get(tuple(path[:-1]), set()) for path in paths]


def _interchangeable(one: Slot, other: Slot) -> bool:
    dtypes = [getattr(each.aval, "dtype", None) for each in (one, other)]
    floats = all(each is not None and jnp.issubdtype(each, jnp.floating) for each in dtypes)
    same_kind = type(one.aval) is type(other.aval)
    return same_kind and one.shape == other.shape and (floats or dtypes[0] == dtypes[1])


def _path(name: str) -> list[str]:
    """The keys below an argument or the result."""
    return [key for key in re.findall(r"\w+", name)[1:] if key not in ("value", "raw_value")]


def _shared(one: list[str], other: list[str]) -> int:
    """How many last keys two paths share. Positions alone prove nothing."""
    keys = []
    for left, right in zip(reversed(one), reversed(other), strict=False):
        if left != right:
            break
        keys.append(left)
    return 0 if all(key.isdigit() for key in keys) else len(keys)


def dotted(name: str) -> str:
    """JAX's name of an argument, such as `state.stats['mean']`, as a dotted path."""
    first = re.match(r"\w*", name)
    # These are the arguments of the wrappers that `pmap`, NNX and Equinox compile.
    if first is None or re.fullmatch(r"|(flat_|pure_)?args|dynamic_(no)?donate", first.group()):
        return ""
    return ".".join([first.group(), *_path(name)])
