"""Applies an update, or withholds it and puts the step's state back."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.graph import Node, Slot, Values
from nanguard.backends.jax._compile.pairs import CARRY, CLOCK, Pair
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.gate import Outcome
from nanguard.backends.jax._protect.update import choose, select


def commit(
    gate: UpdatePlan, values: Values, outcome: Outcome, old_of: Mapping[Slot, Slot], in_place: bool
) -> list[Slot]:
    """Defines the gate's results and its tail. Returns those that need no more putting back.

    `old_of` has the step's results that a skip takes from its arguments.
    """
    if not gate.deferred:
        updates, state = _proposal(gate, values, outcome)
        olds = values.of(gate.given.old_state)
        values.put(gate.results, select(outcome.apply, updates, state, olds))
        return gate.results
    given, defined = gate.given, gate.used

    def approved() -> list[Any]:
        inside = Values(values).evaluate(gate.deferred)
        updates, state = _proposal(gate, inside, outcome)
        return inside.put(gate.results, [*updates, *state]).evaluate(gate.tail).of(defined)

    def withheld() -> list[Any]:
        inside, wanted = Values(values), {slot for slot in defined if slot not in old_of}
        for node in reversed(gate.tail):
            wanted.update(node.ins if node.outs[0] in wanted else ())
        olds = [None] * len(given.updates) + values.of(given.old_state)
        for slot, old in zip(gate.results, olds, strict=True):
            if slot in wanted:
                inside[slot] = _typed_as(_no_change(slot.aval) if old is None else old, slot)
        inside.evaluate(node for node in gate.tail if node.outs[0] in wanted)
        return [_typed_as(inside[old_of.get(slot, slot)], slot) for slot in defined]

    # XLA would copy the state first: for a selection if it is updated in place, else for a branch.
    if in_place:
        values.put(defined, lax.cond(outcome.apply, approved, withheld))
    else:
        values.put(defined, map(choose, itertools.repeat(outcome.apply), approved(), withheld()))
    return defined


def _no_change(aval: Any) -> Any:
    split = _versions.is_split_by_type(aval)
    return lax.full(aval.shape, -0.0, aval.dtype, sharding=aval.sharding if split else None)


def put_back(pair: Pair, old: Any, new: Any, outcomes: Mapping[Node, Outcome]) -> Any:
    """An optimizer's own state follows its decision, and the rest follows that of any."""
    for owner, outcome in outcomes.items():
        if pair.owner not in (None, owner):
            continue
        keep = outcome.keep
        if pair.role == CLOCK:
            # Put back, it may bring the same batch for ever. Code that does not know of the guard
            # may also count on one step for each call.
            keep = keep | outcome.repeated | owner.params["tag"].optimizer.supervisor.automatic
        elif pair.owner is None and is_inexact(new):
            sound = ~measure.spoiled(new, old).any()
            keep = keep | sound if pair.role == CARRY else keep
            keep &= sound | ~outcome.sanitize
        new = choose(keep, new, old)
    return new


def _proposal(gate: UpdatePlan, values: Values, outcome: Outcome) -> tuple[list[Any], list[Any]]:
    """The updates and the new state. Scaling those, not the rate, leaves a schedule no say."""
    given, scale = gate.given, outcome.lr_scale
    updates, state = values.of(given.updates), values.of(given.new_state)
    if not gate.tag.optimizer.policy.rollbacks:
        return updates, state
    if updates:
        return [(each * scale).astype(each.dtype) for each in updates], state
    # A hand-written update shows only the old weights and the new.
    for at, (slot, new) in enumerate(zip(given.old_state, state, strict=True)):
        if slot in given.params:
            old = values[slot]
            nearer = (old + scale * (new - old)).astype(new.dtype)
            state[at] = jnp.where((scale < 1) & jnp.isfinite(old), nearer, new)
    return updates, state


def _typed_as(value: Any, slot: Slot) -> Any:
    if jax.typeof(value).dtype != slot.aval.dtype:
        value = jnp.astype(value, slot.aval.dtype)
    axes = _versions.varying_axes(slot.aval)
    return _versions.vary(value, axes) if axes else value
