"""Clipping by a global norm that neither overflows nor spreads a NaN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._internals import user_site
from nanguard.backends.tensorflow._step import reductions
from nanguard.backends.tensorflow._step.passes import Clip
from nanguard.backends.tensorflow._thread import current_pass
from nanguard.core.rules import check_max_norm

# Taken now, because `install` replaces it with a hook that calls this module.
_plain_clip = tf.clip_by_global_norm


@tf.autograph.experimental.do_not_convert
def clip_by_global_norm(
    t_list: Sequence[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], tf.Tensor]:
    """`tf.clip_by_global_norm`, with its results wherever those are finite.

    Gradients whose squares overflow are clipped correctly. NaN and Inf stay where they are, for
    a guard to name, and the norm covers the finite elements. Dtypes may be mixed; the norm is
    float32 at least. A `use_norm` that is not finite is passed over.
    """
    check_max_norm(clip_norm)
    return _clip(t_list, clip_norm, use_norm, name, keep_nonfinite_norm=False)


def on_plain_clip(
    original: Any,
    t_list: Sequence[Any],
    clip_norm: Any,
    use_norm: Any = None,
    name: str | None = None,
) -> tuple[list[Any], tf.Tensor]:
    """For scripts that test the norm: it keeps its dtype, and is non-finite if a gradient is."""
    return _clip(t_list, clip_norm, use_norm, name, keep_nonfinite_norm=True)


def _clip(
    t_list: Sequence[Any],
    clip_norm: Any,
    use_norm: Any,
    name: str | None,
    keep_nonfinite_norm: bool,
) -> tuple[list[Any], tf.Tensor]:
    if not isinstance(t_list, Sequence) or isinstance(t_list, str):
        raise TypeError(f"t_list must be a sequence of tensors, not {type(t_list).__name__}")
    present = [each for each in t_list if each is not None]
    if not present:
        return list(t_list), tf.constant(0.0)
    with tf.name_scope(name or "clip_by_global_norm"):
        values = [reductions.values_of(each) for each in present]
        *clipped, norm = _clip_values(values, clip_norm, use_norm, keep_nonfinite_norm)
    outputs = [
        reductions.map_values(lambda _, new=new: new, old)  # type: ignore[misc]
        for old, new in zip(present, clipped, strict=True)
    ]
    current_pass().clips.append(Clip(present, outputs, norm, user_site()))
    remaining = iter(outputs)
    return [None if each is None else next(remaining) for each in t_list], norm


def _clip_values(
    values: list[tf.Tensor], clip_norm: Any, use_norm: Any, keep_nonfinite_norm: bool
) -> list[tf.Tensor]:
    """The clipped values, then the norm."""
    wide, own = reductions.wide_dtype(values), values[0].dtype.base_dtype
    uniform = own.is_floating and all(each.dtype.base_dtype == own for each in values)
    if use_norm is not None:
        plain = tf.convert_to_tensor(use_norm, dtype_hint=own.real_dtype)
    elif uniform:
        plain = tf.linalg.global_norm(values)
    else:
        plain = tf.sqrt(tf.reduce_sum(reductions.squares(values, wide)))
    dtype = plain.dtype if keep_nonfinite_norm else wide

    def ordinary() -> list[tf.Tensor]:
        return [*_plain_clip(values, clip_norm, plain)[0], tf.cast(plain, dtype)]

    def careful() -> list[tf.Tensor]:
        _, root = reductions.finite_norms(values, wide)
        excess = tf.maximum(root / tf.sqrt(tf.cast(clip_norm, wide)), 1.0)
        norm = tf.cast(tf.minimum(root * root, float(dtype.max)), dtype)
        if keep_nonfinite_norm:
            finite = tf.reduce_all(tf.equal([reductions.counts(each) for each in values], 0))
            norm = tf.where(finite, norm, plain)
        elif tf.executing_eagerly() and norm == dtype.max and dtype != tf.float64:
            norm = tf.square(tf.cast(root, tf.float64))
        return [*(_shrink(each, excess) for each in values), norm]

    with tf.name_scope("nanguard"):
        return tf.cond(tf.math.is_finite(plain), ordinary, careful)


def _shrink(values: tf.Tensor, root: tf.Tensor) -> tf.Tensor:
    """Divides by the square of `root`, in two unlike steps that a compiler cannot merge."""
    dtype = values.dtype.base_dtype
    if dtype.is_complex:
        return tf.complex(_shrink(tf.math.real(values), root), _shrink(tf.math.imag(values), root))
    return tf.cast(tf.cast(values, root.dtype) / root * tf.math.reciprocal(root), dtype)
