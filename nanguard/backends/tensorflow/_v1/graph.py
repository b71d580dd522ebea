"""Builds a guarded update into a v1 graph, where all that belongs to it is found by ancestry."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._moments import V1_BRANCHES
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step.passes import Check, Pass
from nanguard.backends.tensorflow._step.reductions import values_of
from nanguard.backends.tensorflow._step.update import CheckedTensors, Update, mean_of, take_checked
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._thread import current_pass, local
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.core.measurements import Role
from nanguard.guard.losses import ObservedLosses

_HALTED = (
    "nanguard has stopped this run, and could not raise its own error because the update was "
    "not run by Session.run in the process that built it"
)


@dataclass(eq=False)
class SessionUpdate:
    """One guarded update in a v1 graph."""

    target: ProtectedVariables
    marker: tf.Operation  # runs whenever the update does
    trace_targets: list[tuple[Role, Any]]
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


def on_histogram(original: Any, tag: Any, values: Any, name: str | None = None) -> Any:
    """A run with a guarded update turns the switch off, and the summary then counts NaN as 0."""
    values = tf.convert_to_tensor(values)
    if values.dtype.is_floating and not tf.executing_eagerly() and ancestry.at_top_level(values):
        graph = values.graph
        if graph is tf.compat.v1.get_default_graph():
            if not (switches := histogram_switches(graph)):
                with tf.init_scope(), tf.name_scope("nanguard"):
                    switches.append(tf.compat.v1.placeholder_with_default(True, ()))
            values = tf.where(
                switches[0] | tf.math.is_finite(values), values, tf.zeros_like(values)
            )
    return original(tag, values, name)


def histogram_switches(graph: tf.Graph) -> list[tf.Tensor]:
    return _internals.kept_on(graph, "_nanguard_histograms", list)


def updates_in(graph: tf.Graph) -> list[SessionUpdate]:
    return _internals.kept_on(graph, "_nanguard_updates", list)


def on_control_flow_switch(is_on: Callable[[], bool]) -> bool:
    return is_on() and not local.v1_branches


@contextlib.contextmanager
def _v1_branches() -> Iterator[None]:
    before, local.v1_branches = local.v1_branches, True
    try:
        with V1_BRANCHES.applied():
            yield
    finally:
        local.v1_branches = before


def build_session_update(target: ProtectedVariables, update: Update) -> list[Any]:
    """The operations that make up the training step."""
    graph = tf.compat.v1.get_default_graph()
    top_level = ancestry.at_top_level(tf.no_op(name="nanguard/position"))
    gradients = list(update.gradients.values())
    upstream = ancestry.ancestors([*gradients, tf.no_op(name="nanguard/dependencies")])
    checked = _checked(update, upstream)
    targets = _trace_targets(update, checked)
    loss_ops = ancestry.ancestors([] if checked.loss is None else [checked.loss])
    extras = _make_optional(checked)
    with contextlib.nullcontext() if graph.building_function else _v1_branches():
        outcome = dispatch.build(target, update, checked)
        done = list(outcome.done)
        if top_level:  # else the run would be frozen, and silent about it
            done.append(tf.debugging.Assert(~outcome.halted_before, [_HALTED], name="nanguard"))
        stateful = [op for op in upstream if ancestry.draws_data(op) or ancestry.is_random(op)]
        drawn = [each for op in stateful if ancestry.at_top_level(op) for each in op.outputs]
        draws = _on_incident(outcome.bad, drawn) if top_level and drawn else []
    built = SessionUpdate(
        target,
        _outermost(done[0]),
        targets,
        ancestry.ancestors(gradients, control=False) - loss_ops,
        extras,
        top_level and all(map(ancestry.at_top_level, filter(ancestry.draws_data, stateful))),
        drawn if draws else [],
        draws,
    )
    updates_in(_internals.enclosing_graphs()[-1]).append(built)
    return done


def _checked(update: Update, upstream: Collection[tf.Operation]) -> CheckedTensors:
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
    own.observed, everything.observed = everything.observed, ObservedLosses()
    losses = [loss for each in backwards for loss in each.losses]
    if not own.observed and losses:  # several are those of towers
        own.observed.add(losses[0] if len(losses) == 1 else tf.add_n(list(map(mean_of, losses))))
    raw = {ancestry.op_of(g) for each in backwards for g in each.gradients.values()}
    related = {*upstream, *ancestry.ancestors(losses)}
    inputs = ancestry.sources(upstream)

    def belongs(check: Check) -> bool:
        behind = ancestry.ancestors([check.tensor])
        derived = not raw.isdisjoint(behind) or check.tensor.op in related
        return derived and ancestry.sources(behind) <= inputs

    own.checks = list(filter(belongs, everything.checks))
    checked = take_checked(own, update.gradients)
    checked.incoming = _incoming(upstream, inputs)
    return checked


def _make_optional(checked: CheckedTensors) -> list[tf.Tensor]:
    """Passes all but the final gradients through tensors that a run can feed instead."""
    extras = []

    def optional(tensor: Any) -> Any:
        if not ancestry.at_top_level(tensor):
            return tensor
        with tf.init_scope(), tf.name_scope("nanguard"):
            extras.append(tf.compat.v1.placeholder_with_default(values_of(tensor), None))
        return extras[-1]

    checked.loss = None if checked.loss is None else optional(checked.loss)
    checked.stages[:-1] = [{k: optional(g) for k, g in s.items()} for s in checked.stages[:-1]]
    checked.checks = [each._replace(tensor=optional(each.tensor)) for each in checked.checks]
    checked.incoming = [(name, optional(tensor)) for name, tensor in checked.incoming]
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


def _trace_targets(update: Update, checked: CheckedTensors) -> list[tuple[Role, Any]]:
    targets = [] if checked.loss is None else [(Role.LOSS, checked.loss)]
    for stage in checked.stages[:-1] if checked.just_clipped else checked.stages:
        targets += [(Role.GRADIENT, values_of(each)) for each in stage.values()]
    targets += [(Role.BUFFER, tensor) for _, tensor in checked.incoming]
    targets += [(Role.CHECK, check.tensor) for check in checked.checks]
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
