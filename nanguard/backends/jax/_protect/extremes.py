"""Tries a large update on three numbers, since checking all of it would cost as much as making it.

An update that works element by element is at its worst for gradients of 0 and of the whole norm,
with empty state. Those show a bad rate, a zero epsilon and an overflow.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Node, Slot, Values
from nanguard.backends.jax._compile.plan import UpdatePlan
from nanguard.backends.jax._protect import measure


def try_extremes(gate: UpdatePlan, values: Values, norm: Any) -> Values:
    """Three stand-in elements for each array that the gate's deferred nodes take or make."""
    tried, stored = Values(), {*gate.given.old_state, *gate.given.params}

    def extreme(slot: Slot) -> Any:
        if slot in stored:
            return 0
        if slot.maker is not None and slot.maker.kind == markers.ENTER:
            return norm
        return jnp.sqrt(measure.sum_of_squares(values[slot]))

    for node in gate.deferred:
        for slot in node.ins:
            if slot.shape and slot not in tried:
                tried[slot] = (jnp.array([0, 1, -1]) * extreme(slot)).astype(slot.aval.dtype)
        tried[node.outs[0]] = _bind(node, [tried[s] if s.shape else values[s] for s in node.ins])
    return tried


def _bind(node: Node, operands: list[Any]) -> Any:
    if node.op == "broadcast_in_dim":
        return jnp.broadcast_to(operands[0], (3,))
    axes = frozenset().union(*(_versions.varying_axes(jax.typeof(each)) for each in operands))
    operands = [_versions.vary(each, axes) for each in operands]
    return node.eqn.primitive.bind(*operands, **node.unsharded_params)
