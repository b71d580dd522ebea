"""Guards updates without hooks: the decision is traced into the script's own step."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from nanguard.backends.jax import _versions
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.update import Operands, UpdateTag, select
from nanguard.backends.jax._public import gate
from nanguard.backends.jax._public.updates import UpdateLog
from nanguard.backends.jax._public.watch import WatchedStep
from nanguard.backends.jax._thread import thread
from nanguard.core import rules
from nanguard.core.pending import PendingIncident
from nanguard.guard.losses import loss_value
from nanguard.reporting.console import say


class PublicSupervisor(UpdateLog):
    reason = ""  # why there are no hooks

    def set_up(self) -> None:
        super().set_up()
        spike = "ignore" if self.policy.spike == "ignore" else "warn"
        self.policy = dataclasses.replace(self.policy, spike=spike, rollbacks=0)
        self._traced_losses: list[Any] = []

    def start(self) -> None:
        super().start()
        jax.clear_caches()  # so that a step that has run already is traced again

    def dismiss(self) -> None:
        super().dismiss()
        jax.clear_caches()

    def trace_hint(self, pending: PendingIncident) -> str:
        return f"the line and the cause are not known, since {self.reason}"

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        return step if isinstance(step, WatchedStep) else WatchedStep(self, step)

    def observe(self, loss: Any) -> None:
        if isinstance(loss, jax.core.Tracer):
            self._traced_losses = [*self._traced_losses[-63:], loss]
        else:
            self.observed.add(loss_value(loss))

    @staticmethod
    def show_scale(scale: Any) -> None:
        thread.loss_scale = scale

    def enter(self, tag: UpdateTag, operands: Sequence[Any]) -> list[Any]:
        with _versions.unrestricted():
            return gate.sanitized(operands) if self.policy.action == "sanitize" else list(operands)

    def leave(self, tag: UpdateTag, given: Operands) -> list[Any]:
        _say_unhooked(self.reason)
        with _versions.unrestricted():
            return self._decide(tag, given)

    def _decide(self, tag: UpdateTag, given: Operands) -> list[Any]:
        sample = given.gradients[0]
        loss, scale = self._take_loss(sample), thread.loss_scale
        thread.loss_scale = None
        others = gate.watched(tag, given)
        apply, summary = gate.judge(
            tag,
            given,
            others,
            jnp.float32(0 if loss is None else loss),
            jnp.float32(0 if scale is None else scale),
        )
        names, limit = [each[:2] for each in others], measure.limit_for(given.gradients)
        reading = gate.Reading(tag, names, loss is not None, limit)
        if isinstance(apply, jax.core.Tracer) or isinstance(summary.counts, jax.core.Tracer):
            self.expects_callbacks = True
            jax.debug.callback(functools.partial(self.on_callback, reading), summary)
        else:
            self.account(reading, summary)
        return select(apply, given.updates, given.new_state, given.old_state)

    def _take_loss(self, gradient: Any) -> Any:
        traced, self._traced_losses = self._traced_losses, []
        if not isinstance(gradient, jax.core.Tracer):
            return rules.mean_loss(self.observed.take(self))
        losses = [jnp.mean(each) for each in traced if _versions.in_same_trace(each, gradient)]
        return sum(losses) / len(losses) if losses else None


@functools.cache
def _say_unhooked(reason: str) -> None:
    say(
        f"JAX {jax.__version__} gets protection alone, since {reason}. Bad updates of optax are "
        "skipped and reported, but not explained. There is no rollback, a spike is only warned "
        "of, and the loss and state such as batch statistics are checked only under Guard.watch"
    )
