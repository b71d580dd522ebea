"""Builds a guarded update into a v1 graph, where all that belongs to it is found by ancestry."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _ancestry as ancestry
from nanguard.backends.tensorflow import _dispatch, _internals
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._passes import Check, Pass, current_pass, notes_for
from nanguard.backends.tensorflow._reductions import values_of
from nanguard.backends.tensorflow._update import Suspects, Update, take_suspects, total
from nanguard.backends.tensorflow._variables import is_inexact
from nanguard.core.measurements import Role

_HALTED = (
    "nanguard has stopped this run, and could not raise its own error because the update was "
    "not run by Session.run in the process that built it"
)


@dataclass(eq=False)
class Station:
    """One guarded update in a v1 graph."""

    gate: Gate
    marker: tf.Operation  # runs whenever the update does
    targets: list[tuple[Role, Any]]  # for a trace
    accumulators: Collection[tf.Operation]
    extras: Sequence[tf.Tensor]  # what the guard judges, and the update itself may not need
    replayable: bool
    drawn: Sequence[tf.Tensor]  # batches and random numbers that the graph draws for itself
    draws: Sequence[tf.Tensor]  # their values in a bad step, and nothing in a good one


def on_add_checks(original: Any) -> Any:
    """`add_check_numerics_ops` refuses a graph with branches, and the guard has added some."""
    graph = tf.compat.v1.get_default_graph()
    users = [op for op in graph.get_operations() if "nanguard" not in op.name]
    graph.get_operations = lambda: users
    try:
        return original()
    finally:
        del graph.get_operations


def build(gate: Gate, update: Update) -> list[Any]:
    """The operations that make up the training step."""
    graph = tf.compat.v1.get_default_graph()
    top_level = ancestry.at_top_level(tf.no_op(name="nanguard/position"))
    gradients = list(update.gradients.values())
    upstream = ancestry.ancestors([*gradients, tf.no_op(name="nanguard/dependencies")])
    suspects = _suspects(update, upstream)
    targets = _targets(update, suspects)
    loss_ops = ancestry.ancestors([] if suspects.loss is None else [suspects.loss])
    extras = _make_optional(suspects)
    with contextlib.nullcontext() if graph.building_function else _internals.v1_control_flow():
        outcome = _dispatch.build(gate, update, suspects)
        done = list(outcome.done)
        if top_level:  # else the run would be frozen, and silent about it
            done.append(tf.debugging.Assert(~outcome.halted_before, [_HALTED], name="nanguard"))
        stateful = [op for op in upstream if ancestry.draws_data(op) or ancestry.is_random(op)]
        drawn = [each for op in stateful if ancestry.at_top_level(op) for each in op.outputs]
        draws = _on_incident(outcome.bad, drawn) if top_level and drawn else []
    station = Station(
        gate,
        _outermost(done[0]),
        targets,
        ancestry.ancestors(gradients, control=False) - loss_ops,
        extras,
        top_level and all(map(ancestry.at_top_level, filter(ancestry.draws_data, stateful))),
        drawn if draws else [],
        draws,
    )
    notes_for(_internals.enclosing_graphs()[-1]).stations.append(station)
    return done


def _suspects(update: Update, upstream: Collection[tf.Operation]) -> Suspects:
    """The graph's pass holds all that was ever built in it; this picks the update's share."""
    everything, own = current_pass(), Pass()
    feeding = ancestry.ancestors(update.gradients.values(), control=False)
    backwards = [
        each
        for each in everything.backwards
        if any(
            ancestry.op_of(g) in feeding for k, g in each.gradients.items() if k in update.gradients
        )
        and all(map(ancestry.at_top_level, [*each.losses, *each.gradients.values()]))
    ]
    if len(backwards) == 1:
        own.backwards.extend(backwards)
    own.clips.extend(each for each in everything.clips if ancestry.at_top_level(each.norm))
    own.observed, everything.observed = everything.observed, None
    losses = [loss for each in backwards for loss in each.losses]
    if own.observed is None and losses:  # several are those of towers
        own.observed = losses[0] if len(losses) == 1 else tf.add_n(list(map(total, losses)))
    raw = {ancestry.op_of(g) for each in backwards for g in each.gradients.values()}
    related = {*upstream, *ancestry.ancestors(losses)}
    inputs = ancestry.sources(upstream)

    def belongs(check: Check) -> bool:
        behind = ancestry.ancestors([check.tensor])
        derived = not raw.isdisjoint(behind) or check.tensor.op in related
        return derived and ancestry.sources(behind) <= inputs

    own.checks = list(filter(belongs, everything.checks))
    suspects = take_suspects(own, update.gradients)
    suspects.incoming = _incoming(upstream, inputs)
    return suspects


def _make_optional(suspects: Suspects) -> list[tf.Tensor]:
    """Passes all but the final gradients through tensors that a run can feed instead."""
    extras = []

    def optional(tensor: Any) -> Any:
        if not ancestry.at_top_level(tensor):
            return tensor
        with tf.init_scope(), tf.name_scope("nanguard"):
            extras.append(tf.compat.v1.placeholder_with_default(values_of(tensor), None))
        return extras[-1]

    suspects.loss = None if suspects.loss is None else optional(suspects.loss)
    suspects.stages[:-1] = [{k: optional(g) for k, g in s.items()} for s in suspects.stages[:-1]]
    suspects.checks = [each._replace(tensor=optional(each.tensor)) for each in suspects.checks]
    suspects.incoming = [(name, optional(tensor)) for name, tensor in suspects.incoming]
    return extras


def _incoming(
    upstream: Collection[tf.Operation], inputs: set[tf.Operation]
) -> list[tuple[str, Any]]:
    """What the step assigns to moving statistics and their like."""
    declared = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.UPDATE_OPS)
    candidates = set(upstream)
    for each in declared:
        behind = ancestry.ancestors([each])
        if ancestry.sources(behind) <= inputs:
            candidates |= behind
    names: dict[Any, str] = {each.op: each.op.name for each in tf.compat.v1.global_variables()}
    found = [
        (names[variable], op.inputs[1])
        for op in candidates
        if (variable := ancestry.assigned_by(op)) in names and ancestry.at_top_level(op)
    ]
    return sorted((each for each in found if is_inexact(each[1])), key=lambda each: each[0])


def _targets(update: Update, suspects: Suspects) -> list[tuple[Role, Any]]:
    targets = [] if suspects.loss is None else [(Role.LOSS, suspects.loss)]
    for stage in suspects.stages[:-1] if suspects.just_clipped else suspects.stages:
        targets += [(Role.GRADIENT, values_of(each)) for each in stage.values()]
    targets += [(Role.BUFFER, tensor) for _, tensor in suspects.incoming]
    targets += [(Role.CHECK, check.tensor) for check in suspects.checks]
    rate = update.rate()
    return [*targets, (Role.RATE, tf.convert_to_tensor(rate))] if tf.is_tensor(rate) else targets


def _on_incident(bad: tf.Tensor, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    with tf.name_scope("nanguard"):
        return tf.cond(
            bad,
            lambda: [tf.identity(each) for each in tensors],
            lambda: [tf.zeros([0], each.dtype) for each in tensors],
        )


def _outermost(op: tf.Operation) -> tf.Operation:
    """An operation of the session's graph on which `op`, which may be in a function, depends."""
    graphs = _internals.enclosing_graphs()
    if len(graphs) == 1:
        return op
    with graphs[-1].as_default():
        marker = tf.constant(0, name="nanguard/marker")
    tf.debugging.Assert(tf.equal(marker, 0), [marker])
    return marker.op
