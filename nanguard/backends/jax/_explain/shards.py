"""Interprets a `shard_map` or `pmap`: each device's part in turn, meeting at the collectives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.graph import Graph, Node
from nanguard.backends.jax._compile.operations import DEVICE_SUMS
from nanguard.backends.jax._explain.values import Place, Run, TracedArray
from nanguard.diagnosis.trace import Remap

_PLACEMENTS = ("pvary", "sharding_constraint", "reshard", "device_put")
_Position = dict[Any, int]  # of a device, along each axis of the mesh


class Interpreter(Protocol):
    """What running on several devices needs of the interpreter."""

    def leaf(self, array: Any, role: str | None = None, name: str = "") -> TracedArray: ...

    def run(self, graph: Graph, args: Sequence[TracedArray], place: Place) -> Run: ...

    def record(
        self,
        node: Node,
        op: str,
        operands: Sequence[TracedArray],
        arrays: Sequence[Any],
        place: Place,
        remap: Remap | None = None,
    ) -> list[TracedArray]: ...


def alone(run: Run) -> list[TracedArray]:
    """Finishes a run that has no other devices to wait for."""
    try:
        node, _ = next(run)
    except StopIteration as end:
        return end.value
    raise NotImplementedError(f"{node.op} over the axis of an outer shard_map")


def is_collective(node: Node) -> bool:
    axes = node.params.get("axis_name", node.params.get("axes", ()))
    axes = axes if isinstance(axes, tuple | list) else (axes,)
    return node.op not in _PLACEMENTS and any(not isinstance(each, int) for each in axes)


def bind_unsharded(node: Node, operands: Sequence[Any]) -> list[Any]:
    """Runs a primitive on whole arrays, outside the mesh that it was traced in."""
    if node.op in _PLACEMENTS:
        return list(operands)
    primitive = node.eqn.primitive
    results = _versions.bind(primitive, list(map(_on_one_device, operands)), node.unsharded_params)
    return list(results) if primitive.multiple_results else [results]


def run_on_devices(
    interpreter: Interpreter, node: Node, body: Graph, operands: list[TracedArray], place: Place
) -> list[TracedArray]:
    mesh = node.params["mesh"]
    sizes = {name: mesh.shape[name] for name in _versions.manual_axes(node.params)}
    positions = [dict(zip(sizes, at, strict=True)) for at in np.ndindex(*sizes.values())]
    places = [
        place.within(f"on device {at}")._replace(sharded=True) for at in range(len(positions))
    ]
    wholes = [_on_one_device(each.array) for each in operands]
    runs = []
    for position, here in zip(positions, places, strict=True):
        parts = [
            _part(interpreter, node, held, whole, _block(spec, whole.shape, sizes, position), here)
            for held, whole, spec in zip(operands, wholes, node.params["in_specs"], strict=True)
        ]
        runs.append(interpreter.run(body, parts, here))

    answers: list[Any] = [None] * len(runs)
    while True:
        waiting, finished = [], []
        for run, answer in zip(runs, answers, strict=True):
            try:
                waiting.append(run.send(answer))
            except StopIteration as end:
                finished.append(end.value)
        if finished:
            break
        answers = _meet(interpreter, waiting, sizes, places)

    results = []
    columns = zip(node.params["out_specs"], zip(*finished, strict=True), strict=True)
    for spec, pieces in columns:
        join = functools.partial(_join, spec, sizes, positions)
        whole = join([each.array for each in pieces])[0]
        if isinstance(mesh, jax.sharding.Mesh):
            whole = jax.device_put(whole, jax.sharding.NamedSharding(mesh, spec))
        results += interpreter.record(node, "move", pieces, [whole], place, join)
    return results


def _on_one_device(array: Any) -> Any:
    if jnp.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key):
        data = np.asarray(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return np.asarray(array, jax.typeof(array).dtype)


def _names(entry: Any, sizes: dict[Any, int]) -> list[Any]:
    return [name for name in (entry if isinstance(entry, tuple) else (entry,)) if name in sizes]


def _block(
    spec: Any, shape: Sequence[int], sizes: dict[Any, int], at: _Position
) -> tuple[Any, ...]:
    """The index of one device's part of an array."""
    block = []
    for length, entry in zip(shape, spec, strict=False):
        start = 0
        for name in _names(entry, sizes):
            length //= sizes[name]
            start += at[name] * length
        block.append(slice(start, start + length))
    return (*block, ...)


def _part(
    interpreter: Interpreter, node: Node, held: TracedArray, whole: Any, block: Any, place: Place
) -> TracedArray:
    part, value = whole[block], held.value
    if part.shape == whole.shape:
        return TracedArray(part, value)
    if value.producer is None and part.shape[0] == 1 and part.ndim > 1:
        # `pmap` gives each device a batch of its own, so rows count within that.
        return interpreter.leaf(part, value.role, value.name)
    return interpreter.record(
        node, "move", [held], [part], place, lambda a: [np.asarray(a[0])[block]]
    )[0]


def _join(spec: Any, sizes: dict[Any, int], positions: list[_Position], parts: Any) -> list[Any]:
    if jnp.issubdtype(parts[0].dtype, jax.dtypes.prng_key):
        data = _join(spec, sizes, positions, [jax.random.key_data(each) for each in parts])[0]
        return [jax.random.wrap_key_data(data, impl=jax.random.key_impl(parts[0]))]
    shape = list(parts[0].shape)
    for axis, entry in enumerate(spec):
        shape[axis] *= math.prod(sizes[name] for name in _names(entry, sizes))
    whole = np.zeros(shape, parts[0].dtype)
    for position, part in reversed(list(zip(positions, parts, strict=True))):
        whole[_block(spec, shape, sizes, position)] = part
    return [whole]


def _meet(
    interpreter: Interpreter,
    waiting: list[tuple[Node, list[TracedArray]]],
    sizes: dict[Any, int],
    places: list[Place],
) -> list[list[TracedArray]]:
    """Runs a collective, with `vmap` in the place of the mesh."""
    node, grid = waiting[0][0], tuple(sizes.values())

    def collective(_: Any, *operands: Any) -> list[Any]:
        if node.op in DEVICE_SUMS:
            groups = node.params.get("axis_index_groups")
            return list(jax.lax.psum(operands, node.params["axes"], axis_index_groups=groups))
        return bind_unsharded(node, operands)

    for name in reversed(sizes):
        collective = jax.vmap(collective, axis_name=name)
    columns = list(zip(*(operands for _, operands in waiting), strict=True))
    stacks = [np.stack([each.array for each in column]) for column in columns]
    results = collective(np.zeros(grid), *(each.reshape(grid + each.shape[1:]) for each in stacks))
    op = "elementwise" if node.op in DEVICE_SUMS | {"pmax", "pmin"} else "move"
    answers = []
    for at, place in zip(np.ndindex(*grid), places, strict=True):
        mine = zip(columns or [()], (np.asarray(each)[at] for each in results), strict=True)
        answers.append([interpreter.record(node, op, a, [b], place)[0] for a, b in mine])
    return answers
