"""Makes protected transformations and guarded gradient functions, with or without hooks."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from nanguard.backends.jax._protect.transform import (
    GuardedFunction,
    GuardedTransform,
    UpdateSupervisor,
    with_functions,
)
from nanguard.backends.jax._thread import user_guarded
from nanguard.backends.jax._versions import is_distributed


class JaxSupervisor(UpdateSupervisor):
    """`_hooked` and `_public` each have a subclass, and `_modes.py` chooses between them."""

    framework = "jax"
    installed: JaxSupervisor | None = None  # the one of `nanguard.install`, while that lasts

    def set_up(self) -> None:
        self._hand_written: dict[Hashable, GuardedTransform] = {}
        # Under `install`, the guard of each of the script's transformations.
        self.transforms: weakref.WeakKeyDictionary[object, GuardedTransform] = (
            weakref.WeakKeyDictionary()
        )

    def start(self) -> None:
        """Makes this the supervisor of `nanguard.install`."""
        JaxSupervisor.installed = self

    def dismiss(self) -> None:
        JaxSupervisor.installed = None
        self.transforms.clear()

    def hold(self, *holders: object) -> None:
        """Keeps JAX patched for as long as one of `holders` lives.

        A supervisor cannot be the holder: traces name it, and JAX's caches keep those alive.
        """

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError

    def observe(self, loss: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def show_scale(scale: Any) -> None:
        raise NotImplementedError

    def seeing_loss(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the guard sees the loss of each `jax.grad`, where it can."""
        return contextlib.nullcontext()

    def protect(self, tx: Any) -> Any:
        if type(tx.update) is GuardedFunction:
            return tx
        guarded = GuardedTransform(self)
        init, update = (
            GuardedFunction(guarded.init, tx.init),
            GuardedFunction(guarded.update, tx.update),
        )
        return with_functions(tx, init, update)

    def value_and_grad(
        self, fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, **options: Any
    ) -> Callable[..., Any]:
        differentiate = jax.value_and_grad(fun, argnums, has_aux, **options)
        # `guard.grad(f)` is often written inside the step, with a new closure each time.
        inner = getattr(fun, "func", fun)
        key: Any = getattr(inner, "__code__", type(inner))
        transform = self._hand_written.get(key) or self._hand_written.setdefault(
            key, GuardedTransform(self)
        )

        @functools.wraps(fun)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self.seeing_loss(), user_guarded():
                value, gradients = differentiate(*args, **kwargs)
            chosen = (
                args[argnums] if isinstance(argnums, int) else tuple(args[at] for at in argnums)
            )
            return value, transform.gradients(gradients, chosen)

        return guarded

    @staticmethod
    def rank() -> int:
        return jax.process_index() if is_distributed() else 0

    @staticmethod
    def distributed() -> bool:
        return is_distributed() and jax.process_count() > 1
