"""Copies of a run's variables in host memory, for rollbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._step.passes import Buffer
from nanguard.backends.tensorflow._step.variables import Store, is_inexact
from nanguard.core.scan import scan_arrays
from nanguard.guard.memory import require_room

# By the variable's id. A v1 variable leads to its graph, which the snapshot must not keep alive.
Snapshot = dict[int, np.ndarray]


def restore(store: Store, variables: Sequence[Any], snapshot: Snapshot) -> None:
    saved = [each for each in variables if id(each) in snapshot]
    store.write(saved, [snapshot[id(each)] for each in saved])


def capture(store: Store, variables: Sequence[Any], buffers: Sequence[Buffer]) -> Snapshot | None:
    """None if any holds NaN. `buffers` have the values from before a forward pass that has run."""
    earlier = {id(each.written.variable): each.before for each in buffers}
    variables = list({id(each): each for each in variables}.values())
    pairs = zip(variables, store.read(variables), strict=True)
    values = [earlier.get(id(variable), value) for variable, value in pairs]
    if holds_nan(values):
        return None
    require_room(size_of(values))
    return dict(zip(map(id, variables), map(_on_host, values), strict=True))


def size_of(values: Sequence[Any]) -> int:
    """In bytes. A variable may leave its shape open."""
    sizes = [tf.TensorShape(each.shape).num_elements() or 0 for each in values]
    return sum(n * tf.as_dtype(each.dtype).size for n, each in zip(sizes, values, strict=True))


def holds_nan(values: Sequence[Any]) -> bool:
    floats = [each for each in values if is_inexact(tf.TensorSpec((), each.dtype))]
    return bool(floats and scan_arrays([""] * len(floats), floats).nan)


def _on_host(value: Any) -> np.ndarray:
    return np.array(value.numpy() if hasattr(value, "numpy") else value)
