"""Finds the state of a step that is not one compiled function, by the structure of its trees."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._leaves import is_inexact, named_leaves
from nanguard.backends.jax._versions import nnx_base, raw_value, set_raw_value
from nanguard.core.measurements import Fault, Role, faults_in
from nanguard.core.scan import scan_arrays
from nanguard.guard.losses import find_loss
from nanguard.guard.replay.reachable import ReachableNames
from nanguard.guard.supervisor import Supervisor
from nanguard.patching.tracebacks import hide_own_frames


class StepWrapper:
    """A step under a guard. A jitted one keeps `lower` and its other attributes."""

    def __init__(self, supervisor: Supervisor, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        self._supervisor, self._step = supervisor, step
        self._reachable = ReachableNames(step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_step"), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._run(args, kwargs)
        except BaseException as error:
            hide_own_frames(error, self._step)
            raise

    def _run(self, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class CarriedState:
    """It is made before the step. After it, `old` and `new` list the state's arrays in one order.

    Given `reachable`, the state includes the NNX objects that the step changes in place.
    """

    def __init__(self, arguments: Any, reachable: ReachableNames | None) -> None:
        self._arguments = [*arguments[0], *arguments[1].values()]
        self._variables = {} if reachable is None else _nnx_variables(self._arguments, reachable)
        self.names = list(self._variables)
        self.old = [raw_value(variable) for variable in self._variables.values()]
        self.new: list[Any] = []
        self.result: Any = None
        self._places: list[int] = []  # among the result's leaves

    def after(self, result: Any) -> CarriedState:
        self.result = result
        self.new = [raw_value(variable) for variable in self._variables.values()]
        for start, old, new in _matches(self._arguments, result):
            names, leaves = named_leaves(new, lambda _: True)
            for at, (name, a, b) in enumerate(
                zip(names, jax.tree.leaves(old), leaves, strict=True)
            ):
                if _is_state(b):
                    self.names.append(name or f"result.{start}")
                    self.old.append(a)
                    self.new.append(b)
                    self._places.append(start + at)
        return self

    def faults(self) -> list[Fault]:
        places = [at for at, each in enumerate(self.new) if is_inexact(each) and each.ndim]
        names = [self.names[at] for at in places]
        now = scan_arrays(names, [self.new[at] for at in places]) if places else None
        if now is None or now.finite:
            return []
        return faults_in(Role.BUFFER, now, scan_arrays(names, [self.old[at] for at in places]))

    def with_values(self, values: Sequence[Any]) -> Any:
        """The step's result with this state, which NNX objects get in place."""
        self.set_variables(values)
        leaves, structure = jax.tree.flatten(self.result)
        for at, value in zip(self._places, values[len(self._variables) :], strict=True):
            leaves[at] = value
        return jax.tree.unflatten(structure, leaves) if self._places else self.result

    def skipped(self, *, repeated: bool) -> Any:
        """The step's result with its state put back.

        When the step before was bad too, a count of steps goes on: it may be what picks the batch.
        """
        entries = zip(self.names, self.old, self.new, strict=True)
        clock = re.compile(r"(\w*_)?step|result\.\d+")
        return self.with_values(
            [
                new if repeated and clock.fullmatch(name) and not is_inexact(new) else old
                for name, old, new in entries
            ]
        )

    def without(self, faults: Sequence[Fault]) -> Any:
        bad = {fault.name for fault in faults}
        entries = zip(self.names, self.old, self.new, strict=True)
        return self.with_values([old if name in bad else new for name, old, new in entries])

    def set_variables(self, values: Sequence[Any]) -> None:
        for variable, value in zip(self._variables.values(), values, strict=False):
            set_raw_value(variable, value)


def loss_in(result: Any) -> Any:
    """A step returns its state first, so this is what it calls "loss", or else its first scalar."""
    parts = result if type(result) in (tuple, list) else (result,)
    named = [
        find_loss(each) for each in parts if isinstance(each, Mapping) or hasattr(each, "loss")
    ]
    floats = [each for each in parts if isinstance(each, float) or is_inexact(each)]
    scalars = [each for each in floats if not np.ndim(each)]
    return next((each for each in (*named, *scalars) if each is not None), None)


def _nnx_variables(arguments: list[Any], reachable: ReachableNames) -> dict[str, Any]:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return {}
    owners = [each for each in (*arguments, *reachable.values()) if isinstance(each, nnx_base(nnx))]
    found = {
        id(node): (".".join(map(str, path[1:])), node)
        for path, node in nnx.iter_graph(owners)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
    }
    variables: dict[str, Any] = {}
    for name, variable in found.values():
        if _is_state(raw_value(variable)):
            variables[name + "'" * (name in variables)] = variable
    return variables


def _is_state(leaf: Any) -> bool:
    """Random keys go on after a skip, since they may be what draws the next batch."""
    if not isinstance(leaf, jax.Array | np.ndarray):
        return type(leaf) is int
    raw_key = leaf.dtype == np.uint32 and leaf.shape[-1:] == (2,)
    return not (raw_key or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _matches(arguments: list[Any], result: Any) -> Iterator[tuple[int, Any, Any]]:
    """For each part of the result that looks like an argument: its first leaf's place, and both."""
    unused = dict(enumerate(arguments))
    for position, start, part in _parts(result, 0):
        form = _form(part)
        bare = form[0].num_nodes == 1
        # A bare array could be anything, so it must stand where its argument does.
        for at in [position] if bare else list(unused):
            if at in unused and (not bare or np.ndim(part)) and _form(unused[at]) == form:
                yield start, unused.pop(at), part
                break


def _parts(result: Any, start: int) -> Iterator[tuple[int | None, int, Any]]:
    """The result itself, and the items of a tuple, each with its position and first leaf."""
    yield 0, start, result
    for position, part in enumerate(result if type(result) in (tuple, list) else ()):
        yield position, start, part
        start += len(jax.tree.leaves(part))


def _form(tree: Any) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [getattr(leaf, "shape", ()) for leaf in leaves]
