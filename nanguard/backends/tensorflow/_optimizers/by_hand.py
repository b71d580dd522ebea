"""Updates that no known optimizer makes: `assign_sub` in a loop, or a library such as Sonnet.

Gradients train something only if a write to their variables follows, so none is touched before
such a write has been seen. A graph is then rewired while it is still being traced. Eagerly, the
line that took them is known from then on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._optimizers import dispatch, verifying
from nanguard.backends.tensorflow._protect import side_state
from nanguard.backends.tensorflow._protect.optimizer import ProtectedVariables
from nanguard.backends.tensorflow._protect.result_gate import has_changed
from nanguard.backends.tensorflow._protect.snapshot import size_of
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.passes import Backward, Pass, Rewired, Suspect, in_reach
from nanguard.backends.tensorflow._step.update import Gradients, Update
from nanguard.backends.tensorflow._step.variables import EAGER, is_inexact, key
from nanguard.core.scan import scan_arrays
from nanguard.guard import run
from nanguard.patching.patches import shadowed

_ON_REPLICAS = (
    "some weights are updated without a Keras or compat.v1 optimizer. Under a distribution "
    "strategy, such updates are not guarded"
)
_TOO_EARLY = "had the values that it made non-finite put back"

_SOLVERS = (
    "scipy.optimize",
    "tensorflow_probability.python.optimizer",
    "tensorflow_probability.python.mcmc",
)
_MOST_LOOKS = 64  # for a raw update, after the gradients of one line
_WATCHED = 4  # weights; to keep a value makes the next write a copy

# By the keys of their weights, the first of which keeps each alive.
_targets: weakref.WeakValueDictionary[frozenset[int], ProtectedVariables] = (
    weakref.WeakValueDictionary()
)


def is_automatic() -> bool:
    """A `Guard` of the script's own protects only the optimizers that it is given."""
    return run.current() is not None and dispatch.automatic is not None


def enabled() -> bool:
    return is_automatic() and tf.compat.v1.executing_eagerly_outside_functions()


def serves_a_solver() -> bool:
    """A line search or a sampler tries bad points on purpose, and has to see them as they are."""
    modules = (
        frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return any(str(each).startswith(_SOLVERS) for each in modules)


def after_backward(found: Pass, backward: Backward) -> Gradients:
    """What the script is to get in place of `backward.exposed`."""
    if not tf.executing_eagerly():  # `_rewire` may change the inputs of these
        with tf.name_scope("nanguard"):
            return {k: reductions.map_values(tf.identity, g) for k, g in backward.exposed.items()}
    if running_replay() is None and not tf.distribute.has_strategy():
        dispatch.note_backward()
        weights = _unclaimed(backward)
        target = _targets.get(frozenset(weights))
        if target is not None and backward.site in target.training_sites:
            return _judge(found, backward, target)
        if weights and weights.keys() <= backward.exposed.keys():
            with dispatch.automatic_supervisor().warn_on_error("the search for updates by hand"):
                _suspect(found, backward, weights)
    return {}


def _suspect(found: Pass, backward: Backward, weights: dict[int, Any]) -> None:
    looks: Counter[Any] = _internals.kept_on(
        next(iter(weights.values())), "_nanguard_looks", Counter
    )
    looks[backward.site] += 1
    if looks[backward.site] <= _MOST_LOOKS:
        log = tracing.current_log()
        with tracing.log_paused():
            watched = sorted(filter(is_inexact, weights.values()), key=lambda it: size_of([it]))
            tensors = [*backward.losses, *(backward.exposed[k] for k in weights)]
            if scan_arrays([""] * len(tensors), tensors).finite:
                del watched[_WATCHED:]
            elif log is not None:  # or the write would clear it
                log.waiting.difference_update(weights)
            found.suspects.append(Suspect(backward, watched, EAGER.read(watched)))


def end_of_writes(found: Pass) -> None:
    """Call when the next eager pass begins, or the script ends."""
    verifying.verify(found, all_done=True)
    with shadowed(found, "updating", True):
        while found.suspects:
            _look_for_raw_update(found, found.suspects.popleft())


def _look_for_raw_update(found: Pass, suspect: Suspect) -> None:
    backward, watched, values = suspect.backward, suspect.weights, suspect.values
    weights = _unclaimed(backward)
    known = [it for it in dispatch.all_targets() if not it.places.keys().isdisjoint(backward.keys)]
    if not (weights and backward.exposed and is_automatic()):
        return
    if not all(each.written_unseen for each in known):  # An optimizer or a graph has written them.
        return
    with tracing.log_paused():
        if not has_changed(watched, values):
            return
        target = target_for(weights)
        target.written_unseen = True
        target.training_sites.add(backward.site)
        if target.tracker.policy.action != "warn":
            for variable, value in zip(watched, values, strict=True):
                side_state.put_back_bad_elements(variable, value)
    _judge(found, backward, target, _TOO_EARLY, verified=False)


def before_write(found: Pass, variable: Any) -> None:
    """Judges the gradients that this write is taken to apply, if they are still waiting."""
    written = key(variable)
    for suspect in [each for each in found.suspects if written in each.backward.keys]:
        found.suspects.remove(suspect)  # This is no raw operation.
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
    elif tf.distribute.has_strategy():
        found.judged.update(weights)
        dispatch.automatic_supervisor().say_once(_ON_REPLICAS, _ON_REPLICAS)
    elif not exposed:  # Their function has kept the gradients, so only the result can be judged.
        found.judged.update(weights)
        if tf.executing_eagerly():
            verifying.begin(found, target_for(weights), counted=False)
    elif tf.executing_eagerly():
        target = target_for(weights)
        in_use = [each for each in related if each is backward or each.sample() is not None]
        target.training_sites.update(each.site for each in in_use)
        _judge(found, backward, target, _TOO_EARLY)
    elif all(map(in_reach, exposed.values())):
        graph = reductions.values_of(next(iter(exposed.values()))).graph
        is_current = graph is tf.compat.v1.get_default_graph()  # else the write is in a branch
        with contextlib.nullcontext() if is_current else graph.as_default():
            _rewire(found, backward, target_for(weights))


def _unclaimed(backward: Backward) -> dict[int, Any]:
    alive = {k: each for k, source in backward.sources.items() if (each := source()) is not None}
    return {k: alive[k] for k in dispatch.unclaimed(alive)}


def target_for(weights: dict[int, Any]) -> ProtectedVariables:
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
    found: Pass,
    backward: Backward,
    target: ProtectedVariables,
    outcome: str | None = None,
    verified: bool = True,
) -> Gradients:
    """Eagerly. After a bad step, what the script's update makes non-finite is put back."""
    gradients = {k: g for k, g in backward.exposed.items() if k in target.places}
    allowed: Gradients = {}
    bad_steps, target.outcome = target.tracker.bad_steps, outcome
    _submit(found, backward, target, gradients, allowed.update)
    target.outcome = None
    found.mending |= target.tracker.bad_steps > bad_steps and target.tracker.policy.action != "warn"
    if verified and target.tracker.bad_steps == bad_steps:
        verifying.begin(found, target, counted=True)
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
