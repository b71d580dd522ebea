"""Clipping by a norm that cannot overflow."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nanguard.backends.jax._leaves import is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._versions import optimization_barrier
from nanguard.core.rules import check_max_norm

# Each clipped gradient that is alive, by its id, to what it was before.
_unclipped: dict[int, Any] = {}


def clip_by_global_norm(grads: Any, max_norm: Any) -> tuple[Any, jax.Array]:
    """Scales a tree of gradients down to a norm of `max_norm`; returns them and their old norm.

    The norm covers the finite elements, so a NaN stays where it is and spoils nothing else. It is
    Inf only if its own value is beyond its dtype, and the clipping is right even then.
    """
    check_max_norm(max_norm)
    leaves, structure = jax.tree.flatten(grads)
    places = [at for at, leaf in enumerate(leaves) if is_inexact(leaf)]
    if not places:
        return grads, jnp.zeros(())
    clipped, norm = _clip([leaves[at] for at in places], max_norm)
    for at, new in zip(places, clipped, strict=True):
        _unclipped[id(new)] = leaves[at]
        weakref.finalize(new, _unclipped.pop, id(new), None)
        leaves[at] = new
    return jax.tree.unflatten(structure, leaves), norm


def before_clipping(gradients: Sequence[Any]) -> list[Any]:
    """What these gradients were before `clip_by_global_norm`; nothing if it did not make them."""
    found = [_unclipped.get(id(each)) for each in gradients]
    return [] if any(each is None for each in found) else found


@jax.jit
def _clip(gradients: list[Any], max_norm: Any) -> tuple[list[Any], Any]:
    unit, ratio = measure.finite_norm(gradients)
    over = unit * ratio > max_norm
    # The factor itself can be too small for the dtype, and XLA would multiply its parts out.
    root = jnp.where(over, jnp.sqrt(max_norm / ratio) / jnp.sqrt(unit), 1)
    halfway = optimization_barrier([each * root for each in gradients])
    pairs = zip(halfway, gradients, strict=True)
    return [(half * root).astype(each.dtype) for half, each in pairs], unit * ratio
