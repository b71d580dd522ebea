"""Guards every optimizer of an unmodified script, for `nanguard run`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from nanguard.backends.jax import _gradients, _markers
from nanguard.backends.jax._guard import Guard, _Guarded
from nanguard.backends.jax._update import Ward, nested, nesting
from nanguard.patching.import_hooks import when_imported

# Called by themselves, these prepare gradients for an optimizer or track something beside it.
_HELPER_MODULES = ("_clipping", "_constraining", "_adding", "_monitoring", "_reduce_on_plateau")
_HELPERS = ("ema", "identity", "set_to_zero", "stateless", "stateless_with_tree_map")


def install() -> None:
    guard = Guard()
    _gradients.hooks.always = True
    # Until an optimizer shows up, gradients that a jitted step applies by hand are guarded.
    _gradients.hooks.guard_bare = Ward(guard, automatic=True).gradients
    when_imported("optax", functools.partial(_patch_optax, guard))
    when_imported("flax.training.dynamic_scale", _patch_dynamic_scale)


class _Optimizer:
    """One transformation. Only a call from outside any other is an update of the run."""

    def __init__(self, guard: Guard, stray: Ward) -> None:
        self._guard = guard
        # One that is made anew in every step, to set its rate, never has `init` called.
        self._ward = stray
        self._own = False

    def init(self, init: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if nesting.depth:
            return init(*args, **kwargs)
        _gradients.hooks.guard_bare = None
        if not self._own:
            self._ward, self._own = Ward(self._guard, automatic=True), True
        return self._ward.init(init, *args, **kwargs)

    def update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if nesting.depth:
            return update(*args, **kwargs)
        if len(args) < 2 and "state" not in kwargs:  # a custom one, with names of its own
            return nested(update, *args, **kwargs)
        _gradients.hooks.guard_bare = None
        return self._ward.update(update, *args, **kwargs)


class _Hooked:
    """Stands in for a transformation's function, and is pickled and copied as that function."""

    def __init__(self, around: Callable[..., Any], function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._call = functools.partial(around, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Hooked:
        return self

    def __reduce__(self) -> Any:
        return next, (iter([self._call.args[0]]),)


def _patch_optax(guard: Guard) -> None:
    optax, stray = sys.modules["optax"], Ward(guard, automatic=True)
    create = optax.GradientTransformation.__new__

    @functools.wraps(create)
    def create_hooked(cls: type, init: Any, update: Any) -> Any:
        hooked = isinstance(update, _Hooked | _Guarded)
        if callable(init) and callable(update) and not (hooked or _is_helper(update)):
            optimizer = _Optimizer(guard, stray)
            init, update = _Hooked(optimizer.init, init), _Hooked(optimizer.update, update)
        return create(cls, init, update)

    optax.GradientTransformation.__new__ = staticmethod(create_hooked)
    set_up = optax.MultiSteps.__init__

    @functools.wraps(set_up)
    def set_up_hooked(self: Any, *args: Any, **kwargs: Any) -> None:
        set_up(self, *args, **kwargs)
        optimizer = _Optimizer(guard, stray)
        self.init = _Hooked(optimizer.init, self.init)
        self.update = _Hooked(optimizer.update, self.update)

    optax.MultiSteps.__init__ = set_up_hooked


def _is_helper(update: Callable[..., Any]) -> bool:
    module = getattr(update, "__module__", None) or ""
    maker = getattr(update, "__qualname__", "").partition(".")[0]
    return module.startswith("optax.") and (module.endswith(_HELPER_MODULES) or maker in _HELPERS)


def _patch_dynamic_scale() -> None:
    scaler = sys.modules["flax.training.dynamic_scale"].DynamicScale
    value_and_grad = scaler.value_and_grad

    @functools.wraps(value_and_grad)
    def scaled(self: Any, *args: Any, **kwargs: Any) -> Any:
        _markers.show_scale(self.scale)
        return value_and_grad(self, *args, **kwargs)

    scaler.value_and_grad = scaled
