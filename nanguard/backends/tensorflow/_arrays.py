"""Scans TensorFlow's eager tensors and variables, each on the device that holds it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu


def is_array(node: Any) -> bool:
    return isinstance(
        node, tf.Tensor | tf.Variable | tf.IndexedSlices | tf.SparseTensor | tf.RaggedTensor
    )


def is_inexact(array: Any) -> bool:
    return array.dtype.is_floating or array.dtype.is_complex


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, tf.Module):
        return [(each.name.partition(":")[0].replace("/", "."), each) for each in node.variables]
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
    return ScanResult(names, *cpu.scan([np.asarray(_stored_values(each)) for each in tensors]))


def measure(array: Any) -> Stats:
    return Stats._make(cpu.measure(np.asarray(_stored_values(array))))


def to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, tf.SparseTensor):
        array = tf.sparse.to_dense(tf.sparse.reorder(array))
    elif isinstance(array, tf.RaggedTensor):
        array = array.to_tensor()
    return np.asarray(tf.convert_to_tensor(array))


def _stored_values(array: Any) -> tf.Tensor:
    """The elements that count, as a dense tensor on the same device."""
    if isinstance(array, tf.IndexedSlices):
        rows, places = tf.unique(array.indices)
        return tf.math.unsorted_segment_sum(array.values, places, tf.size(rows))
    if isinstance(array, tf.SparseTensor):
        return array.values
    if isinstance(array, tf.RaggedTensor):
        return array.flat_values
    return tf.convert_to_tensor(array)
