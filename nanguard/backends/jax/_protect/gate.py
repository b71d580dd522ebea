"""Measures one optimizer's update in the graph, decides on it, and writes the journal."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Container
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard.backends.jax._compile.graph import Values
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.suspects import Groups, at_fault
from nanguard.core import decision, journal, rules
from nanguard.core.decision import DecisionInput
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
_FLAGS = ("nonfinite", "unfixable", "fatal", "excused")  # of `DecisionInput`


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
    repeated: Any  # the step before was bad too
    notes: Any  # the two flags of `ProtectedOptimizer.take_note`


class _Findings(NamedTuple):
    counts: Any  # a row for each slot of the layout
    flags: Any  # as bits: `_FLAGS`, and whether the gradients hold NaN that the update drops
    origin: Any
    lanes: Any  # those at fault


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
    policy, devices, groups = gate.tag.optimizer.policy, context.devices, Groups(gate)
    limit = measure.limit_for(values.of(gate.given.gradients))
    squares = _squares(gate, groups, values, context.scale > 0)
    sums = _sums(squares)
    doubt = groups.doubt(values, jnp.sqrt(sums[0]))
    removed = jnp.isnan(sum(map(measure.sum_of_squares, values.of(gate.cleaned))))
    total, losses = context.loss
    if devices.axes:  # The only collective of a healthy step.
        rest = jnp.stack([total, losses, doubt, removed])
        pooled = devices.mean(jnp.concatenate([squares, rest]))
        squares, (total, losses, doubt, removed) = pooled[:-4], pooled[-4:]
        sums = _sums(squares)
    loss, has_loss = total / jnp.maximum(losses, 1), losses > 0
    sound = jnp.isfinite(loss) & (jnp.sqrt(sums[0]) <= limit)

    def conclude(found: _Findings) -> tuple[Journal, Outcome]:
        *flags, replaced = (found.flags & (1 << at) > 0 for at in range(len(_FLAGS) + 1))
        before, norm = _state(context.journal), jnp.sqrt(jnp.where(replaced, sums[1], sums[0]))
        given = DecisionInput(
            loss.astype(jnp.float32),
            has_loss,
            norm.astype(jnp.float32),
            overflow=~(norm <= limit),
            clipped=bool(gate.given.unclipped),
            **dict(zip(_FLAGS, flags, strict=True)),
        )
        state, verdict = decision.decide(OPS, policy, before, given)
        norms = jnp.sqrt(jnp.where(replaced & jnp.isnan(squares), 0, squares))
        norms, counts = norms.astype(jnp.float32), found.counts.ravel()
        written = journal.write(
            OPS, _ARRAY_OPS, context.journal, state, given, verdict, norms, counts, found.origin
        )
        # The lanes of a `vmap` are separate runs: where some are to blame, the others go on.
        spared = (verdict.kind > decision.HEALTHY) & found.lanes.any() & ~found.lanes
        keep = verdict.apply | spared
        replaced |= (removed > 0) & verdict.apply
        notes = jnp.stack([spared.any() & ~verdict.apply, replaced])
        apply, repeated = measure.computed_once(keep & ~given.excused), before.streak > 0
        return written, Outcome(apply, keep, verdict.sanitize, before.lr_scale, repeated, notes)

    lanes = gate.given.gradients[0].shape[: gate.lanes]
    nothing = _Findings(
        np.zeros((len(context.layout.slots), 3), np.int32),
        np.int32(0),
        np.int32(0),
        np.zeros(lanes, bool),
    )
    found = lax.cond(
        context.verify | (doubt > 0) | ~sound,
        lambda: _examine(gate, groups, values, context, loss, sums),
        lambda: nothing,
    )
    return conclude(found)


def _state(written: Journal) -> decision.State:
    return decision.unflatten(list(written.state))


def _sums(squares: Any) -> Any:
    """Of all squares, and of those that are not NaN."""
    return measure.fold([squares, jnp.where(jnp.isnan(squares), 0, squares)], lax.add)


def _squares(gate: UpdatePlan, groups: Groups, values: Values, scaled: Any) -> Any:
    """Each gradient's sum of squares, before or after the user's scaling, whichever is worse."""
    applied = list(gate.given.unclipped or gate.given.gradients)
    after = groups.squares(values, applied)
    if applied == gate.unclipped:
        return after
    before = groups.squares(values, gate.unclipped)
    # A loss scale is no part of the norm: each doubling would look like a spike.
    return jnp.where(scaled & jnp.isfinite(before), after, jnp.maximum(before, after))


def _examine(
    gate: UpdatePlan, groups: Groups, values: Values, context: GateContext, loss: Any, sums: Any
) -> _Findings:
    """Counts the bad elements of everything, and finds the device and the lanes at fault."""
    layout, limit = context.layout, measure.limit_for(values.of(gate.given.gradients))
    gradients = len(gate.given.gradients)
    rows = [
        measure.count(measure.kinds(loss, ~jnp.isfinite(loss)))[None],
        groups.count(values),
        np.zeros((1, 3), np.int32),  # for the slots of the optimizer's other gates
    ]
    places = {suspect[:2]: 1 + at for at, suspect in enumerate(groups.suspects)}
    order = [*range(1 + gradients), *(places.get(slot, -1) for slot in layout.others)]
    counts = context.devices.largest(jnp.concatenate(rows)[np.array(order)])

    # A bit for each role lets one reduction find those with NaN, and those with Inf.
    bits = {role: 1 << at for at, role in enumerate(Role)}
    own = np.array([bits[role] for role, _ in layout.slots], np.int32)
    kinds = counts[:, 0], counts[:, 1] | counts[:, 2]
    nans, infs = measure.fold([jnp.where(each > 0, own, 0) for each in kinds], lax.bitwise_or)
    bad = {role: (nans | infs) & bit > 0 for role, bit in bits.items()}

    def among(chosen: Container[Role]) -> Any:
        return functools.reduce(jnp.logical_or, (bad[role] for role in Role if role in chosen))

    replaced = ((nans | infs) == bits[Role.GRADIENT]) & (infs == 0)
    replaced &= gate.tag.may_replace_nan & (context.scale == 0)
    bad[Role.GRADIENT] &= ~replaced
    if gate.tag.optimizer.policy.action != "sanitize":
        # A bad gradient spoils the update as a matter of course, which is not worth a mention.
        norm = jnp.sqrt(jnp.where(replaced, sums[1], sums[0]))
        overflow = ~(norm <= limit) & (not gate.given.unclipped)
        bad[Role.RESULT] &= ~(among({Role.LOSS, Role.GRADIENT}) | overflow)

    # Gradients overflow by design under a loss scale, for as long as that can fall.
    scaler_overflow = bad[Role.GRADIENT] & (context.scale > 0)
    nothing_else = scaler_overflow & ~among({Role.LOSS, Role.BUFFER, Role.WEIGHT})
    excused = nothing_else & rules.scale_can_fall(context.scale)
    bad[Role.SCALE] = nothing_else & ~excused
    counts = jnp.where(_has_role(layout, {Role.SCALE})[:, None], 1, counts)
    for role in (Role.GRADIENT, Role.RESULT, Role.SCALE):
        counts = jnp.where(_has_role(layout, {role})[:, None] & ~bad[role], 0, counts)

    lanes = _bad_lanes(gate, groups, values, context.devices, limit)
    # Dead weights in some lanes are no reason to end the others.
    fatal = among(FATAL) & (lanes.all() | ~lanes.any())
    flags = [among(set(Role)), among(UNFIXABLE) | scaler_overflow, fatal, excused, replaced]
    packed = sum(each.astype(jnp.int32) << at for at, each in enumerate(flags))
    return _Findings(counts, packed, _origin(gate, values, context, limit), lanes)


def _bad_lanes(
    gate: UpdatePlan, groups: Groups, values: Values, devices: Devices, limit: float
) -> Any:
    if not gate.lanes:
        return np.False_
    lanes = gate.given.gradients[0].shape[: gate.lanes]

    def by_lane(arrays: list[Any]) -> list[Any]:
        return [each.reshape(*lanes, -1) for each in arrays if each.shape[: gate.lanes] == lanes]

    gradients = by_lane([measure.widen(each) for each in values.of(gate.unclipped)])
    # Where the lanes overflow together, at least one has more than its share.
    share = limit / math.sqrt(math.prod(lanes))
    bad = ~(jnp.sqrt(sum(jnp.square(each).sum(axis=-1) for each in gradients)) <= share)
    masks = [at_fault(each, values)[1] for each in groups.suspects]
    masks += [measure.spoiled(each) for each in values.of(gate.losses)]
    bad |= jnp.stack([each.any(axis=-1) for each in by_lane(masks)]).any(axis=0)
    return devices.largest(bad.astype(jnp.int32)) > 0


def _has_role(layout: Layout, roles: Collection[Role]) -> np.ndarray:
    return np.array([role in roles for role, _ in layout.slots])


def _origin(gate: UpdatePlan, values: Values, context: GateContext, limit: float) -> Any:
    """The first device at fault, by the first sign that has not spread to all of them."""
    devices = context.devices
    if not devices.axes:
        return jnp.int32(0)

    def any_spoiled(pairs: Any) -> Any:
        # JAX 0.11.2 crashes on an empty constant in a `shard_map`.
        return jnp.array([False, *(measure.spoiled(*values.of(p)).any() for p in pairs)]).any()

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
