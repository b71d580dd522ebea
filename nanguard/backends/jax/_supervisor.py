"""Makes protected transformations and watched steps. `_dispatch.py` takes their compiled calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from nanguard.backends.jax import _internals
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._protect.gradients import marking_gradients, user_guarded
from nanguard.backends.jax._protect.transform import (
    GuardedFunction,
    GuardedTransform,
    with_functions,
)
from nanguard.backends.jax._thread import place_among_last_results, thread
from nanguard.backends.jax._watch import WatchedStep, judge_again
from nanguard.core.measurements import Measurements
from nanguard.core.pending import PendingIncident
from nanguard.guard.losses import loss_value
from nanguard.guard.step import replaying
from nanguard.guard.supervisor import Supervisor


class JaxSupervisor(Supervisor):
    framework = "jax"

    def set_up(self) -> None:
        self._hand_written: dict[Hashable, GuardedTransform] = {}

    @staticmethod
    def rank() -> int:
        return jax.process_index() if jax.distributed.is_initialized() else 0

    @staticmethod
    def distributed() -> bool:
        return jax.distributed.is_initialized() and jax.process_count() > 1

    def trace_hint(self, pending: PendingIncident) -> str:
        return "this step was not replayed; nanguard.explain(step, ...) finds the line and cause"

    def protect(self, tx: Any) -> Any:
        if type(tx.update) is GuardedFunction:
            return tx
        guarded = GuardedTransform(self)
        init, update = (
            GuardedFunction(guarded.init, tx.init),
            GuardedFunction(guarded.update, tx.update),
        )
        return with_functions(tx, init, update)

    def watch(self, step: Callable[..., Any]) -> WatchedStep:
        return step if isinstance(step, WatchedStep) else WatchedStep(self, step)

    def observe(self, loss: Any) -> None:
        if not _internals.at_top_level():
            markers.show_loss(loss)
        elif place_among_last_results(loss) is not None:  # the loss of the update just made
            judge_again(self, thread.last_updates, Measurements(loss_value(loss)))
        elif not replaying():
            self.observed.add(loss_value(loss))

    def value_and_grad(
        self, fun: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool, **options: Any
    ) -> Callable[..., Any]:
        differentiate = jax.value_and_grad(fun, argnums, has_aux, **options)
        # `guard.grad(f)` is often written inside the step, with a new closure each time.
        inner = getattr(fun, "func", fun)
        key = getattr(inner, "__code__", type(inner))
        transform = self._hand_written.get(key) or self._hand_written.setdefault(
            key, GuardedTransform(self)
        )

        @functools.wraps(fun)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with marking_gradients(), user_guarded():
                value, gradients = differentiate(*args, **kwargs)
            chosen = (
                args[argnums] if isinstance(argnums, int) else tuple(args[at] for at in argnums)
            )
            return value, transform.gradients(gradients, chosen)

        return guarded
