"""Copies of a run's state in host memory, for rollbacks."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._leaves import is_deleted, is_inexact
from nanguard.core.scan import scan
from nanguard.guard.interfaces import SavedWeights


class _Copy(NamedTuple):
    shape: tuple[int, ...]
    sharding: Any  # None for an array that is free to go to any device
    shards: list[tuple[Any, np.ndarray]]  # this process's, each with its device

    def to_array(self) -> jax.Array:
        if self.sharding is None:
            return jnp.array(self.shards[0][1])
        # Later steps may take the buffers over by donation, and write to them.
        parts = [jax.device_put(values.copy(), device) for device, values in self.shards]
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, parts)


class Snapshot(NamedTuple):
    copies: list[_Copy]

    def replace(self, arrays: Sequence[Any]) -> list[Any]:
        """The saved values in the place of `arrays`, which follow the order of those captured."""
        left, results = list(self.copies), []
        for array in arrays:
            at = next((at for at, each in enumerate(left) if each.shape == np.shape(array)), None)
            if at is None or _is_key(array):
                results.append(array)
            else:
                results.append(left.pop(at).to_array().astype(jnp.result_type(array)))
        return results


def capture(arrays: Sequence[Any]) -> Snapshot | None:
    """None if the state holds NaN. Inf may be deliberate, and a gate lets no new Inf through."""
    copies = [_copy(each) for each in arrays if not _is_key(each)]
    parts = [values for each in copies for _, values in each.shards if is_inexact(values)]
    return None if scan(parts).nan else Snapshot(copies)


def save_weights(stem: Path, weights: Mapping[str, Any]) -> SavedWeights | None:
    """JAX's own files are NumPy's. None if the weights hold NaN, or are not all at hand."""
    at_hand = (not is_deleted(w) and _is_on_this_host(w) for w in weights.values())
    if not weights or not all(at_hand) or scan(dict(weights)).nan:
        return None
    path = stem.with_name(f"{stem.name}.npz")
    # NumPy's files cannot name bfloat16, which float32 holds exactly.
    plain = {n: w.astype("float32") if w.dtype.kind == "V" else w for n, w in weights.items()}
    with zipfile.ZipFile(path, "w") as archive:  # `savez` takes no weight that is named "file"
        for name, weight in plain.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(weight), allow_pickle=False)
    return SavedWeights(path, f"dict(jax.numpy.load({str(path)!r}))")


def _is_on_this_host(array: Any) -> bool:
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def _copy(array: Any) -> _Copy:
    if not (isinstance(array, jax.Array) and array.committed):
        return _Copy(np.shape(array), None, [(None, np.array(array))])
    distinct = {str(shard.index): shard.data for shard in array.addressable_shards}
    host = {index: np.array(data) for index, data in distinct.items()}
    shards = [(shard.device, host[str(shard.index)]) for shard in array.addressable_shards]
    return _Copy(array.shape, array.sharding, shards)


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
