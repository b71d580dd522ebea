"""Measures one optimizer's update in the graph, decides on it, and writes the journal."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard.backends.jax._compile.graph import Slot, Values
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.extremes import try_extremes
from nanguard.core import decision, journal, rules
from nanguard.core.decision import DecisionInput, Verdict
from nanguard.core.journal import Journal, Layout
from nanguard.core.measurements import FATAL, UNFIXABLE, Role
from nanguard.core.ops import Ops
from nanguard.core.policy import Policy

OPS = Ops(jnp.where, jnp.logical_not, jnp.maximum, jnp.sqrt)
_ARRAY_OPS = journal.ArrayOps(
    functools.partial(measure.vector, dtype=jnp.float32),
    functools.partial(measure.vector, dtype=jnp.int32),
    jnp.concatenate,
    lambda matrix, index, row: lax.dynamic_update_index_in_dim(matrix, row, index, 0),
)
_NOBODY = 1 << 30


class Devices(NamedTuple):
    """The `shard_map` or `pmap` around a gate, whose devices must decide alike."""

    axes: tuple[Any, ...] = ()
    rank: Any = 0

    def mean(self, array: Any) -> Any:
        return lax.pmean(array, self.axes) if self.axes else array

    def largest(self, array: Any) -> Any:
        return lax.pmax(array, self.axes) if self.axes else array


class GateContext(NamedTuple):
    """What a gate knows besides its operands."""

    journal: Journal
    layout: Layout
    verify: Any  # whether to check the weights, however healthy the step looks
    loss: Any  # the sum and the number of the losses shown
    scale: Any  # the loss scale; 0 if there is none
    devices: Devices


class Outcome(NamedTuple):
    apply: Any  # one flag for each lane of `vmap`
    keep: Any  # the same for the step's other state, which a loss scaler's overflow may change
    sanitize: Any
    lr_scale: Any


def watched(gate: UpdatePlan) -> Iterator[tuple[Role, str, Slot, Slot | None]]:
    """What a gate counts besides the loss and the gradients: role, name, tensor, its old value."""
    given, names = gate.given, gate.tag.update_names
    for name, old, new in gate.buffers:
        yield Role.BUFFER, name, new, old
    for name, new, old in zip(gate.tag.state_names, given.new_state, given.old_state, strict=True):
        if "hyperparams" in name and is_inexact(new.aval):
            yield Role.RATE, name.rpartition(".")[2], new, None
        elif is_inexact(new.aval) and (gate.tag.hand_written or len(new.shape) > gate.lanes):
            # An optimizer's scalars can be Inf by design, as in a line search.
            yield Role.RESULT, name, new, old
    if not gate.tag.hand_written:
        for at, update in enumerate(given.updates):
            yield Role.RESULT, names[at], update, given.params[at] if given.params else None
    for name, weight in zip(names, given.params, strict=False):
        yield Role.WEIGHT, name, weight, None


def mend(
    gradients: list[Any], unclipped: list[Any], policy: Policy, context: GateContext
) -> list[Any]:
    """The gradients that the optimizer gets: sanitized, or clipped at a spike."""
    limit = measure.limit_for(gradients)
    now = sum(map(measure.sum_of_squares, gradients))
    before = sum(map(measure.sum_of_squares, unclipped)) if unclipped else now
    now, before, total, count = context.devices.mean(jnp.stack([now, before, *context.loss]))
    norm_now, norm = jnp.sqrt(now), jnp.sqrt(jnp.maximum(now, before))
    loss = total / jnp.maximum(count, 1)
    if policy.action == "sanitize":
        bound = rules.sanitize_bound(limit, max(sum(each.size for each in gradients), 1))
        sound = (norm_now <= limit) & jnp.isfinite(loss)
        gradients = [
            jnp.where(sound | (jnp.abs(measure.widen(each)) <= bound), each, 0)
            for each in gradients
        ]
    if policy.spike == "clip":
        bad = ~(jnp.isfinite(loss) & (norm <= limit))
        given = DecisionInput(
            loss.astype(jnp.float32), count > 0, norm.astype(jnp.float32), bad, False
        )
        scale = decision.decide(OPS, policy, _state(context.journal), given)[1].scale
        factor = rules.spike_factor(OPS, scale, norm, norm_now)
        gradients = [(each * factor).astype(each.dtype) for each in gradients]
    return gradients


def judge(gate: UpdatePlan, values: Values, context: GateContext) -> tuple[Journal, Outcome]:
    policy, devices = gate.tag.optimizer.policy, context.devices
    limit = measure.limit_for(values.of(gate.given.gradients))
    squares = _squares(gate, values, context.scale > 0)
    doubt = _doubts(gate, values, jnp.sqrt(squares.sum()))
    # The only collective of a healthy step.
    pooled = devices.mean(jnp.concatenate([squares, context.loss, doubt[None]]))
    norms, norm = jnp.sqrt(pooled[:-3]), jnp.sqrt(pooled[:-3].sum())
    loss, has_loss = pooled[-3] / jnp.maximum(pooled[-2], 1), pooled[-2] > 0
    suspect = context.verify | (pooled[-1] > 0) | ~jnp.isfinite(loss) | ~(norm <= limit)

    def conclude(counts: Any, origin: Any, bad_lanes: Any) -> tuple[Journal, Outcome]:
        before, noted = _state(context.journal), norms.astype(jnp.float32)
        counts = _with_collapsed_scale(context, counts)
        given = _read(gate, context, counts, loss, has_loss, norm, limit)
        state, verdict = decision.decide(OPS, policy, before, given)
        written = journal.write(
            OPS, _ARRAY_OPS, context.journal, state, given, verdict, noted, counts.ravel(), origin
        )
        return written, _outcome(verdict, given, bad_lanes, before.lr_scale)

    # Deciding inside the branches keeps XLA from copying the decision into each of its users.
    lanes = gate.given.gradients[0].shape[: gate.lanes]
    nothing = np.zeros((len(context.layout.slots), 3), np.int32)
    return lax.cond(
        suspect,
        lambda: conclude(*_examine(gate, values, context, loss, ~(norm <= limit))),
        lambda: conclude(nothing, 0, np.zeros(lanes, bool)),
    )


def _state(written: Journal) -> decision.State:
    return decision.unflatten(list(written.state))


def _squares(gate: UpdatePlan, values: Values, scaled: Any) -> Any:
    """Each gradient's sum of squares, before or after the user's scaling, whichever is worse."""
    measured = functools.cache(lambda slot: measure.sum_of_squares(values[slot]))
    pairs = zip(gate.unclipped, gate.given.unclipped or gate.given.gradients, strict=True)
    before, after = (jnp.stack(list(map(measured, side))) for side in zip(*pairs, strict=True))
    # A loss scale is no part of the norm: each doubling would look like a spike.
    return jnp.where(scaled & jnp.isfinite(before), after, jnp.maximum(before, after))


def _doubts(gate: UpdatePlan, values: Values, norm: Any) -> Any:
    """Whether anything but the loss and the gradients calls for a closer look."""
    flags, tried = [jnp.array(False)], try_extremes(gate, values, norm)
    for role, _, new, old in watched(gate):
        if new in tried and new not in values:
            flags.append(measure.spoiled(tried[new]).any())
        elif role is not Role.WEIGHT:
            flags.append(_spoiled(gate, values, role, new, old)[1].any())
    return jnp.stack(flags).any()


def _spoiled(
    gate: UpdatePlan, values: Values, role: Role, slot: Slot, old: Slot | None
) -> tuple[Any, Any]:
    """A watched tensor, and which of its elements are at fault."""
    new, before = values[slot], None if old is None else values[old]
    if role in (Role.WEIGHT, Role.RATE):
        return new, jnp.isnan(new)  # Inf can be deliberate: a forbidden transition, no clipping
    if before is not None and old in gate.given.params and slot in gate.given.updates:
        new = (before + new).astype(before.dtype)
    return new, measure.spoiled(new, before)


def _examine(
    gate: UpdatePlan, values: Values, context: GateContext, loss: Any, overflow: Any
) -> Any:
    """Counts the bad elements of everything, and finds the device and the lanes at fault."""
    values, devices = Values(values).evaluate(gate.deferred), context.devices
    gradients = list(_worst_gradients(gate, values))
    others = {(r, name): _spoiled(gate, values, r, new, old) for r, name, new, old in watched(gate)}
    absent = (jnp.float32(0), False)
    found = [(each, measure.spoiled(each)) for each in (loss, *gradients)]
    found += [others.get(slot, absent) for slot in context.layout.others]
    counts = jnp.stack([number for each in found for number in measure.count(*each)])
    counts = devices.largest(counts.reshape(-1, 3))

    if gate.tag.optimizer.policy.action != "sanitize":
        # A bad gradient spoils the update as a matter of course, which is not worth a mention.
        explained = counts[: 1 + len(gradients)].any() | (overflow & (not gate.given.unclipped))
        effects = _has_role(context.layout, {Role.RESULT})[:, None]
        counts = jnp.where(explained & effects, 0, counts)

    bad_lanes, limit = jnp.array(False), measure.limit_for(gradients)
    if gate.lanes:
        masks = [~(jnp.abs(measure.widen(each)) <= limit) for each in gradients]
        masks += [bad for _, bad in others.values()]
        lanes = gradients[0].shape[: gate.lanes]
        rows = [each.reshape(*lanes, -1) for each in masks if each.shape[: gate.lanes] == lanes]
        bad_lanes = jnp.stack([each.any(axis=-1) for each in rows]).any(axis=0)
        bad_lanes = devices.largest(bad_lanes.astype(jnp.int32)) > 0
    return counts, _origin(gate, values, context, limit), bad_lanes


def _worst_gradients(gate: UpdatePlan, values: Values) -> Iterator[Any]:
    """As the optimizer got them, but with the NaN and Inf that clipping may have hidden."""
    for first, last in zip(gate.unclipped, gate.given.gradients, strict=True):
        before, after = values[first], values[last]
        yield after if first is last else jnp.where(jnp.isfinite(before), after, before)


def _has_role(layout: Layout, roles: Collection[Role]) -> np.ndarray:
    return np.array([role in roles for role, _ in layout.slots])


def _origin(gate: UpdatePlan, values: Values, context: GateContext, limit: float) -> Any:
    """The first device at fault, by the first sign that has not spread to all of them."""
    devices = context.devices
    if not devices.axes:
        return jnp.int32(0)

    def any_spoiled(pairs: Any) -> Any:
        return jnp.any(jnp.array([measure.spoiled(*values.of(each)).any() for each in pairs]))

    signs = jnp.stack(
        [
            ~(jnp.sqrt(sum(map(measure.sum_of_squares, values.of(gate.local)))) <= limit),
            ~jnp.isfinite(context.loss[0]),
            any_spoiled((new, old) for _, old, new in gate.buffers),
            any_spoiled(zip(gate.data)),
        ]
    )
    first = -devices.largest(-jnp.where(signs, devices.rank, _NOBODY))
    telling = (first < _NOBODY) & (devices.largest((~signs).astype(jnp.int32)) > 0)
    return jnp.select(list(telling), list(first), 0).astype(jnp.int32)


def _scaler_overflow(context: GateContext, counts: Any) -> tuple[Any, Any]:
    """Whether gradients have overflowed under a loss scale, and whether that is all that is bad."""
    bad, layout = counts.any(axis=1), context.layout
    overflow = (bad & _has_role(layout, {Role.GRADIENT})).any() & (context.scale > 0)
    rest = (bad & _has_role(layout, {Role.LOSS, Role.BUFFER, Role.WEIGHT})).any()
    return overflow, overflow & ~rest


def _with_collapsed_scale(context: GateContext, counts: Any) -> Any:
    """Counts the loss scale as bad where it is too small to excuse an overflow."""
    collapsed = _scaler_overflow(context, counts)[1] & ~rules.scale_can_fall(context.scale)
    return jnp.where(collapsed & _has_role(context.layout, {Role.SCALE})[:, None], 1, counts)


def _read(
    gate: UpdatePlan,
    context: GateContext,
    counts: Any,
    loss: Any,
    has_loss: Any,
    norm: Any,
    limit: float,
) -> DecisionInput:
    bad = counts.any(axis=1)

    def among(roles: Any) -> Any:
        return (bad & _has_role(context.layout, roles)).any()

    scaler_overflow, nothing_else = _scaler_overflow(context, counts)
    return DecisionInput(
        loss.astype(jnp.float32),
        has_loss,
        norm.astype(jnp.float32),
        nonfinite=bad.any(),
        overflow=~(norm <= limit),
        unfixable=among(UNFIXABLE) | scaler_overflow,
        fatal=among(FATAL),
        clipped=bool(gate.given.unclipped),
        excused=nothing_else & rules.scale_can_fall(context.scale),
    )


def _outcome(verdict: Verdict, given: DecisionInput, bad_lanes: Any, lr_scale: Any) -> Outcome:
    # The lanes of a `vmap` are separate runs: where some are to blame, the others go on.
    spared = (verdict.kind > decision.HEALTHY) & bad_lanes.any() & ~bad_lanes
    keep = verdict.apply | spared
    return Outcome(keep & ~given.excused, keep, verdict.sanitize, lr_scale)
