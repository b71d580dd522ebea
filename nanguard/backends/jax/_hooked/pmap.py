"""Runs a guarded `pmap` as a jitted `shard_map`, on releases where JAX does not do so itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, PartitionSpec

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import markers_in
from nanguard.backends.jax._internals import MappedFunction
from nanguard.reporting.console import say


def runner_for(mapped: MappedFunction) -> Callable[..., list[Any]] | None:
    if markers.ACTIVE.isdisjoint(markers_in(mapped.jaxpr)):
        return None
    if mapped.devices is None:
        _say_unreported()
        return None

    def specs(axes: Sequence[int | None]) -> list[PartitionSpec]:
        return [PartitionSpec(*() if at is None else (*[None] * at, mapped.axis)) for at in axes]

    def on_device(*args: Any) -> list[Any]:
        if _versions.pmap_keeps_its_axis():
            return jaxpr_as_fun(mapped.jaxpr)(*args)
        given = zip(args, mapped.in_axes, strict=True)
        results = jaxpr_as_fun(mapped.jaxpr)(
            *(a if at is None else a.squeeze(at) for a, at in given)
        )
        made = zip(results, mapped.out_axes, strict=True)
        return [each if at is None else jax.numpy.expand_dims(each, at) for each, at in made]

    mesh, in_specs = Mesh(mapped.devices, (mapped.axis,)), tuple(specs(mapped.in_axes))
    run = jax.jit(
        jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=in_specs,
            out_specs=specs(mapped.out_axes),
            check_vma=False,
        ),
        donate_argnums=[at for at, donated in enumerate(mapped.donated) if donated],
    )
    places = [jax.sharding.NamedSharding(mesh, each) for each in in_specs]
    try:
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in mapped.avals))
    except Exception:  # as where it has been traced for arrays of another mesh
        _say_unreported()
        return None

    def call(*args: Any) -> list[Any]:
        # `pmap` takes arguments from any device, while `jit` refuses those that are elsewhere.
        results = zip(run(*map(_placed, args, places)), mapped.out_axes, strict=True)
        return [_versions.as_pmap_returns(each, at, mapped.devices) for each, at in results]

    return call


def _placed(array: Any, sharding: Any) -> Any:
    there = isinstance(array, jax.Array) and array.sharding == sharding
    return array if there else jax.device_put(array, sharding)


@functools.cache
def _say_unreported() -> None:
    say(
        f"in JAX {jax.__version__}, this pmap skips bad updates, but they are not reported, and "
        "other state is not put back. JAX 0.8 has no such limit"
    )
