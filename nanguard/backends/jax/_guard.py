"""The public guard for JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nanguard.backends.jax._modes import mode
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.guard.base import BaseGuard, require_function


class Guard(BaseGuard[JaxSupervisor]):
    """Keeps bad steps away from a JAX training run, and explains them."""

    @property
    def _supervisor_type(self) -> type[JaxSupervisor]:  # type: ignore[override]
        return mode().supervisor

    def protect(self, tx: Any) -> Any:
        """Returns the optax transformation with its updates guarded. Its state stays the same.

        Protect the outermost one: inside `optax.MultiSteps`, a NaN would already have been
        accumulated.
        """
        if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
            raise TypeError(
                "protect needs an optax transformation, which has init and update, "
                f"not {type(tx).__name__}"
            )
        protected = self._supervisor.protect(tx)
        self._supervisor.hold(self, protected.update)
        return protected

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `jit`, so that its loss is checked too.

        Without `jit` it also puts back the other state that a skipped step returns.
        """
        require_function(step)
        watched = self._supervisor.watch(step)
        self._supervisor.hold(self, watched)
        return watched

    def observe(self, loss: Any) -> Any:
        """Shows the guard the loss of the coming update, inside `jit` or outside; returns it."""
        if not (isinstance(loss, int | float) or hasattr(loss, "dtype")):
            raise TypeError(f"observe needs a number or an array, not {type(loss).__name__}")
        if isinstance(loss, jax.core.Tracer):
            self._supervisor.hold(self)
        self._supervisor.observe(loss)
        return loss

    def value_and_grad(
        self,
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`jax.value_and_grad` for a hand-written update: each call is a step under the policy.

        The gradients of a skipped step are zero. If the `jit` that takes them also applies them,
        its results are put back whole, momentum included.
        """
        guarded = self._supervisor.value_and_grad(fun, argnums, has_aux, **options)
        self._supervisor.hold(self, guarded)
        return guarded

    def grad(
        self,
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`jax.grad`, guarded like `value_and_grad`."""
        both = self.value_and_grad(fun, argnums, has_aux, **options)

        @functools.wraps(fun)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            value, gradients = both(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return guarded
