"""Decides on one update with `where`, and sums it up for the host in one vector."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard.backends.jax import _versions
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.update import Operands, UpdateTag
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.stats import ScanResult, Stats
from nanguard.guard.interfaces import Gate


class Summary(NamedTuple):
    """What the device found. All are int32, which no derivative follows; floats keep their bits."""

    applied: Any  # in any lane of a `vmap`
    replaced: Any  # the optimizer took NaN out of the gradients itself
    device: Any  # 0 for the one that speaks for all
    floats: Any  # the loss, the loss scale, and each gradient's norm
    counts: Any  # NaN, +inf and -inf of the loss, the gradients and the rest


def watched(tag: UpdateTag, given: Operands) -> list[tuple[Role, str, Any, Any]]:
    """What counts besides the loss and the gradients: role, name, tensor, its bad elements."""
    found = []
    for name, new, old in zip(tag.state_names, given.new_state, given.old_state, strict=True):
        if is_inexact(new) and "hyperparams" in name:
            found.append((Role.RATE, name.rpartition(".")[2], new, jnp.isnan(new)))
        elif is_inexact(new) and new.ndim:  # Scalars can be Inf by design, as in a line search.
            found.append((Role.RESULT, name, new, measure.spoiled(new, old)))
    for at, update in enumerate(() if tag.hand_written else given.updates):
        old = given.params[at] if given.params else None
        new = update if old is None else (old + update).astype(old.dtype)
        found.append((Role.RESULT, tag.update_names[at], new, measure.spoiled(new, old)))
    weights = zip(tag.update_names, given.params, strict=False)
    return found + [(Role.WEIGHT, name, each, jnp.isnan(each)) for name, each in weights]


def sanitized(gradients: Sequence[Any]) -> list[Any]:
    limit = measure.limit_for(gradients)
    bound = rules.sanitize_bound(limit, max(sum(each.size for each in gradients), 1))
    sound = jnp.sqrt(sum(map(measure.sum_of_squares, gradients))) <= limit
    return [jnp.where(sound | (abs(measure.widen(each)) <= bound), each, 0) for each in gradients]


def judge(tag: UpdateTag, given: Operands, others: Any, loss: Any, scale: Any) -> tuple[Any, Any]:
    """Whether the update may run, and its `Summary`. `others` is from `watched`."""
    action, gradients = tag.optimizer.policy.action, given.unclipped or given.gradients
    squares = jnp.stack([measure.sum_of_squares(each) for each in gradients])
    tamed = bool(given.unclipped) and action != "raise"
    now = sum(map(measure.sum_of_squares, given.gradients)) if tamed else squares.sum()
    sound = jnp.sqrt(now) <= measure.limit_for(gradients)
    finite = jnp.isfinite(loss)
    safe = ~jnp.any(jnp.array([False, *(bad.any() for *_, bad in others)]))

    tensors = [(each, measure.spoiled(each)) for each in (loss, *gradients)]
    tensors += [each[2:] for each in others]
    axes = _versions.named_axes()

    def count() -> Any:
        return jnp.stack(
            [measure.count(measure.kinds(*each)) for each in lax.stop_gradient(tensors)]
        )

    # Branches would have to agree on how their results vary between devices.
    blank = np.zeros((len(tensors), 3), np.int32)
    counts = count() if axes else lax.cond(sound & finite & safe, lambda: blank, count)
    found = counts[1 : 1 + len(gradients)].sum(axis=0)
    replaced = tag.may_replace_nan & finite & safe & (scale == 0) & (found[0] > 0)
    replaced &= found[1:].sum() == 0
    apply = safe if action == "sanitize" else (sound | replaced) & finite & safe
    apply |= action == "warn"

    floats = lax.stop_gradient(jnp.concatenate([jnp.array([loss, scale]), jnp.sqrt(squares)]))
    floats = jnp.where(jnp.isnan(floats), jnp.inf, floats).astype(jnp.float32)
    bits = lax.bitcast_convert_type(floats, jnp.int32)
    summary = Summary(jnp.int32(apply), jnp.int32(replaced), jnp.int32(0), bits, counts)
    if not axes:
        return apply, _over_lanes(summary)
    summary = lax.pmax(summary._replace(applied=-summary.applied), axes)
    device = sum(map(lax.axis_index, axes))
    return summary.applied < 0, summary._replace(applied=-summary.applied, device=device)


@jax.custom_batching.custom_vmap
def _over_lanes(summary: Summary) -> Summary:
    """Under `vmap`, the worst of all lanes, so that a step calls the host once."""
    return summary


@_over_lanes.def_vmap
def _worst_lane(size: int, batched: Any, summary: Summary) -> Any:
    worst = [each.max(axis=0) if b else each for each, b in zip(summary, batched[0], strict=True)]
    return _over_lanes(Summary(*worst)), Summary(*[False] * len(worst))


class Reading(NamedTuple):
    """What the host knows of an update when it is traced."""

    tag: UpdateTag
    others: Sequence[tuple[Role, str]]
    has_loss: bool
    limit: float

    def measurements(self, summary: Summary) -> Measurements:
        loss, scale, *norms = np.asarray(summary.floats).view(np.float32).tolist()
        counts = [Stats(*row) for row in np.asarray(summary.counts).tolist()]
        if counts[0].nan:
            loss = math.nan
        stats = [each._replace(norm=norm) for each, norm in zip(counts[1:], norms, strict=False)]
        if summary.replaced:
            stats = [each if each.finite else Stats() for each in stats]
        gradients = ScanResult(self.tag.optimizer.names, stats)
        tamed = bool(self.tag.sizes[4])
        # A bad gradient spoils the update as a matter of course, which is not worth a mention.
        explained = self.tag.optimizer.policy.action != "sanitize" and not (
            gradients.finite and math.isfinite(loss) and (tamed or gradients.norm <= self.limit)
        )
        faults = [
            Fault(role, name, found)
            for (role, name), found in zip(self.others, counts[1 + len(norms) :], strict=True)
            if not found.finite and not (explained and role is Role.RESULT)
        ]
        seen = Measurements(loss if self.has_loss else None, gradients, faults, self.limit, tamed)
        seen.site = self.tag.site
        if scale and not gradients.finite:
            seen.allow_for_scaler(scale)
        return seen


class Decided(Gate):
    """An update that the device has run or withheld already. The host only keeps the account."""

    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements

    def measure(self, verify_weights: bool) -> Measurements:
        return self._measurements

    def dead_weights(self) -> Sequence[Fault]:
        return ()

    result_faults = dead_weights

    def sanitize(self, *_: float, **__: float) -> None:
        pass

    scale_gradients = prepare_undo = undo = sanitize
