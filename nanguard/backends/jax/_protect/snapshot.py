"""Copies of a run's state in host memory, for rollbacks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._leaves import is_inexact
from nanguard.core.scan import scan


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


def _copy(array: Any) -> _Copy:
    if not (isinstance(array, jax.Array) and array.committed):
        return _Copy(np.shape(array), None, [(None, np.array(array))])
    distinct = {str(shard.index): shard.data for shard in array.addressable_shards}
    host = {index: np.array(data) for index, data in distinct.items()}
    shards = [(shard.device, host[str(shard.index)]) for shard in array.addressable_shards]
    return _Copy(array.shape, array.sharding, shards)


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
