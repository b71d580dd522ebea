"""Guards the optax transformations of a script that knows nothing of nanguard."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Hashable
from typing import Any

from nanguard.backends.jax._protect.transform import GuardedFunction, GuardedTransform, nested
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._thread import thread

# Called by themselves, these prepare gradients for an optimizer or track something beside it.
_HELPER_MODULES = ("_clipping", "_constraining", "_adding", "_monitoring", "_reduce_on_plateau")
_HELPERS = ("ema", "identity", "set_to_zero", "stateless", "stateless_with_tree_map")


class _Optimizer:
    """One transformation. Only a call from outside any other is an update of the run."""

    _initialized = False

    def __init__(self) -> None:
        # What the script called to make it, such as `adamw`, is the outermost frame in optax.
        self._name = "optax"
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            if package == "optax" and not frame.f_code.co_name.startswith("_"):
                self._name = f"optax.{frame.f_code.co_name}"
            elif package not in ("optax", "nanguard"):
                break

    def init(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.transform_depth or JaxSupervisor.installed is None:
            return init(*args, **kwargs)
        self._initialized = True
        return self._guarded().init(init, *args, **kwargs)

    def update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if thread.transform_depth or JaxSupervisor.installed is None:
            return update(*args, **kwargs)
        if len(args) < 2 and "state" not in kwargs:  # a custom one, with names of its own
            return nested(update, *args, **kwargs)
        return self._guarded().update(update, *args, **kwargs)

    def _guarded(self) -> GuardedTransform:
        """It is looked up on each call, since a transformation can outlive an installation."""
        supervisor = JaxSupervisor.installed
        assert supervisor is not None
        # One that is made anew in every step, to set its rate, never has `init` called.
        key = self if self._initialized else _Optimizer
        if key not in supervisor.transforms:
            supervisor.transforms[key] = GuardedTransform(supervisor, self._name, automatic=True)
        return supervisor.transforms[key]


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
