"""Verifies what a `tf.function` writes to weights that no optimizer answers for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._graph_facts import GraphFacts
from nanguard.backends.tensorflow._optimizers import by_hand, dispatch
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._protect.result_gate import gate_for, has_changed
from nanguard.backends.tensorflow._step.variables import is_inexact, key
from nanguard.backends.tensorflow._step_call import TrainingCall
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.patching.patches import shadowed

Run = Callable[[], Any]


def verified(graph: tf.Graph, facts: GraphFacts, run: Run) -> Run:
    """For an eager call of a graph that takes gradients."""
    if tf.distribute.has_strategy():
        return run
    if facts.unguarded is None:
        facts.unguarded = [], []
        with dispatch.automatic_supervisor().warn_on_error("the search for updates by hand"):
            facts.unguarded = _find_unguarded(graph, facts)
    raw, state = facts.unguarded
    for target in facts.targets:
        if target.by_hand and not target.superseded:
            run = functools.partial(_run_rewired, target, state, run)
    if raw and (weights := _unclaimed(raw)):
        run = functools.partial(_run_raw, by_hand.target_for(weights), state, facts, run)
    return run


def _unclaimed(variables: list[Any]) -> dict[int, Any]:
    by_key = {key(each): each for each in variables}
    return {k: by_key[k] for k in dispatch.unclaimed(by_key, expected=False)}


def _find_unguarded(graph: tf.Graph, facts: GraphFacts) -> tuple[list[Any], list[Any]]:
    spread = tf.distribute.DistributedValues
    if any(isinstance(each, spread) for each in graph.variables):
        return [], []
    guarded = {id(it.handle) for each in facts.targets for it in each.updated()}
    written = [
        each
        for each in _internals.written_variables(graph)
        if is_inexact(each) and id(each.handle) not in guarded and "nanguard" not in each.name
    ]
    differentiated = [each for each in written if key(each) in facts.differentiated]
    raw = [
        each for each in differentiated if not any(key(each) in it.places for it in facts.targets)
    ]
    return raw, [each for each in written if key(each) not in facts.differentiated]


def _run_rewired(target: ProtectedVariables, state: list[Any], run: Run) -> Any:
    """The graph has judged the gradients. The rest is for `ProtectedVariables.collect`."""
    gate, result = gate_for(target, state), run()
    with shadowed(current_pass(), "updating", True):
        target.ruined = () if gate is None else gate.undo_if_ruined()
    return result


def _run_raw(target: ProtectedVariables, state: list[Any], facts: GraphFacts, run: Run) -> Any:
    with tracing.log_paused():
        gate = gate_for(target, state)
    result = run()
    if gate is None:
        return result
    with tracing.log_paused(), shadowed(current_pass(), "updating", True):
        start, call = gate.start(), TrainingCall.running()
        # The function may have taken a branch without the update.
        if not has_changed(*zip(*start[: len(target.weights)], strict=True)):
            return result
        current_pass().judged.update(target.places)
        if call is not None:
            call.join(target)
        pending = gate.settle()
    if pending is not None and call is not None:
        call.rewind(facts, start)
        call.hold(target, [pending])
    elif pending is not None:
        target.supervisor.report(pending)
    return result
