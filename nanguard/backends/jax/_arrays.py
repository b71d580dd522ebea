"""Scans JAX arrays, each on the devices that hold it, and opens pytrees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import cpu


def is_array(node: Any) -> bool:
    return isinstance(node, jax.Array | jax.core.Tracer)


def is_inexact(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if jax.tree_util.all_leaves([node]):
        return None
    found, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    # A box around one array, such as an NNX variable, adds nothing to that array's name.
    keys = [jax.tree_util.keystr(path, simple=True) for path, _ in found]
    if keys in (["value"], ["raw_value"]):
        keys = [""]
    return zip(keys, (child for _, child in found), strict=True)


def scan_tensors(names: Sequence[str], tensors: Sequence[jax.Array]) -> ScanResult:
    return ScanResult(names, *cpu.scan([np.asarray(each) for each in tensors]))


def measure(array: jax.Array) -> Stats:
    return Stats._make(cpu.measure(np.asarray(array)))


def to_numpy(array: jax.Array) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array)
