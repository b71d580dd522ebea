"""Norms and counts in TensorFlow's own operations, for use in graphs and under XLA."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._internals import row_sums

# Times this, no number of the dtype has a square that overflows, and no sum of 2**31 of them.
_SHRINK = {tf.float32: 2.0**-80, tf.float64: 2.0**-540}


def values_of(gradient: Any) -> tf.Tensor:
    """The stored elements, of a sparse gradient too."""
    if isinstance(gradient, tf.IndexedSlices | tf.SparseTensor):
        gradient = gradient.values
    return tf.convert_to_tensor(gradient)


def map_values(function: Callable[[tf.Tensor], tf.Tensor], gradient: Any) -> Any:
    """Keeps a sparse gradient sparse."""
    values = function(values_of(gradient))
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return gradient.with_values(values) if isinstance(gradient, tf.SparseTensor) else values


def wide_dtype(tensors: Iterable[tf.Tensor]) -> tf.DType:
    return tf.float64 if any(t.dtype.real_dtype == tf.float64 for t in tensors) else tf.float32


def real(tensor: tf.Tensor) -> tf.Tensor:
    """A complex element counts as its two parts."""
    if tensor.dtype.is_complex:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
    return tensor


def squares(tensors: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """Each tensor's sum of squares, in one pass. It is finite only if all its elements are."""
    return 2.0 * tf.stack([tf.nn.l2_loss(tf.cast(real(each), dtype)) for each in tensors])


def finite_norms(tensors: Sequence[tf.Tensor], dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The norm of each tensor's finite elements, and the square root of their joint norm.

    The root, because the norm itself can exceed the dtype.
    """
    shrink = tf.constant(_SHRINK[dtype], dtype)
    zero, sums = tf.zeros((), dtype), []
    for tensor in tensors:
        wide = tf.cast(real(tensor), dtype)
        finite = tf.math.is_finite(wide)
        # The choice comes after the product, or XLA would square first and shrink afterwards.
        terms = [tf.square(tf.where(finite, each, zero)) for each in (wide, wide * shrink)]
        sums.append([tf.reduce_sum(each) for each in row_sums(terms)])
    plain, small = (tf.stack(each) for each in zip(*sums, strict=True))
    norms = tf.where(tf.math.is_finite(plain), tf.sqrt(plain), tf.sqrt(small) / shrink)
    joint = tf.reduce_sum(plain)
    huge = tf.sqrt(tf.sqrt(tf.reduce_sum(small))) / tf.sqrt(shrink)
    return norms, tf.where(tf.math.is_finite(joint), tf.sqrt(tf.sqrt(joint)), huge)


def counts(tensor: tf.Tensor) -> tf.Tensor:
    """How many elements are NaN, +inf and -inf, as an int32 vector."""
    tensor = real(tensor)
    if tensor.dtype.size < 4:
        tensor = tf.cast(tensor, tf.float32)
    kinds = tf.math.is_nan(tensor), tf.equal(tensor, math.inf), tf.equal(tensor, -math.inf)
    return tf.stack(
        [tf.reduce_sum(each) for each in row_sums([tf.cast(k, tf.int32) for k in kinds])]
    )


def new_counts(now: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """The counts of `now` if it is worse than `before`, else zeros."""
    found = counts(now)
    return found * tf.cast(tf.reduce_any(found > counts(before)), tf.int32)


def surely_finite(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """A quick test, which also fails for finite values whose squares overflow."""
    if not tensors:
        return tf.constant(True)
    return tf.math.is_finite(tf.reduce_sum(squares(tensors, wide_dtype(tensors))))
