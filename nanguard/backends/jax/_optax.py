"""Guards the optax transformations of a script that knows nothing of nanguard."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from nanguard.backends.jax._protect.gradients import automatic
from nanguard.backends.jax._protect.transform import GuardedFunction, GuardedTransform, nested
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._thread import thread
from nanguard.guard.automatic import automatic_supervisor

# Called by themselves, these prepare gradients for an optimizer or track something beside it.
_HELPER_MODULES = ("_clipping", "_constraining", "_adding", "_monitoring", "_reduce_on_plateau")
_HELPERS = ("ema", "identity", "set_to_zero", "stateless", "stateless_with_tree_map")


class AutomaticSupervisor(JaxSupervisor):
    """The supervisor of one `nanguard.install`."""

    def set_up(self) -> None:
        super().set_up()
        self.own: weakref.WeakKeyDictionary[_Optimizer, GuardedTransform] = (
            weakref.WeakKeyDictionary()
        )
        # One that is made anew in every step, to set its rate, never has `init` called.
        self.uninitialized = GuardedTransform(self, automatic=True)

    def start(self) -> None:
        # Until an optimizer shows up, gradients that a jitted step applies by hand are guarded.
        automatic.start(GuardedTransform(self, automatic=True).gradients)

    def dismiss(self) -> None:
        automatic.stop()
        self.own.clear()
        _hook_earlier.cache_clear()


class _Optimizer:
    """One transformation. Only a call from outside any other is an update of the run."""

    _initialized = False

    def init(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.transform_depth or not automatic.active:
            return init(*args, **kwargs)
        self._initialized = True
        return self._guarded().init(init, *args, **kwargs)

    def update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.transform_depth or not automatic.active:
            return update(*args, **kwargs)
        if len(args) < 2 and "state" not in kwargs:  # a custom one, with names of its own
            return nested(update, *args, **kwargs)
        return self._guarded().update(update, *args, **kwargs)

    def _guarded(self) -> GuardedTransform:
        """It is looked up on each call, since a transformation can outlive an installation."""
        automatic.guard_hand_written = None
        supervisor = automatic_supervisor(AutomaticSupervisor)
        if not self._initialized:
            return supervisor.uninitialized
        if self not in supervisor.own:
            supervisor.own[self] = GuardedTransform(supervisor, automatic=True)
        return supervisor.own[self]


class _Hooked(GuardedFunction):
    """Stands in for a transformation's function, and is pickled as that function."""

    def __init__(self, guarded: Callable[..., Any], function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(guarded, function)

    def __reduce__(self) -> Any:
        return next, (iter([self._function]),)


def on_new(create: Callable[..., Any], cls: type, init: Any, update: Any) -> Any:
    return create(cls, *(_hook(init, update) if _needs_hook(init, update) else (init, update)))


def on_function(at: int, get: Callable[[Any], Any], tx: Any) -> Any:
    """Gives `init` (at 0) or `update` (at 1), hooked also if `tx` was made before `install`."""
    init, update = tuple.__getitem__(tx, slice(2))
    if _needs_hook(init, update) and isinstance(init, Hashable) and isinstance(update, Hashable):
        return _hook_earlier(init, update)[at]
    return get(tx)


def on_multi_steps(set_up: Callable[..., None], tx: Any, /, *args: Any, **kwargs: Any) -> None:
    set_up(tx, *args, **kwargs)
    tx.init, tx.update = _hook(tx.init, tx.update)


def on_multi_steps_update(update: Callable[..., Any], tx: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Guards a `MultiSteps` that was made before `install`. A later one is nested by now."""
    return _Optimizer().update(functools.partial(update, tx), *args, **kwargs)


def _hook(init: Callable[..., Any], update: Callable[..., Any]) -> tuple[_Hooked, _Hooked]:
    optimizer = _Optimizer()
    return _Hooked(optimizer.init, init), _Hooked(optimizer.update, update)


# `jax.jit(tx.update)` would trace again if each look-up gave a new function.
_hook_earlier = functools.lru_cache(maxsize=256)(_hook)


def _needs_hook(init: Any, update: Any) -> bool:
    if isinstance(update, GuardedFunction) or not (callable(init) and callable(update)):
        return False
    module = getattr(update, "__module__", None) or ""
    maker = getattr(update, "__qualname__", "").partition(".")[0]
    return not (
        module.startswith("optax.") and (module.endswith(_HELPER_MODULES) or maker in _HELPERS)
    )
