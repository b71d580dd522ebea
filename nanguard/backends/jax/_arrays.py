"""Scans JAX arrays, each on the devices that hold it, and opens pytrees."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._leaves import key_name
from nanguard.core.frameworks import SAME_NAME, Device
from nanguard.core.stats import ScanResult, Stats
from nanguard.kernels import array_ops, cpu
from nanguard.kernels.figures import Figures, combine, unpack
from nanguard.kernels.selftest import ScanPath

_KEY_IMPLEMENTATIONS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def is_array(node: Any) -> bool:
    return isinstance(node, jax.Array | jax.core.Tracer) or _is_sparse(node)


def is_inexact(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if jax.tree_util.all_leaves([node]):
        return None
    # Only the first object asked about is opened: the walk does the rest, and notices cycles.
    root = iter([False])
    found, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda _: next(root, True))
    keys = [".".join(map(key_name, path)) for path, _ in found]
    if keys in (["value"], ["raw_value"]) and type(node).__module__.startswith("flax."):
        return [(SAME_NAME, found[0][1])]  # an NNX variable, or a box of partitioning metadata
    return zip(keys, (child for _, child in found), strict=True)


def scan_tensors(names: Sequence[str], tensors: Sequence[jax.Array]) -> ScanResult:
    """An array that spans several hosts is scanned by the shards on this one."""
    shards = [_shards(name, tensor) for name, tensor in zip(names, tensors, strict=True)]
    every = [shard for each in shards for shard in each]
    on_host = [next(iter(shard.devices())).platform == "cpu" for shard in every]
    views = [np.asarray(shard) for shard, host in zip(every, on_host, strict=True) if host]
    if len(views) == len(every) == len(tensors):
        return ScanResult(names, *cpu.scan(views))
    here = iter(unpack(cpu.scan(views)[0]))
    rest = [shard for shard, host in zip(every, on_host, strict=True) if not host]
    there = iter(scan_by_operations(rest))
    rows = (next(here if host else there) for host in on_host)
    return ScanResult(names, [combine([next(rows) for _ in each]) for each in shards])


def scan_by_operations(shards: Sequence[jax.Array]) -> list[Figures]:
    real = [
        jnp.stack([each.real, each.imag]) if jnp.iscomplexobj(each) else each for each in shards
    ]
    return array_ops.scan(real, _reduce_piece, jax.device_get)


def measure(array: jax.Array) -> Stats:
    total = scan_tensors([""], [array])
    return Stats(total.nan, total.posinf, total.neginf, total.absmax, total.norm)


def to_numpy(array: jax.Array) -> np.ndarray:
    if _is_sparse(array):
        array = array.todense()
    elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array)


def from_numpy(values: np.ndarray, dtype: str) -> jax.Array:
    if dtype in _KEY_IMPLEMENTATIONS:
        return jax.random.wrap_key_data(values, impl=_KEY_IMPLEMENTATIONS[dtype])
    return jnp.asarray(values, dtype=np.dtype(dtype))


def duplicate(array: jax.Array) -> jax.Array:
    return jax.tree_util.tree_map(jnp.copy, array)  # Donation can delete the original.


def devices() -> Iterator[Device]:
    for place in dict.fromkeys([*jax.local_devices(backend="cpu"), *jax.local_devices()]):
        path = cpu.scan_path() if place.platform == "cpu" else ScanPath("", "JAX operations")
        upload = functools.partial(jax.device_put, device=place)
        yield Device(path._replace(device=f"{place.platform}:{place.id}"), upload)


def _is_sparse(node: Any) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")
    return sparse is not None and isinstance(node, sparse.JAXSparse)


def _shards(name: str, array: jax.Array) -> list[jax.Array]:
    """The elements that count, as one array on one device for each distinct shard."""
    if _is_sparse(array):
        array = (array.sum_duplicates() if hasattr(array, "sum_duplicates") else array).data
    subject = f"cannot scan {name!r}" if name else "cannot scan the array"
    if isinstance(array, jax.core.Tracer):
        raise TypeError(
            f"{subject}: under jit, grad or vmap it is a tracer, which has no values. "
            "Return it from the transformed function and scan it there"
        )
    if array.is_deleted():
        raise ValueError(f"{subject}: it has been deleted, probably by donation to a jitted call")
    if len(array.sharding.device_set) == 1:
        return [array]
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    return [shard.data for shard in distinct.values()]


@jax.jit
def _reduce_piece(piece: jax.Array) -> jax.Array:
    is_float64 = piece.dtype == np.float64
    return array_ops.reduce_piece(jnp, piece if is_float64 else piece.astype("float32"), is_float64)
