"""What a `Session.run` involves, given its fetches and what it is fed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._explain.replay import leaves_of
from nanguard.backends.tensorflow._step.passes import Check, passes_of
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.backends.tensorflow._v1.graph import SessionUpdate, updates_in


class SessionPlan(NamedTuple):
    updates: Sequence[SessionUpdate]
    replayable: Collection[SessionUpdate] = ()
    drawing: Collection[SessionUpdate] = ()  # those whose `draws` can be fetched
    buffers: Sequence[Any] = ()
    checks: Sequence[Check] = ()
    unavailable: Sequence[tf.Tensor] = ()  # of the updates' `extras`: these are fed with 0


def names_in(graph: tf.Graph, structure: Any) -> frozenset[str]:
    """Of the tensors and operations among fetches, or among a feed's keys."""
    return frozenset(each.name for each in _elements(graph, structure))


def _elements(graph: tf.Graph, structure: Any) -> Iterator[Any]:
    for each in leaves_of(structure):
        sparse = isinstance(each, tf.IndexedSlices | tf.SparseTensor)
        for part in (each.values, each.indices) if sparse else (each,):
            try:
                yield graph.as_graph_element(part)
            except (TypeError, ValueError, KeyError):
                continue  # no update; or a mistake, on which the session has more to say


def make_plan(graph: tf.Graph, fetched: Collection[str], fed: frozenset[str]) -> SessionPlan:
    wanted = [graph.as_graph_element(name) for name in fetched if name not in fed]
    extras = {each.name: each for update in updates_in(graph) for each in update.extras}
    unguarded = ancestry.ancestors(wanted, fed=fed | extras.keys())
    updates = [each for each in updates_in(graph) if each.marker in unguarded]
    if not updates:
        return SessionPlan(())

    def available(tensors: Sequence[tf.Tensor]) -> bool:
        """The guard asks for no placeholder, and draws no batch, that the run itself would not."""
        needed = ancestry.ancestors([each for each in tensors if each.name not in fed], fed=fed)
        return ancestry.sources(needed) <= unguarded

    def repeatable(update: SessionUpdate) -> bool:
        """Whether a replay can do without drawing a batch."""
        draws = any(each.op in unguarded and ancestry.draws_data(each.op) for each in update.drawn)
        return available(update.extras) and (available(update.drawn) or not draws)

    unavailable = [each for update in updates for each in update.extras if not available([each])]
    running = ancestry.ancestors(wanted, fed=fed | {each.name for each in unavailable})
    checks = (each for found in passes_of(graph).values() for each in found.checks)
    return SessionPlan(
        updates,
        [each for each in updates if each.replayable and repeatable(each)],
        [each for each in updates if available(each.drawn)],
        written_buffers(graph, running, updates),
        [each for each in checks if each.armed.op in running and available([each.counts])],
        unavailable,
    )


def written_buffers(
    graph: tf.Graph, running: Collection[tf.Operation], updates: Sequence[SessionUpdate]
) -> list[Any]:
    """The variables that the run writes beside its updates, such as moving averages."""
    written = {each for op in running for each in ancestry.may_write(op)}
    for update in updates:
        # Restoring a sum of gradients would undo the zeroing that follows its update.
        written -= {*update.accumulators, *(each.op for each in update.target.updated())}
    keys = tf.compat.v1.GraphKeys
    known = graph.get_collection(keys.GLOBAL_VARIABLES) + graph.get_collection(keys.LOCAL_VARIABLES)
    return [
        each for each in known if each.op in written and is_inexact(each) and not each.trainable
    ]
