"""Applies an update, or withholds it and puts the step's state back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.graph import Node, Slot, Values
from nanguard.backends.jax._compile.pairs import CARRY, Pair
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.gate import Outcome
from nanguard.backends.jax._protect.update import choose, select


def by_selection(gate: UpdatePlan, values: Values, outcome: Outcome) -> list[Slot]:
    """Defines the gate's results and its tail. Returns those that need no more putting back."""
    old_of = dict(zip(gate.given.new_state, gate.given.old_state, strict=True))
    for node in gate.deferred:
        values.evaluate([node])
        # If the update reads the state as it will be stored, XLA need not compute that twice.
        if (slot := node.outs[0]) in old_of:
            values[slot] = choose(outcome.apply, values[slot], values[old_of[slot]])
    updates, state = _proposal(gate, values, outcome)
    chosen = select(outcome.apply, updates, state, values.of(gate.given.old_state))
    results = zip(gate.given.new_state, chosen[len(updates) :], strict=True)
    state = [
        values[slot] if updates and slot.maker in gate.deferred else new for slot, new in results
    ]
    values.put(gate.results, [*chosen[: len(updates)], *state]).evaluate(gate.tail)
    return gate.results


def by_branching(
    gate: UpdatePlan, values: Values, outcome: Outcome, old_of: Mapping[Slot, Slot]
) -> list[Slot]:
    """The same for state that is updated in place, which a selection would have XLA copy first."""
    given, defined = gate.given, [*gate.results, *(node.outs[0] for node in gate.tail)]

    def approved() -> list[Any]:
        inside = Values(values).evaluate(gate.deferred)
        updates, state = _proposal(gate, inside, outcome)
        return inside.put(gate.results, [*updates, *state]).evaluate(gate.tail).of(defined)

    def withheld() -> list[Any]:
        avals = [slot.aval for slot in given.updates]
        zeros = [lax.full(a.shape, -0.0, a.dtype, sharding=a.sharding) for a in avals]
        results = map(_typed_as, [*zeros, *values.of(given.old_state)], gate.results)
        inside = Values(values).put(gate.results, results).evaluate(gate.tail)
        return [_typed_as(inside[old_of.get(slot, slot)], slot) for slot in defined]

    # JAX drops the results that nothing uses, such as the updates themselves.
    values.put(defined, lax.cond(outcome.apply, approved, withheld))
    return defined


def put_back(pair: Pair, old: Any, new: Any, outcomes: Mapping[Node, Outcome]) -> Any:
    """An optimizer's own state follows its decision, and the rest follows that of any."""
    for owner, outcome in outcomes.items():
        if pair.owner not in (None, owner):
            continue
        keep = outcome.keep
        if pair.owner is None and is_inexact(new):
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
    return _versions.vary(value, _versions.varying_axes(slot.aval))
