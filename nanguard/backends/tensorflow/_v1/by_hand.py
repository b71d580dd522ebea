"""Updates that a `Session` runs and no optimizer has built: `assign_sub`, or a raw operation.

They are found among the operations of a run. The graph stays as it is: the host copies what they
write, and puts it back if the step was bad.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._optimizers import by_hand, dispatch
from nanguard.backends.tensorflow._protect.result_gate import ResultGate, gate_for
from nanguard.backends.tensorflow._step.passes import Backward, passes_of
from nanguard.backends.tensorflow._step.variables import SessionStore, is_inexact
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.backends.tensorflow._v1.graph import updates_in
from nanguard.backends.tensorflow._v1.plan import names_in, written_buffers
from nanguard.backends.tensorflow._v1.source import SessionReplay, batch_of
from nanguard.core import rules
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.losses import loss_value


class _Plan(NamedTuple):
    weights: Sequence[Any]
    state: Sequence[Any]
    losses: Sequence[tf.Tensor]
    goals: Sequence[tuple[Role, tf.Tensor]]  # none if a replay would draw another batch
    drawn: Sequence[tf.Tensor]  # batches and random numbers that the graph draws for itself


_plans: weakref.WeakKeyDictionary[Any, dict[Any, _Plan | None]] = weakref.WeakKeyDictionary()


def plan_for(session: Any, fetches: Any, feed: Any) -> _Plan | None:
    plan, known = None, _plans.setdefault(session, {})
    if by_hand.is_automatic():
        with dispatch.automatic_supervisor().warn_on_error("the search for updates by hand"):
            wanted = names_in(session.graph, fetches), names_in(session.graph, list(feed or ()))
            if wanted not in known:
                known[wanted] = _make_plan(session.graph, *wanted)
            plan = known[wanted]
    return plan


def run(
    original: Any, session: Any, fetches: Any, feed: Any = None, *args: Any, **kwargs: Any
) -> Any:
    plan, gate = plan_for(session, fetches, feed), None
    if plan is not None:
        target = by_hand.target_for({id(each): each for each in plan.weights})
        target.store = SessionStore(session, original)
        target.add_buffers(plan.state)
        gate = gate_for(target, plan.state)
    if plan is None or gate is None:
        return original(session, fetches, feed, *args, **kwargs)
    everything = fetches, plan.losses, plan.drawn
    result, losses, drawn = original(session, everything, feed, *args, **kwargs)
    pending = gate.settle(rules.mean_loss(list(map(loss_value, losses))))
    if pending is not None:
        given = {**dict(zip(plan.drawn, drawn, strict=True)), **(feed or {})}
        replay = functools.partial(_replay, session, given, plan.goals, target, gate)
        random = {each.name for each in plan.drawn if ancestry.is_random(each.op)}
        batch = batch_of({k: v for k, v in given.items() if getattr(k, "name", k) not in random})
        target.supervisor.report(pending, SessionReplay(batch, replay, result))
    return result


def _replay(session: Any, feed: Any, goals: Any, target: Any, gate: ResultGate) -> Trace | None:
    from nanguard.backends.tensorflow._explain.session import trace_session

    if not goals:
        return None
    variables, before = zip(*gate.start(), strict=True)
    now = target.store.read(variables)
    target.store.write(variables, before)
    try:
        return trace_session(session, feed, goals)
    finally:
        target.store.write(variables, now)


def _make_plan(graph: tf.Graph, fetched: Collection[str], fed: frozenset[str]) -> _Plan | None:
    wanted = [graph.as_graph_element(name) for name in fetched if name not in fed]
    running, updates = ancestry.ancestors(wanted, fed=fed), updates_in(graph)
    claimed = {each.op for update in updates for each in update.target.weights}
    trainable = graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES)
    free = {it.op: it for it in trainable if is_inexact(it) and it.op not in claimed}
    initializers = {each.initializer for each in free.values()}
    writers = [
        op for op in running - initializers if not free.keys().isdisjoint(ancestry.may_write(op))
    ]
    if not writers:
        return None
    behind = ancestry.ancestors(writers)
    every_pass = [each for found in passes_of(graph).values() for each in found.backwards]
    backwards = [
        each
        for each in every_pass
        if not behind.isdisjoint(map(ancestry.op_of, each.gradients.values()))
    ]
    if not (backwards or ancestry.sources(behind)):
        return None  # It initialises, restores or clips the weights.
    # Gradients may come by way of NumPy. A rule such as Hebb's has none, but beside an optimizer
    # that is more likely a moving average.
    differentiated = {k for each in backwards or every_pass for k in each.keys}
    differentiated &= {id(each.op) for each in trainable}
    if not (differentiated or updates):
        writers = list(filter(_builds_on_the_old_value, writers))
    written = {each for op in writers for each in ancestry.may_write(op)}
    if differentiated or updates:
        written = {op for op in written if id(op) in differentiated}
    weights = [each for op, each in free.items() if op in written]
    if not weights:
        return None
    backwards = [it for it in backwards if any(id(each.op) in it.keys for each in weights)]
    losses, goals = _goals(backwards, writers, running, fed)
    needed = ancestry.ancestors([each for _, each in goals], fed=fed) & running
    stateful = [op for op in needed if ancestry.draws_data(op) or ancestry.is_random(op)]
    reachable = [
        op
        for op in filter(ancestry.at_top_level, stateful)
        if all(each.dtype not in (tf.resource, tf.variant) for each in op.outputs)
    ]
    repeatable = all(op in reachable for op in filter(ancestry.draws_data, stateful))
    drawn = [each for op in reachable for each in op.outputs if each.name not in fed]
    state = written_buffers(graph, running, updates)
    return _Plan(weights, state, losses, goals if repeatable else (), drawn)


def _builds_on_the_old_value(writer: tf.Operation) -> bool:
    """Unlike an assignment that initialises or loads a variable."""
    if writer.type not in ("Assign", "AssignVariableOp"):
        return True
    return ancestry.may_write(writer)[0] in ancestry.ancestors([writer.inputs[1]], control=False)


def _has_effect(op: tf.Operation) -> bool:
    checks = op.type.startswith(("Assert", "CheckNumerics", "Print"))
    return checks or ancestry.is_random(op) or any(ancestry.may_write(op))


def _goals(
    backwards: Sequence[Backward],
    writers: Sequence[tf.Operation],
    running: set[tf.Operation],
    fed: frozenset[str],
) -> tuple[list[tf.Tensor], list[tuple[Role, tf.Tensor]]]:
    """The losses, and all that has to be finite, as far as those take no further input or write."""

    def usable(tensor: tf.Tensor) -> bool:
        if not (is_inexact(tensor) and ancestry.at_top_level(tensor)):
            return False
        behind = ancestry.ancestors([tensor], fed=fed)
        return not ancestry.sources(behind - running) and not any(
            map(_has_effect, behind - running)
        )

    losses = [it for each in backwards for it in each.losses if usable(it)]
    gradients = [getattr(it, "values", it) for each in backwards for it in each.gradients.values()]
    steps = [it for op in sorted(writers, key=lambda op: op.name) for it in op.inputs[1:]]
    goals = [(Role.LOSS, each) for each in losses]
    for role, tensors in ((Role.GRADIENT, gradients), (Role.RESULT, steps)):
        reachable = (it for it in tensors if it.op in running and ancestry.at_top_level(it))
        goals += [(role, each) for each in reachable if is_inexact(each)]
    return losses, goals
