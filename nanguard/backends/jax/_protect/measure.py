"""The reductions that a gate runs in the graph.

XLA's CPU backend takes about as long to compile any one kernel, however small, so these keep the
number of distinct kernels low.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._versions import is_split_by_type, optimization_barrier, typeof
from nanguard.core import rules

# XLA sums this many elements in one kernel. For more it builds a tree, with a kernel a level.
BLOCK = 32


def widen(array: Any) -> Any:
    """As real numbers of at least 32 bits."""
    if isinstance(array, jax.core.Tracer) and array.dtype == np.float32:
        return array  # This is asked for each gradient of a step that is being compiled.
    array = jnp.abs(array) if jnp.iscomplexobj(array) else jnp.asarray(array)
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def vector(scalars: Sequence[Any], dtype: Any) -> Any:
    """`jnp.stack` for scalars that share their work, which XLA would compile once for each."""
    result = jnp.zeros(len(scalars), dtype)
    for at, each in enumerate(scalars):
        result = jnp.where(jnp.arange(len(scalars)) == at, jnp.astype(each, dtype), result)
    return result


def limit_for(gradients: Iterable[Any]) -> float:
    return rules.norm_limit(all(jnp.finfo(each.dtype).bits == 64 for each in gradients))


def sum_of_squares(array: Any) -> Any:
    """NaN or Inf if any element is, or if they are too large: the one pass of a healthy step."""
    array = widen(array)
    if jax.default_backend() == "cpu" and not is_split_by_type(typeof(array)):
        # XLA's CPU backend would write the squares to memory before it summed them.
        # It does so too if it can share them with the optimizer's own.
        array, axes = optimization_barrier(array), tuple(range(array.ndim))
        return jax.lax.dot_general(array, array, ((axes, axes), ((), ())))
    return jnp.sum(array * array)


def fold(arrays: Sequence[Any], combine: Callable[[Any, Any], Any], axes: Any = None) -> Any:
    """Reduces arrays of one shape from 0. For two or more that is one kernel, and no tree."""
    zeros = tuple(np.zeros((), each.dtype) for each in arrays)
    axes = range(arrays[0].ndim) if axes is None else axes
    return jax.lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(combine, a, b)), axes)


def any_of(masks: Iterable[Any]) -> Any:
    by_shape: dict[tuple[int, ...], Any] = {}
    for mask in masks:
        by_shape[mask.shape] = by_shape[mask.shape] | mask if mask.shape in by_shape else mask
    found = [fold([each.astype(jnp.int32)] * 2, jax.lax.max) for each in by_shape.values()]
    return functools.reduce(jnp.logical_or, (one + other > 0 for one, other in found), np.False_)


def computed_once(flag: Any) -> Any:
    """XLA repeats cheap operations in every kernel that uses their result, but not a root."""
    return jnp.sqrt(flag.astype(jnp.float32)) > 0


def padded(size: int) -> int:
    return size + -size % BLOCK


def end_to_end(arrays: Sequence[Any]) -> Any:
    """One vector, in which zeros fill each array up to whole blocks."""
    parts = []
    for each in arrays:
        size = math.prod(np.shape(each))
        parts.append(each if np.ndim(each) == 1 else jax.lax.reshape(each, (size,)))
        if size % BLOCK:
            parts.append(np.zeros(-size % BLOCK, typeof(each).dtype))
    return jax.lax.concatenate(parts, 0)


def without_padding(mask: Any, sizes: Sequence[int]) -> Any:
    """A mask over the result of `end_to_end`, false between the arrays."""
    if not any(size % BLOCK for size in sizes):
        return mask
    used = np.concatenate([np.minimum(np.arange(size, 0, -BLOCK), BLOCK) for size in sizes])
    return mask & (jnp.arange(BLOCK, dtype=jnp.int8) < used.astype(np.int8)[:, None]).ravel()


def finite_norm(arrays: Sequence[Any]) -> tuple[Any, Any]:
    """The norm of the finite elements as (largest, norm / largest), which cannot overflow."""
    sizes = [jnp.abs(widen(each)) for each in arrays]
    sizes = [jnp.where(jnp.isfinite(each), each, 0) for each in sizes]
    largest = jnp.max(jnp.stack([jnp.max(each, initial=0) for each in sizes]))
    # XLA divides by multiplying with the reciprocal, which must not be too small to represent.
    kind = jnp.finfo(largest.dtype)
    unit = jnp.clip(largest, kind.tiny, 1 / kind.tiny / 2)
    return unit, jnp.sqrt(sum(jnp.sum(jnp.square(each / unit)) for each in sizes))


def spoiled(new: Any, old: Any = None) -> Any:
    """Which elements are non-finite; given `old`, which have become so."""
    bad = ~jnp.isfinite(new)
    if old is None:
        return bad
    return bad & (jnp.isfinite(old) | (jnp.isnan(new) & ~jnp.isnan(old)))


def kinds(array: Any, where: Any) -> Any:
    """1 for NaN, 2 for +inf and 3 for -inf among the chosen elements, and otherwise 0."""
    real = jnp.real(array) + jnp.imag(array) if jnp.iscomplexobj(array) else array
    found = np.int8(1) + (real > 0) + np.int8(2) * (real < 0)
    return jnp.where(where, found, np.int8(0))


def count(kinds: Any, axes: Sequence[int] | None = None) -> Any:
    """How many there are of each of the three `kinds`, along a new last axis."""
    flags = [(kinds == kind).astype(jnp.int32) for kind in (1, 2, 3)]
    return jnp.stack(fold(flags, jax.lax.add, axes), -1)


def count_parts(vector: Any, sizes: Sequence[int]) -> Any:
    """`count` for each part of a vector, as the rows of a matrix."""
    block = math.gcd(*sizes)
    rows = count(vector.reshape(-1, block), [1])
    if len(rows) == len(sizes):
        return rows
    ends = np.cumsum(sizes, dtype=np.int32) // block
    if len(rows) <= 1 << 16:
        parts = np.searchsorted(ends, np.arange(len(rows)), "right").astype(np.int32)
    else:  # too many to keep in the program
        parts = jnp.searchsorted(ends, jnp.arange(len(rows)), "right")
    return jax.ops.segment_sum(rows, parts, len(sizes), indices_are_sorted=True)
