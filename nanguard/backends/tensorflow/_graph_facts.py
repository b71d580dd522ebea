"""What tracing shows of each `tf.function`, for the host's part in each call of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

import tensorflow as tf

from nanguard.backends.tensorflow._explain.batches import BatchVariables, FirstBadCall, FunctionCall
from nanguard.backends.tensorflow._internals import (
    enclosing_functions,
    graphs_in_reach,
    kept_on,
    written_variables,
)
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.variables import is_inexact, name_of
from nanguard.backends.tensorflow._step.writes import Kind, Written

_ATTRIBUTE = "_nanguard_facts"


class DeferredCheck(Protocol):
    def answer(self, step_was_bad: bool) -> None:
        """Raises, after the call, for a check that could not raise in the graph."""


@dataclass
class GraphFacts:
    """What tracing has shown of one function, its callees included."""

    targets: dict[ProtectedVariables, None] = field(default_factory=dict)
    written: dict[int, Written] = field(default_factory=dict)
    deferred_checks: dict[DeferredCheck, None] = field(default_factory=dict)
    bad_calls: dict[FirstBadCall, None] = field(default_factory=dict)
    xla: bool = False
    differentiates: bool = False
    differentiated: set[int] = field(default_factory=set)  # the keys of what it does that for
    looped: bool = False  # whether an update is written out in a loop
    # These are the graph's own, and not its callers'.
    draws: list[BatchVariables] = field(default_factory=list)
    goals: dict[ProtectedVariables, Any] = field(default_factory=dict)  # what has to be finite
    # The weights that it updates with no gate, and all that is no weight and no optimizer's.
    unguarded: tuple[list[Any], list[Any]] | None = None
    searched: bool = False  # for writes that tracing has not shown
    drawing: bool = False
    calling: FunctionCall | None = None

    def include(self, callee: GraphFacts) -> None:
        self.targets.update(callee.targets)
        self.written.update(callee.written)
        self.deferred_checks.update(callee.deferred_checks)
        self.bad_calls.update(callee.bad_calls)
        self.xla |= callee.xla
        self.differentiates |= callee.differentiates
        self.differentiated |= callee.differentiated
        self.looped |= callee.looped


def facts_of(graph: tf.Graph) -> GraphFacts | None:
    return getattr(graph, _ATTRIBUTE, None)


def find_unseen_writes(graph: tf.Graph) -> None:
    """For a graph that was loaded from a SavedModel, or traced before the hooks were there."""
    facts = _facts_for(graph)
    if facts.searched or facts.targets or facts.differentiates:
        return
    facts.searched, own = True, {id(each) for each in graph.variables if not each.trainable}
    if own and not any(isinstance(it, tf.distribute.DistributedValues) for it in graph.variables):
        for each in written_variables(graph):
            if id(each) in own and is_inexact(each) and "nanguard" not in each.name:
                facts.written.setdefault(id(each), Written(each, name_of(each), Kind.BUFFER))


def current_facts() -> GraphFacts:
    """The facts of the graph that is being built."""
    return _facts_for(graphs_in_reach()[-1])


def note(news: GraphFacts) -> None:
    """Tells every function that is being traced: a dataset's loop calls its body unseen."""
    for graph in enclosing_functions():
        _facts_for(graph).include(news)


def _facts_for(graph: tf.Graph) -> GraphFacts:
    return kept_on(graph, _ATTRIBUTE, GraphFacts)
