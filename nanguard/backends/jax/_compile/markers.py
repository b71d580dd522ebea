"""Marks the parts of a training step in its jaxpr, for the rewriter and the recorder to find.

A marker computes nothing and carries no state, so JAX may cache and transform the trace freely.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nanguard.backends.jax._leaves import Shapes, named_leaves
from nanguard.backends.jax._protect.update import select

# These only show their operands. The tags of the first three are described by `show_*` below.
LOSS, SCALE, PARAMETERS, GRADIENTS = "loss", "scale", "parameters", "gradients"
# These stand before and after an optimizer's update, and return what it takes and gives.
# After the gradients, ENTER may take what they were before `clip_by_global_norm`.
ENTER, LEAVE = "enter", "leave"
OPTIMIZER = "optimizer"  # `markers_of` gives this beside a LEAVE that is not tentative
CHECK = "check"  # and this for a callback in a branch, which may raise, as `error_if` does
# A function that holds one of these is compiled again.
ACTIVE = frozenset({LOSS, ENTER, LEAVE})


marker = Primitive("nanguard")
marker.multiple_results = True


def mark(kind: str, tag: Any, operands: Sequence[Any]) -> list[Any]:
    return marker.bind(*operands, kind=kind, tag=tag, lanes=0)


def show_loss(loss: Any, shapes: Shapes | None = None) -> None:
    """`shapes` are those of the gradients that this loss gives; None stands for any."""
    mark(LOSS, shapes, [loss])


def show_scale(scale: Any) -> None:
    """Says that the coming gradients were taken under a loss scale, and may overflow by design."""
    mark(SCALE, None, [scale])


def show_parameters(params: Any) -> None:
    names, leaves = named_leaves(params)
    mark(PARAMETERS, tuple(names), leaves)


def passed_on(operands: Sequence[Any], kind: str, tag: Any) -> list[Any]:
    """The operands that a marker returns."""
    return list(operands[: sum(tag.sizes[:2]) if kind in (ENTER, LEAVE) else 0])


def withhold_if_bad(*flat: Any, kind: str, tag: Any, lanes: int) -> list[Any]:
    """Skips a bad update where no host takes part, as in an exported function."""
    if kind != LEAVE or tag.tentative or tag.optimizer.policy.action == "warn":
        return passed_on(flat, kind, tag)
    given = tag.split(flat)
    good = jnp.array(True)
    for each in (*given.gradients, *given.updates):
        good &= jnp.isfinite(each).all(axis=range(lanes, each.ndim))
    return select(good, given.updates, given.new_state, given.old_state)


@marker.def_abstract_eval
def _abstract(*avals: Any, kind: str, tag: Any, lanes: int) -> list[Any]:
    return passed_on(avals, kind, tag)


def _differentiate(primals: Any, tangents: Any, *, kind: str, tag: Any, lanes: int) -> Any:
    # An update that is itself differentiated, as in meta-learning, is part of an outer loss.
    return passed_on(primals, kind, tag), passed_on(tangents, kind, tag)


def _batch(axis: Any, operands: Any, dims: Any, *, kind: str, tag: Any, lanes: int) -> Any:
    batched = kind in (ENTER, LEAVE, LOSS) and any(dim is not None for dim in dims)
    if batched:
        front = functools.partial(batching.bdim_at_front, size=axis.size)
        operands = [front(each, dim) for each, dim in zip(operands, dims, strict=True)]
    results = marker.bind(*operands, kind=kind, tag=tag, lanes=lanes + batched)
    return results, [0 if batched else None] * len(results)


ad.primitive_jvps[marker] = _differentiate
batching.fancy_primitive_batchers[marker] = _batch
mlir.register_lowering(marker, mlir.lower_fun(withhold_if_bad, multiple_results=True))
