"""One call of an optimizer, in neutral terms, and all that can make it a bad one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import tensorflow as tf

from nanguard.backends.tensorflow._step.passes import Backward, Buffer, Check, Clip, Pass, in_reach
from nanguard.backends.tensorflow._step.variables import is_inexact
from nanguard.backends.tensorflow._step.writes import Kind
from nanguard.core import rules
from nanguard.core.sites import Site
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Tracker

# Times a gradient below the limit, a smaller rate cannot overflow the weights.
LARGEST_RATE = rules.FLOAT32_LIMIT / 16

Gradients = dict[int, Any]  # by the variable's key; without those that are None


class UpdateTarget(Protocol):
    """All that `_explain` knows of the variables that one optimizer updates."""

    supervisor: Supervisor
    tracker: Tracker
    named_variables: list[Any]  # with the rest of the model's
    places: dict[int, int]  # of each updated variable, by its key


@dataclass
class Update:
    gradients: Gradients
    run: Callable[[Gradients], Any]
    rate: Callable[[], Any]  # the learning rate, or None
    # Within it, `run` uses the learning rate times this factor.
    scaled_rate: Callable[[Any], contextlib.AbstractContextManager[None]]
    verify: bool  # whether sound gradients prove nothing about the result
    loss_scale: Any = None
    dynamic_scale: bool = False  # then `run` itself skips an overflow, and lowers the scale
    # For a scale with a floor, whether it is above that. An overflow at the floor is a bad step.
    can_back_off: Any = None


@dataclass
class CheckedTensors:
    """The tensors by which an update is judged."""

    stages: list[Gradients]  # as differentiated, as given to the clip, as given to the optimizer
    loss: Any = None
    buffers: list[Buffer] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # Values that a v1 graph is about to write to its buffers, by the buffer's name.
    incoming: list[tuple[str, Any]] = field(default_factory=list)
    # By the variable's id: values of buffers that have been mended since, for the judgement.
    mended: dict[int, Any] = field(default_factory=dict)
    clip: Clip | None = None
    just_clipped: bool = False  # the last stage cannot be bad unless the one before it is

    @property
    def site(self) -> Site | None:
        return self.clip and self.clip.site

    @property
    def judged_buffers(self) -> list[Buffer]:
        return [
            each
            for each in self.buffers
            if each.written.kind is Kind.BUFFER and is_inexact(each.before)
        ]


def as_gradient(gradient: Any) -> Any:
    """Optimizers also take NumPy arrays, numbers and variables."""
    if isinstance(gradient, tf.Tensor | tf.IndexedSlices | tf.SparseTensor):
        return gradient
    return tf.convert_to_tensor(gradient)


def needs_verifying(optimizer: Any, epsilon: Any, weights: Sequence[Any]) -> bool:
    """Sound gradients prove an update safe only for a stock optimizer with wide state."""
    stock = type(optimizer).__module__.startswith(("keras.", "tf_keras.", "tensorflow."))
    vanishing = isinstance(epsilon, int | float) and not rules.is_safe_epsilon(epsilon)
    return not stock or vanishing or any(each.dtype.size < 4 for each in weights)


def take_checked(found: Pass, final: Gradients, loss_scale: Any = None) -> CheckedTensors:
    """Takes from the pass what belongs to an update with these gradients."""
    backwards = _take_backwards(found, final)
    raw = {k: g for each in backwards for k, g in each.gradients.items() if k in final}
    checked = CheckedTensors(
        [], _take_loss(found, backwards, loss_scale), *_take_rest(found, backwards)
    )
    checked.clip = clip = _take_clip(found, [*final.values(), *raw.values()])
    pairs = () if clip is None else zip(clip.outputs, clip.inputs, strict=True)
    sources = {id(output): given for output, given in pairs}
    unclipped = {k: sources.get(id(gradient), gradient) for k, gradient in final.items()}
    for stage in ({**unclipped, **raw}, unclipped, final):
        if not checked.stages or any(checked.stages[-1][k] is not stage[k] for k in final):
            checked.stages.append(stage)
    checked.just_clipped = any(unclipped[k] is not final[k] for k in final)
    return checked


def take_outside(found: Pass, keys: Collection[int]) -> CheckedTensors:
    """The same for an eager pass whose update is compiled, and measures its own gradients."""
    backwards = _take_backwards(found, dict.fromkeys(keys))
    found.clips.clear()
    buffers, checks = _take_rest(found, backwards)
    return CheckedTensors(
        [], _take_loss(found, backwards, None), buffers if backwards else [], checks
    )


def _take_loss(found: Pass, backwards: Sequence[Backward], loss_scale: Any) -> Any:
    observed = list(filter(in_reach, found.observed.take(found)))
    if observed:
        return observed[0] if len(observed) == 1 else _mean_loss(observed)
    losses = backwards[-1].losses if backwards else ()
    scaled, unscaled = found.scaled
    if len(losses) == 1 and losses[0] is scaled:
        return unscaled
    if not losses:
        return None
    loss = losses[0] if len(losses) == 1 else tf.add_n([mean_of(each) for each in losses])
    return loss if loss_scale is None else mean_of(loss) / tf.cast(loss_scale, tf.float32)


def _take_rest(found: Pass, backwards: Sequence[Backward]) -> tuple[list[Buffer], list[Check]]:
    # The buffers stay for a second optimizer, whose gradients come from the same forward pass.
    fresh = backwards or found.origin is not None
    buffers = [each for each in found.buffers.values() if fresh and in_reach(each.before)]
    checks = [each for each in found.checks if in_reach(each.tensor)]
    found.checks, found.origin = [], None
    return buffers, checks


def mean_of(loss: Any) -> tf.Tensor:
    """The mean as a float32 scalar, which finite losses do not overflow."""
    loss = tf.convert_to_tensor(loss)
    if loss.dtype == tf.float64:
        largest = float(tf.float32.max)
        loss = tf.where(tf.math.is_finite(loss), tf.clip_by_value(loss, -largest, largest), loss)
    loss = tf.cast(loss, tf.float32)
    if loss.shape.rank == 0:
        return loss
    mean = tf.reduce_sum(loss / tf.cast(tf.size(loss), tf.float32))
    rounded = tf.clip_by_value(mean, tf.float32.min, tf.float32.max)
    return tf.where(tf.reduce_all(tf.math.is_finite(loss)), rounded, mean)


def _mean_loss(losses: Sequence[Any]) -> tf.Tensor:
    """`rules.mean_loss` in TensorFlow's operations."""
    means = [mean_of(each) for each in losses]
    result = mean_of(tf.stack(means))
    for each in reversed(means):
        result = tf.where(tf.math.is_finite(each), result, each)
    return result


def _take_backwards(found: Pass, final: Gradients) -> list[Backward]:
    """For each variable, the backward pass that gave its gradient, or failing that the latest.

    Earlier ones were either accumulated, and show in the sum, or dropped by the user's own check.
    """
    related = [each for each in found.backwards if not each.keys.isdisjoint(final)]
    given = {id(gradient) for gradient in final.values() if gradient is not None}
    taken = [each for each in related if id(each.sample()) in given]
    for each in taken or related:
        found.backwards.remove(each)
    chosen: list[Backward] = []
    for each in reversed(taken or related):
        visible = all(map(in_reach, [*each.losses, *list(each.gradients.values())[:1]]))
        if visible and all(each.keys.isdisjoint(later.keys) for later in chosen):
            chosen.insert(0, each)
    return chosen


def _take_clip(found: Pass, gradients: Sequence[Any]) -> Clip | None:
    known = set(map(id, gradients))
    for clip in found.clips:
        if not known.isdisjoint(map(id, [*clip.inputs, *clip.outputs])) and in_reach(clip.norm):
            kept = [each for each in found.clips if each is not clip]
            found.clips.clear()
            found.clips.extend(kept)
            return clip
    return None
