"""Updates that no known optimizer makes: `assign_sub` in a loop, or a library such as Sonnet.

Gradients train something only if a write to their variables follows, so none is touched before
such a write has been seen. A graph is then rewired while it is still being traced. Eagerly, the
line that took them is known from then on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.passes import Backward, Pass, Rewired, in_reach
from nanguard.backends.tensorflow._step.update import Gradients, Update
from nanguard.backends.tensorflow._step.variables import key
from nanguard.guard import run

_ON_REPLICAS = (
    "some weights are updated without a Keras or compat.v1 optimizer. Under a distribution "
    "strategy, such updates are not guarded"
)
_OUT_OF_REACH = (
    "some weights are updated by hand, from gradients that their tf.function does not return. "
    "Such updates are not guarded; a Keras optimizer's would be"
)
_TOO_EARLY = "had the values that it made non-finite put back"

# By the keys of their weights, the first of which keeps each alive.
_targets: weakref.WeakValueDictionary[frozenset[int], ProtectedVariables] = (
    weakref.WeakValueDictionary()
)


def enabled() -> bool:
    """A `Guard` of the script's own protects only the optimizers that it is given."""
    wanted = run.current() is not None and dispatch.automatic is not None
    return wanted and tf.compat.v1.executing_eagerly_outside_functions()


def after_backward(found: Pass, backward: Backward) -> Gradients:
    """What the script is to get in place of `backward.exposed`."""
    if not tf.executing_eagerly():  # `_rewire` may change the inputs of these
        with tf.name_scope("nanguard"):
            return {k: reductions.map_values(tf.identity, g) for k, g in backward.exposed.items()}
    if _targets and running_replay() is None and not tf.distribute.has_strategy():
        weights = _unclaimed(backward)
        target = _targets.get(frozenset(weights))
        if target is not None and backward.site in target.training_sites:
            return _judge(found, backward, target)
    return {}


def before_write(found: Pass, variable: Any) -> None:
    """Judges the gradients that this write is taken to apply, if they are still waiting."""
    written = key(variable)
    related = [each for each in found.backwards if written in each.sources]
    if not related or written in found.judged or _internals.exporting():
        return
    weights = _unclaimed(related[-1])
    if written not in weights:
        return
    replay, backward = running_replay(), related[-1]
    exposed = {k: g for k, g in backward.exposed.items() if k in weights}
    if replay is not None:
        found.judged.update(weights)
        if (target := _targets.get(frozenset(weights))) is not None:
            replay.note_update(target, _update(exposed, lambda _: None))
    elif tf.distribute.has_strategy() or not exposed:
        found.judged.update(weights)
        text = _ON_REPLICAS if exposed else _OUT_OF_REACH
        dispatch.automatic_supervisor().say_once(text, text)
    elif tf.executing_eagerly():
        target = _target_for(weights)
        in_use = [each for each in related if each is backward or each.sample() is not None]
        target.training_sites.update(each.site for each in in_use)
        _judge(found, backward, target, _TOO_EARLY)
    elif all(map(in_reach, exposed.values())):
        graph = reductions.values_of(next(iter(exposed.values()))).graph
        is_current = graph is tf.compat.v1.get_default_graph()  # else the write is in a branch
        with contextlib.nullcontext() if is_current else graph.as_default():
            _rewire(found, backward, _target_for(weights))


def _unclaimed(backward: Backward) -> dict[int, Any]:
    alive = {k: each for k, source in backward.sources.items() if (each := source()) is not None}
    return {k: alive[k] for k in dispatch.unclaimed(alive)}


def _target_for(weights: dict[int, Any]) -> ProtectedVariables:
    supervisor, label = dispatch.automatic_supervisor(), frozenset(weights)
    target = _targets.get(label)
    if target is None or target.superseded or target.supervisor is not supervisor:
        listed = list(weights.values())
        target = ProtectedVariables(supervisor, listed, [], [], "weights updated by hand")
        target.by_hand = True
        # A script may clean its own gradients later on, and must not lose those that are finite.
        policy = target.tracker.policy
        action = "sanitize" if policy.action == "skip" else policy.action
        target.tracker.policy = dataclasses.replace(policy, action=action, rollbacks=0)
        kept: dict[Any, Any] = _internals.kept_on(target.weights[0], "_nanguard_targets", dict)
        kept[label] = _targets[label] = target
        dispatch.register(target)
    return target


def _update(gradients: Gradients, apply: Any) -> Update:
    return Update(gradients, apply, lambda: None, lambda _: contextlib.nullcontext(), False)


def _submit(
    found: Pass, backward: Backward, target: ProtectedVariables, gradients: Gradients, apply: Any
) -> Any:
    """The rest of the pass stays, for an optimizer that takes the other gradients."""
    found.judged.update(target.places)
    applied, rest = found.applied, backward.keys - target.places.keys()
    backward.gradients = {k: g for k, g in backward.gradients.items() if k in rest}
    outcome = dispatch.submit(target, _update(gradients, apply))
    if rest and backward not in found.backwards:
        found.backwards.append(dataclasses.replace(backward, keys=frozenset(rest)))
    found.applied = applied  # which tells of optimizers, whose steps are skipped whole
    return outcome


def _judge(
    found: Pass, backward: Backward, target: ProtectedVariables, outcome: str | None = None
) -> Gradients:
    """Eagerly. After a bad step, what the script's update makes non-finite is put back."""
    gradients = {k: g for k, g in backward.exposed.items() if k in target.places}
    allowed: Gradients = {}
    bad_steps, target.outcome = target.tracker.bad_steps, outcome
    _submit(found, backward, target, gradients, allowed.update)
    target.outcome = None
    found.mending |= target.tracker.bad_steps > bad_steps and target.tracker.policy.action != "warn"
    return allowed or {k: reductions.map_values(tf.zeros_like, g) for k, g in gradients.items()}


def _rewire(found: Pass, backward: Backward, target: ProtectedVariables) -> None:
    """Builds the decision, and makes all that the script does with the gradients follow it."""
    taps = {k: reductions.values_of(g) for k, g in backward.exposed.items() if k in target.places}
    raw = {k: each.op.inputs[0] for k, each in taps.items()}
    inputs = {each.op: each.op.inputs[0] for each in taps.values()}
    found.rewired.append(Rewired(dataclasses.replace(backward), inputs, target.supersede))
    outcome = _submit(found, backward, target, raw, lambda _: None)
    keeps_nan = target.tracker.policy.action == "warn"

    def mended() -> Sequence[tf.Tensor]:
        return [
            tf.where(
                outcome.applied & (tf.equal(each, each) | keeps_nan), each, tf.zeros_like(each)
            )
            * tf.cast(outcome.scale, each.dtype)
            for each in raw.values()
        ]

    with tf.name_scope("nanguard"):
        healthy = outcome.applied & ~outcome.bad & (outcome.scale >= 1.0)
        safe = tf.cond(healthy, lambda: list(raw.values()), mended)
    for tap, each in zip(taps.values(), tf.nest.flatten(safe), strict=True):
        _internals.set_input(tap.op, each)
