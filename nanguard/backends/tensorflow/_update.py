"""One call of an optimizer, in neutral terms, and all that can make it a bad one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._passes import Backward, Buffer, Check, Clip, Pass, in_reach
from nanguard.backends.tensorflow._variables import is_inexact
from nanguard.backends.tensorflow._writes import Kind
from nanguard.core.decision import FLOAT32_LIMIT
from nanguard.core.sites import Site

COLLAPSE = "the loss scale has collapsed"
# Times a gradient below the limit, a smaller rate cannot overflow the weights.
LARGEST_RATE = FLOAT32_LIMIT / 16

# A smaller epsilon, or its square, is zero in float32.
_SMALLEST_EPSILON = 1e-18

Gradients = dict[int, Any]  # by the variable's key; without those that are None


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


@dataclass
class Suspects:
    """The tensors by which an update is judged."""

    stages: list[Gradients]  # as differentiated, as given to the clip, as given to the optimizer
    loss: Any = None
    buffers: list[Buffer] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    # Values that a v1 graph is about to write to its buffers, by the buffer's name.
    incoming: list[tuple[str, Any]] = field(default_factory=list)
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
    stock = type(optimizer).__module__.startswith(("keras.", "tensorflow."))
    vanishing = isinstance(epsilon, int | float) and not epsilon >= _SMALLEST_EPSILON
    return not stock or vanishing or any(each.dtype.size < 4 for each in weights)


def take_suspects(found: Pass, final: Gradients, loss_scale: Any = None) -> Suspects:
    """Takes from the pass what belongs to an update with these gradients."""
    backwards = _take_backwards(found, final)
    raw = {k: g for each in backwards for k, g in each.gradients.items() if k in final}
    suspects = Suspects([], _take_loss(found, backwards, loss_scale), *_take_rest(found, backwards))
    suspects.clip = clip = _take_clip(found, [*final.values(), *raw.values()])
    pairs = () if clip is None else zip(clip.outputs, clip.inputs, strict=True)
    sources = {id(output): given for output, given in pairs}
    unclipped = {k: sources.get(id(gradient), gradient) for k, gradient in final.items()}
    for stage in ({**unclipped, **raw}, unclipped, final):
        if not suspects.stages or any(suspects.stages[-1][k] is not stage[k] for k in final):
            suspects.stages.append(stage)
    suspects.just_clipped = any(unclipped[k] is not final[k] for k in final)
    return suspects


def take_outside(found: Pass, keys: Collection[int]) -> Suspects:
    """The same for an eager pass whose update is compiled, and measures its own gradients."""
    backwards = _take_backwards(found, dict.fromkeys(keys))
    found.clips.clear()
    buffers, checks = _take_rest(found, backwards)
    return Suspects([], _take_loss(found, backwards, None), buffers if backwards else [], checks)


def _take_loss(found: Pass, backwards: Sequence[Backward], loss_scale: Any) -> Any:
    loss, found.observed = found.observed, None
    if loss is not None and in_reach(loss):
        return loss
    losses = backwards[-1].losses if backwards else ()
    scaled, unscaled = found.scaled
    if len(losses) == 1 and losses[0] is scaled:
        return unscaled
    if not losses:
        return None
    loss = losses[0] if len(losses) == 1 else tf.add_n([total(each) for each in losses])
    return loss if loss_scale is None else total(loss) / tf.cast(loss_scale, tf.float32)


def _take_rest(found: Pass, backwards: Sequence[Backward]) -> tuple[list[Buffer], list[Check]]:
    # The buffers stay for a second optimizer, whose gradients come from the same forward pass.
    fresh = backwards or found.origin is not None
    buffers = [each for each in found.buffers.values() if fresh and in_reach(each.before)]
    checks = [each for each in found.checks if in_reach(each.tensor)]
    found.checks, found.origin = [], None
    return buffers, checks


def total(loss: Any) -> tf.Tensor:
    """The sum as float32, which a finite float64 does not overflow."""
    loss = tf.convert_to_tensor(loss)
    if loss.dtype == tf.float64:
        loss = tf.reduce_sum(loss)
        largest = float(tf.float32.max)
        loss = tf.where(tf.math.is_finite(loss), tf.clip_by_value(loss, -largest, largest), loss)
    loss = tf.cast(loss, tf.float32)
    return loss if loss.shape.rank == 0 else tf.reduce_sum(loss)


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
