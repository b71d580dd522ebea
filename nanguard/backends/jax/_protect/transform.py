"""Puts the markers around an optimizer's update."""

from __future__ import annotations

import copy
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from nanguard.backends.jax._clip import before_clipping
from nanguard.backends.jax._leaves import Shapes, is_inexact, named_leaves
from nanguard.backends.jax._protect.optimizer import Model, ProtectedOptimizer
from nanguard.backends.jax._protect.update import Operands, UpdateTag
from nanguard.backends.jax._thread import thread
from nanguard.core.sites import current_site
from nanguard.guard.supervisor import Supervisor
from nanguard.patching.tracebacks import hide_own_frames

_transforms: weakref.WeakSet[GuardedTransform] = weakref.WeakSet()


def is_model(shapes: Counter[tuple[int, ...]]) -> bool:
    """Whether arrays of these shapes can hold all the weights that some optimizer trains."""
    known = (key[1] for each in list(_transforms) for key in each.signatures())
    return any(each and not Counter(each) - shapes for each in known)


class UpdateSupervisor(Supervisor):
    """What a guarded transformation needs of its supervisor."""

    def on_init(self, weights: Sequence[Any]) -> bool:
        """Whether this `init` really starts a model, and is not traced as part of a step."""
        return not any(isinstance(each, jax.core.Tracer) for each in weights)

    def enter(self, tag: UpdateTag, operands: Sequence[Any]) -> list[Any]:
        """The gradients that the optimizer gets. They come first among `operands`."""
        raise NotImplementedError

    def leave(self, tag: UpdateTag, given: Operands) -> list[Any]:
        """The updates and the new state that the script gets."""
        raise NotImplementedError


class GuardedTransform:
    """A transformation or a gradient function under a guard."""

    def __init__(
        self, supervisor: UpdateSupervisor, name: str = "", *, automatic: bool = False
    ) -> None:
        self._name = name
        self._models: dict[Any, Model] = {}
        self._supervisor = supervisor
        self._automatic = automatic
        self._optimizers: dict[Any, ProtectedOptimizer] = {}
        _transforms.add(self)

    def signatures(self) -> list[tuple[tuple[str, ...], Shapes]]:
        """The names and shapes of each model that it was started for, or has updated."""
        return [*self._models, *(key for key, it in list(self._optimizers.items()) if it.has_run)]

    def init(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        names, leaves = named_leaves(args[0] if args else kwargs.get("params"))
        if self._supervisor.on_init(leaves):
            key, model = _signature(names, leaves), Model.known(leaves) or Model()
            self._models[key] = model
            if key in self._optimizers:
                self._optimizers[key].start_model(model)
        return nested(init, *args, **kwargs)

    def update(
        self, update: Callable[..., Any], /, updates: Any, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        updates = jax.tree.map(lambda g: jnp.asarray(g) if isinstance(g, float) else g, updates)
        names, gradients = named_leaves(updates)
        if not gradients:
            return nested(update, updates, state, *args, **kwargs)
        thread.met_user_guard = not self._automatic
        optimizer = self._optimizer(names, gradients)
        unclipped = before_clipping(gradients)
        shown = [*gradients, *unclipped] if optimizer.policy.spike == "clip" else gradients
        entered = self._supervisor.enter(UpdateTag(optimizer, (len(gradients),)), shown)
        changes, new_state = nested(update, _replace(updates, entered), state, *args, **kwargs)
        if self._automatic and thread.met_user_guard:
            return changes, new_state

        names, steps = named_leaves(changes)  # `optax.lookahead` gives more than it takes
        params = _aligned(args[0] if args else kwargs.get("params"), names, steps)
        entries = list(_entries(new_state, state))
        new, old = [each.new for each in entries], [each.old for each in entries]
        given = Operands(steps, new, old, gradients, unclipped, params)
        results = self._leave(
            optimizer, given, names, state_names=tuple(each.name for each in entries)
        )
        leaves, structure = jax.tree.flatten(new_state)
        for entry, leaf in zip(entries, results[len(steps) :], strict=True):
            leaves[entry.place] = leaf
        return _replace(changes, results[: len(steps)]), jax.tree.unflatten(structure, leaves)

    def gradients(self, gradients: Any, params: Any) -> Any:
        """Guards gradients that the user's own code will apply."""
        names, leaves = named_leaves(gradients)
        if not leaves:
            return gradients
        optimizer, tentative = self._optimizer(names, leaves), self._automatic
        entered = self._supervisor.enter(
            UpdateTag(optimizer, (len(leaves),), tentative=tentative), leaves
        )
        given = Operands(entered, [], [], leaves, [], _aligned(params, names, leaves))
        return _replace(
            gradients, self._leave(optimizer, given, names, hand_written=True, tentative=tentative)
        )

    def _leave(
        self, optimizer: ProtectedOptimizer, given: Operands, names: list[str], **details: Any
    ) -> list[Any]:
        sizes = tuple(map(len, given))
        tag = UpdateTag(optimizer, sizes, _shown(names), site=current_site(), **details)
        return self._supervisor.leave(tag, given)

    def _optimizer(self, names: list[str], gradients: list[Any]) -> ProtectedOptimizer:
        key = _signature(names, gradients)
        if key not in self._optimizers:
            self._optimizers[key] = ProtectedOptimizer(
                self._supervisor, _shown(names), key[1], self._name, self._models.get(key)
            )
        return self._optimizers[key]


class GuardedFunction:
    """`init` or `update` of a protected transformation. Copies of a train state share it."""

    def __init__(self, guarded: Callable[..., Any], function: Callable[..., Any]) -> None:
        self._guarded, self._function = guarded, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._guarded(self._function, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error, self._function)
            raise

    def __deepcopy__(self, memo: dict[int, Any]) -> GuardedFunction:
        return self


class _Transformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def with_functions(tx: Any, init: Callable[..., Any], update: Callable[..., Any]) -> Any:
    """A copy of `tx` of the same type: optax goes by that, and `MultiSteps` has more methods."""
    if isinstance(tx, tuple) and hasattr(tx, "_replace"):
        return tx._replace(init=init, update=update)
    try:
        twin = copy.copy(tx)
        if twin is tx:  # a class
            return _Transformation(init, update)
        twin.init, twin.update = init, update
    except (AttributeError, TypeError):
        return _Transformation(init, update)
    return twin


def nested(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a transformation's function, so that `nanguard run` leaves its parts alone."""
    thread.transform_depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        thread.transform_depth -= 1


def _signature(names: list[str], leaves: list[Any]) -> tuple[tuple[str, ...], Shapes]:
    return tuple(names), tuple(leaf.shape for leaf in leaves)


def _shown(names: list[str]) -> tuple[str, ...]:
    return tuple(name or "params" for name in names)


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
    before = dict(jax.tree_util.tree_leaves_with_path(old))
    names = named_leaves(new, lambda _: True)[0]
    for at, (path, leaf) in enumerate(jax.tree_util.tree_leaves_with_path(new)):
        previous = before.get(path)
        known = _is_array(previous) or isinstance(previous, int | float)
        if _is_array(leaf) and known and jnp.shape(previous) == leaf.shape:
            yield _Entry(at, f"opt_state.{names[at]}".rstrip("."), leaf, previous)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)
