"""One optimizer's step in the graph: measure it, decide, and write the journal."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from nanguard.backends.jax import _markers, _measure, _probe
from nanguard.backends.jax._graph import Slot, Values
from nanguard.backends.jax._plan import Gate
from nanguard.core import decision, journal
from nanguard.core.decision import DecisionInput, Verdict
from nanguard.core.journal import Journal, Layout
from nanguard.core.measurements import FATAL, UNFIXABLE, Role
from nanguard.core.ops import Ops
from nanguard.core.policy import Policy

OPS = Ops(jnp.where, jnp.logical_not, jnp.maximum, jnp.sqrt)
_ARRAY_OPS = journal.ArrayOps(
    functools.partial(_measure.vector, dtype=jnp.float32),
    functools.partial(_measure.vector, dtype=jnp.int32),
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


class Setting(NamedTuple):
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


def watched(gate: Gate) -> Iterator[tuple[Role, str, Slot, Slot | None]]:
    """What a gate counts besides the loss and the gradients: role, name, tensor, its old value."""
    given, names = gate.given, gate.tag.update_names
    for name, old, new in gate.buffers:
        yield Role.BUFFER, name, new, old
    for name, new, old in zip(gate.tag.state_names, given.new_state, given.old_state, strict=True):
        if "hyperparams" in name and _markers.is_inexact(new.aval):
            yield Role.RATE, name.rpartition(".")[2], new, None
        elif _markers.is_inexact(new.aval) and (gate.tag.bare or len(new.shape) > gate.lanes):
            # An optimizer's scalars can be Inf by design, as in a line search.
            yield Role.RESULT, name, new, old
    if not gate.tag.bare:
        for at, update in enumerate(given.updates):
            yield Role.RESULT, names[at], update, given.params[at] if given.params else None
    for name, weight in zip(names, given.params, strict=False):
        yield Role.WEIGHT, name, weight, None


def prepare(gradients: list[Any], policy: Policy, setting: Setting) -> list[Any]:
    """The gradients that the optimizer gets: sanitized, or clipped at a spike."""
    limit, devices = _measure.limit_for(gradients), setting.devices
    if policy.action == "sanitize":
        gradients = [jnp.where(jnp.abs(_measure.widen(g)) <= limit, g, 0) for g in gradients]
    squares = sum(map(_measure.sum_of_squares, gradients))
    squares, total, count = devices.mean(jnp.stack([squares, *setting.loss]))
    norm, factor = jnp.sqrt(squares), 1.0
    if policy.spike == "clip":
        loss = total / jnp.maximum(count, 1)
        bad = ~jnp.isfinite(loss + norm)
        reading = DecisionInput(
            loss.astype(jnp.float32), count > 0, norm.astype(jnp.float32), bad, False
        )
        factor = decision.decide(OPS, policy, _state(setting.journal), reading)[1].scale
    if policy.action == "sanitize":
        factor = jnp.where(norm <= limit, factor, 0.0)
    return [(each * factor).astype(each.dtype) for each in gradients]


def judge(gate: Gate, values: Values, setting: Setting) -> tuple[Journal, Outcome]:
    policy, devices = gate.tag.station.policy, setting.devices
    limit = _measure.limit_for(values.of(gate.given.gradients))
    squares = _squares(gate, values, setting.scale > 0)
    doubt = _doubts(gate, values, jnp.sqrt(squares.sum()))
    # The only collective of a healthy step.
    pooled = devices.mean(jnp.concatenate([squares, setting.loss, doubt[None]]))
    norms, norm = jnp.sqrt(pooled[:-3]), jnp.sqrt(pooled[:-3].sum())
    loss, has_loss = pooled[-3] / jnp.maximum(pooled[-2], 1), pooled[-2] > 0
    suspect = setting.verify | (pooled[-1] > 0) | ~jnp.isfinite(loss) | ~(norm <= limit)

    def conclude(counts: Any, origin: Any, bad_lanes: Any) -> tuple[Journal, Outcome]:
        before, noted = _state(setting.journal), norms.astype(jnp.float32)
        reading = _read(gate, setting, counts, loss, has_loss, norm, limit)
        state, verdict = decision.decide(OPS, policy, before, reading)
        written = journal.write(
            OPS, _ARRAY_OPS, setting.journal, state, reading, verdict, noted, counts.ravel(), origin
        )
        return written, _outcome(verdict, reading, bad_lanes, before.lr_scale)

    # Deciding inside the branches keeps XLA from copying the decision into each of its users.
    lanes = gate.given.gradients[0].shape[: gate.lanes]
    nothing = np.zeros((len(setting.layout.slots), 3), np.int32)
    return lax.cond(
        suspect,
        lambda: conclude(*_examine(gate, values, setting, loss, ~(norm <= limit))),
        lambda: conclude(nothing, 0, np.zeros(lanes, bool)),
    )


def _state(written: Journal) -> decision.State:
    return decision.unflatten(list(written.state))


def _squares(gate: Gate, values: Values, scaled: Any) -> Any:
    """Each gradient's sum of squares, before or after the user's scaling, whichever is worse."""
    measured = functools.cache(lambda slot: _measure.sum_of_squares(values[slot]))
    pairs = zip(gate.unclipped, gate.given.unclipped or gate.given.gradients, strict=True)
    before, after = (jnp.stack(list(map(measured, side))) for side in zip(*pairs, strict=True))
    # A loss scale is no part of the norm: each doubling would look like a spike.
    return jnp.where(scaled & jnp.isfinite(before), after, jnp.maximum(before, after))


def _doubts(gate: Gate, values: Values, norm: Any) -> Any:
    """Whether anything but the loss and the gradients calls for a closer look."""
    flags, tried = [jnp.array(False)], _probe.try_extremes(gate, values, norm)
    for role, _, new, old in watched(gate):
        if new in tried and new not in values:
            flags.append(_measure.spoiled(tried[new]).any())
        elif role is not Role.WEIGHT:
            flags.append(_spoiled(gate, values, role, new, old)[1].any())
    return jnp.stack(flags).any()


def _spoiled(
    gate: Gate, values: Values, role: Role, slot: Slot, old: Slot | None
) -> tuple[Any, Any]:
    """A watched tensor, and which of its elements are at fault."""
    new, before = values[slot], None if old is None else values[old]
    if role in (Role.WEIGHT, Role.RATE):
        return new, jnp.isnan(new)  # Inf can be deliberate: a forbidden transition, no clipping
    if before is not None and old in gate.given.params and slot in gate.given.updates:
        new = (before + new).astype(before.dtype)
    return new, _measure.spoiled(new, before)


def _examine(gate: Gate, values: Values, setting: Setting, loss: Any, overflow: Any) -> Any:
    """Counts the bad elements of everything, and finds the device and the lanes at fault."""
    values, devices = Values(values).evaluate(gate.deferred), setting.devices
    gradients = list(_worst_gradients(gate, values))
    others = {(r, name): _spoiled(gate, values, r, new, old) for r, name, new, old in watched(gate)}
    absent = (jnp.float32(0), False)
    found = [(each, _measure.spoiled(each)) for each in (loss, *gradients)]
    found += [others.get(slot, absent) for slot in setting.layout.others]
    counts = jnp.stack([number for each in found for number in _measure.count(*each)])
    counts = devices.largest(counts.reshape(-1, 3))

    if gate.tag.station.policy.action != "sanitize":
        # A bad gradient spoils the update as a matter of course, which is not worth a mention.
        explained = counts[: 1 + len(gradients)].any() | (overflow & (not gate.given.unclipped))
        effects = _has_role(setting.layout, {Role.RESULT})[:, None]
        counts = jnp.where(explained & effects, 0, counts)

    bad_lanes, limit = jnp.array(False), _measure.limit_for(gradients)
    if gate.lanes:
        masks = [~(jnp.abs(_measure.widen(each)) <= limit) for each in gradients]
        masks += [bad for _, bad in others.values()]
        lanes = gradients[0].shape[: gate.lanes]
        rows = [each.reshape(*lanes, -1) for each in masks if each.shape[: gate.lanes] == lanes]
        bad_lanes = jnp.stack([each.any(axis=-1) for each in rows]).any(axis=0)
        bad_lanes = devices.largest(bad_lanes.astype(jnp.int32)) > 0
    return counts, _origin(gate, values, setting, limit), bad_lanes


def _worst_gradients(gate: Gate, values: Values) -> Iterator[Any]:
    """As the optimizer got them, but with the NaN and Inf that clipping may have hidden."""
    for first, last in zip(gate.unclipped, gate.given.gradients, strict=True):
        before, after = values[first], values[last]
        yield after if first is last else jnp.where(jnp.isfinite(before), after, before)


def _has_role(layout: Layout, roles: Collection[Role]) -> np.ndarray:
    return np.array([role in roles for role, _ in layout.slots])


def _origin(gate: Gate, values: Values, setting: Setting, limit: float) -> Any:
    """The first device at fault, by the first sign that has not spread to all of them."""
    devices = setting.devices
    if not devices.axes:
        return jnp.int32(0)

    def any_spoiled(pairs: Any) -> Any:
        return jnp.any(jnp.array([_measure.spoiled(*values.of(each)).any() for each in pairs]))

    signs = jnp.stack(
        [
            ~(jnp.sqrt(sum(map(_measure.sum_of_squares, values.of(gate.local)))) <= limit),
            ~jnp.isfinite(setting.loss[0]),
            any_spoiled((new, old) for _, old, new in gate.buffers),
            any_spoiled(zip(gate.data)),
        ]
    )
    first = -devices.largest(-jnp.where(signs, devices.rank, _NOBODY))
    telling = (first < _NOBODY) & (devices.largest((~signs).astype(jnp.int32)) > 0)
    return jnp.select(list(telling), list(first), 0).astype(jnp.int32)


def _read(
    gate: Gate, setting: Setting, counts: Any, loss: Any, has_loss: Any, norm: Any, limit: float
) -> DecisionInput:
    bad = counts.any(axis=1)

    def among(roles: Any) -> Any:
        return (bad & _has_role(setting.layout, roles)).any()

    scaled = among({Role.GRADIENT}) & (setting.scale > 1)
    return DecisionInput(
        loss.astype(jnp.float32),
        has_loss,
        norm.astype(jnp.float32),
        nonfinite=bad.any(),
        overflow=~(norm <= limit),
        unfixable=among(UNFIXABLE),
        fatal=among(FATAL),
        clipped=bool(gate.given.unclipped),
        excused=scaled & ~among({Role.LOSS, Role.BUFFER, Role.WEIGHT}),
    )


def _outcome(verdict: Verdict, reading: DecisionInput, bad_lanes: Any, lr_scale: Any) -> Outcome:
    # The lanes of a `vmap` are separate runs: where some are to blame, the others go on.
    spared = (verdict.kind > decision.HEALTHY) & bad_lanes.any() & ~bad_lanes
    keep = verdict.apply | spared
    return Outcome(keep & ~reading.excused, keep, verdict.sanitize, lr_scale)
