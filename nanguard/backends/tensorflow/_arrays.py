"""Scans TensorFlow's eager tensors and variables, each on the device that holds it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.core.frameworks import Device
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import array_ops, cpu
from nanguard.kernels.figures import Figures, unpack
from nanguard.kernels.selftest import ScanPath

_ARRAY_TYPES = (tf.Tensor, tf.Variable, tf.IndexedSlices, tf.SparseTensor, tf.RaggedTensor)
_SMALLEST = {tf.float32: 2.0**-40, tf.float64: 2.0**-450}  # Below these, squares may vanish.

# `tf.experimental.numpy` has these names too, but changes dtypes by a global switch.
_OPERATIONS = SimpleNamespace(
    abs=tf.abs,
    asarray=tf.cast,
    count_nonzero=tf.math.count_nonzero,
    isfinite=tf.math.is_finite,
    isnan=tf.math.is_nan,
    max=tf.reduce_max,
    ones_like=tf.ones_like,
    square=tf.square,
    stack=tf.stack,
    sum=tf.reduce_sum,
    where=tf.where,
    zeros_like=tf.zeros_like,
)


def is_array(node: Any) -> bool:
    return isinstance(node, _ARRAY_TYPES)


def is_inexact(array: Any) -> bool:
    return array.dtype.is_floating or array.dtype.is_complex


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(node, tf.Module):
        variables = filter(is_array, node.variables)  # Keras 2 lists vocabularies too.
        return [(each.name.partition(":")[0].replace("/", "."), each) for each in variables]
    if isinstance(node, tf.distribute.DistributedValues):
        return enumerate(node.values)
    if isinstance(node, tf.experimental.ExtensionType):
        return enumerate(tf.nest.flatten(node, expand_composites=True))
    if isinstance(node, tf.TensorArray):
        raise TypeError("reading a TensorArray may clear it; pass its stack()")
    return None


def scan_tensors(names: Sequence[str], tensors: Sequence[Any]) -> ScanResult:
    values = [_stored_values(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    on_host = ["device:CPU:" in each.backing_device for each in values]
    found = cpu.scan([_view(each) for each, host in zip(values, on_host, strict=True) if host])
    if all(on_host):
        return ScanResult(names, *found)
    here = iter(unpack(found[0]))
    rest = [each for each, host in zip(values, on_host, strict=True) if not host]
    there = iter(scan_by_operations(rest))
    return ScanResult(names, [next(here if host else there) for host in on_host])


def scan_by_operations(tensors: Sequence[tf.Tensor]) -> list[Figures]:
    real = [
        tf.stack([tf.math.real(each), tf.math.imag(each)]) if each.dtype.is_complex else each
        for each in tensors
    ]
    found = array_ops.scan(real, _reduce_quickly, _download_quick_rows)
    # Counting, or scaling against overflow, takes many more operations. Few tensors need it.
    doubtful = [at for at, each in enumerate(found) if each[0]]
    again = [real[at] for at in doubtful]
    exact = array_ops.scan(again, _reduce_piece, lambda rows: tf.stack(rows).numpy())
    for at, figures in zip(doubtful, exact, strict=True):
        found[at] = figures
    return found


def measure(array: Any) -> Stats:
    return scan_tensors([""], [array])[""]


def to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, tf.SparseTensor):
        array = tf.sparse.to_dense(tf.sparse.reorder(array))
    elif isinstance(array, tf.RaggedTensor):
        array = array.to_tensor()
    tensor = tf.convert_to_tensor(array)
    return np.asarray(tensor.numpy(), object) if tensor.dtype == tf.string else _view(tensor)


def _view(tensor: Any) -> np.ndarray:
    """`asarray` gives a view where `numpy()` would copy, but it fails on a 0-d bfloat16."""
    return np.asarray(tensor.numpy() if tensor.shape.rank == 0 else tensor)


def from_numpy(values: np.ndarray, dtype: str) -> tf.Tensor:
    known = tf.as_dtype(dtype)
    return tf.constant(values if known == tf.string else values.astype(known.as_numpy_dtype))


def duplicate(array: Any) -> Any:
    if not isinstance(array, tf.Variable):
        return array
    with tf.device(array.device):
        return tf.Variable(array, trainable=array.trainable)


def devices() -> Iterator[Device]:
    def upload(place: str, values: np.ndarray) -> tf.Tensor:
        with tf.device(place):
            return tf.identity(values)

    for place in tf.config.list_logical_devices():
        on_host = place.device_type == "CPU"
        path = cpu.scan_path() if on_host else ScanPath("", "TensorFlow operations")
        name = place.name.removeprefix("/device:").lower()
        yield Device(path._replace(device=name), functools.partial(upload, place.name))


def _stored_values(name: str, array: Any) -> tf.Tensor:
    """The elements that count, as a dense eager tensor on the same device."""
    if isinstance(array, tf.IndexedSlices):
        rows, places = tf.unique(array.indices)  # Duplicates add up, perhaps to Inf.
        array = tf.math.unsorted_segment_sum(array.values, places, tf.size(rows))
    elif isinstance(array, tf.SparseTensor):
        array = array.values
    elif isinstance(array, tf.RaggedTensor):
        array = array.flat_values
    elif isinstance(array, tf.Variable):
        array = tf.convert_to_tensor(array)
    if tf.is_symbolic_tensor(array):
        raise TypeError(
            f"cannot scan {repr(name) if name else 'the tensor'}: in a graph or a tf.function it "
            "has no values yet. Use nanguard.backends.tensorflow.check_numerics there"
        )
    return array


def _reduce_quickly(piece: tf.Tensor) -> list[tf.Tensor]:
    """Half the sum of squares, the largest element and the smallest."""
    with tf.device(piece.device):
        values = tf.cast(piece, tf.float32) if piece.dtype.size < 4 else piece
        axes = _axes(values.shape.rank)
        return [tf.nn.l2_loss(values), tf.reduce_max(values, axes), tf.reduce_min(values, axes)]


@functools.cache
def _axes(rank: int) -> tf.Tensor:
    with tf.device("CPU:0"):  # where reductions read them
        return tf.range(rank)


def _download_quick_rows(rows: Sequence[Sequence[tf.Tensor]]) -> list[list[float]]:
    """Rows as `array_ops.reduce_piece` gives them, with a count of one NaN where unsure."""
    downloaded = {}
    for dtype in {row[0].dtype for row in rows}:
        scalars = [each for row in rows if row[0].dtype == dtype for each in row]
        downloaded[dtype] = iter(tf.stack(scalars).numpy().reshape(-1, 3).tolist())
    found: list[list[float]] = []
    for row in rows:
        half, largest, smallest = next(downloaded[row[0].dtype])
        absmax = max(abs(largest), abs(smallest))
        sure = math.isfinite(2.0 * half) and not 0.0 < absmax < _SMALLEST[row[0].dtype]
        found.append([0, 0, 0, absmax, 2.0 * half, 1] if sure else [1, 0, 0, 0, 0, 1])
    return found


def _reduce_piece(piece: tf.Tensor) -> tf.Tensor:
    is_float64 = piece.dtype == tf.float64
    with tf.device(piece.device):
        values = piece if is_float64 else tf.cast(piece, tf.float32)
        return tf.cast(array_ops.reduce_piece(_OPERATIONS, values, is_float64), tf.float64)
