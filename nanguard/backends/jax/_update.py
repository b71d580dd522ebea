"""Puts the markers around an optimizer's update."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax import _internals, _markers
from nanguard.backends.jax._clip import before_clipping
from nanguard.backends.jax._markers import Operands, Update, is_inexact, named_leaves
from nanguard.backends.jax._station import Station
from nanguard.core.sites import current_site

if TYPE_CHECKING:
    from nanguard.backends.jax._guard import Guard


class _Nesting(threading.local):
    depth = 0  # of transformations that are running inside one another
    claimed = False  # whether the script's own guard has been met inside the outermost


nesting = _Nesting()


class Ward:
    """A transformation or a gradient function under a guard."""

    def __init__(self, guard: Guard, *, automatic: bool = False) -> None:
        self.guard = guard
        self._automatic = automatic
        self._stations: dict[Any, Station] = {}

    def init(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _internals.at_top_level():
            names, leaves = named_leaves(args[0] if args else kwargs.get("params"))
            if (station := self._stations.get(_signature(names, leaves))) is not None:
                station.start_afresh()
        return nested(init, *args, **kwargs)

    def update(
        self, update: Callable[..., Any], /, updates: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        updates = jax.tree.map(lambda g: jnp.asarray(g) if isinstance(g, float) else g, updates)
        names, gradients = named_leaves(updates)
        if not gradients:
            return nested(update, updates, state, *args, **kwargs)
        nesting.claimed = not self._automatic
        station = self._station(names, gradients)
        entered = _markers.mark(_markers.ENTER, Update(station), gradients)
        changes, new_state = nested(update, _replace(updates, entered), state, *args, **kwargs)
        if self._automatic and nesting.claimed:
            return changes, new_state

        names, steps = named_leaves(changes)  # `optax.lookahead` gives more than it takes
        params = _aligned(args[0] if args else kwargs.get("params"), names, steps)
        entries = list(_entries(new_state, state))
        new, old = [each.new for each in entries], [each.old for each in entries]
        given = Operands(steps, new, old, gradients, before_clipping(gradients), params)
        results = _leave(station, given, names, state_names=tuple(each.name for each in entries))
        leaves, structure = jax.tree.flatten(new_state)
        for entry, leaf in zip(entries, results[len(steps) :], strict=True):
            leaves[entry.place] = leaf
        return _replace(changes, results[: len(steps)]), jax.tree.unflatten(structure, leaves)

    def gradients(self, gradients: Any, params: Any) -> Any:
        """Guards gradients that the user's own code will apply."""
        names, leaves = named_leaves(gradients)
        if not leaves:
            return gradients
        station, tentative = self._station(names, leaves), self._automatic
        entered = _markers.mark(_markers.ENTER, Update(station, tentative=tentative), leaves)
        given = Operands(entered, [], [], leaves, [], _aligned(params, names, leaves))
        return _replace(gradients, _leave(station, given, names, bare=True, tentative=tentative))

    def _station(self, names: list[str], gradients: list[Any]) -> Station:
        key = _signature(names, gradients)
        if key not in self._stations:
            self._stations[key] = Station(self.guard, _shown(names), key[1])
        return self._stations[key]


def nested(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a transformation's function, so that `nanguard run` leaves its parts alone."""
    nesting.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        nesting.depth -= 1


def _signature(names: list[str], leaves: list[Any]) -> tuple[tuple[str, ...], _markers.Shapes]:
    return tuple(names), tuple(leaf.shape for leaf in leaves)


def _shown(names: list[str]) -> tuple[str, ...]:
    return tuple(name or "params" for name in names)


def _leave(station: Station, given: Operands, names: list[str], **details: Any) -> list[Any]:
    tag = Update(station, tuple(map(len, given)), _shown(names), site=current_site(), **details)
    return _markers.mark(_markers.LEAVE, tag, [each for group in given for each in group])


def _replace(tree: Any, inexact: Sequence[Any]) -> Any:
    fresh = iter(inexact)
    return jax.tree.map(lambda leaf: next(fresh) if is_inexact(leaf) else leaf, tree)


def _aligned(tree: Any, names: list[str], gradients: list[Any]) -> list[Any]:
    """The tree's leaf for each gradient. Equinox passes whole models, with more leaves."""
    known = dict(zip(*named_leaves(tree), strict=True))
    found = [known.get(name) for name in names]
    fits = (
        each is not None and each.shape == g.shape for each, g in zip(found, gradients, strict=True)
    )
    return found if all(fits) else []


class _Entry(NamedTuple):
    place: int  # among the leaves of the new state
    name: str
    new: Any
    old: Any


def _entries(new: Any, old: Any) -> Iterator[_Entry]:
    """The arrays of an optimizer's state that have an old value to go back to."""
    before = dict(jax.tree.leaves_with_path(old))
    names = named_leaves(new, lambda _: True)[0]
    for at, (path, leaf) in enumerate(jax.tree.leaves_with_path(new)):
        previous = before.get(path)
        known = _is_array(previous) or isinstance(previous, int | float)
        if _is_array(leaf) and known and jnp.shape(previous) == leaf.shape:
            yield _Entry(at, f"opt_state.{names[at]}".rstrip("."), leaf, previous)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)
