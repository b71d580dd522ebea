"""Marks updates and losses in their traces. `dispatch.py` takes the compiled calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from nanguard.backends.jax import _internals
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._hooked import calls
from nanguard.backends.jax._hooked.watch import WatchedStep, judge_again
from nanguard.backends.jax._moments import DIFFERENTIATING, GUARDING
from nanguard.backends.jax._protect.by_hand import guard_if_training
from nanguard.backends.jax._protect.gradients import automatic, marking_gradients
from nanguard.backends.jax._protect.script_variables import JaxReader
from nanguard.backends.jax._protect.transform import GuardedTransform
from nanguard.backends.jax._protect.update import Operands, UpdateTag
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._thread import place_among_last_results, thread
from nanguard.core.measurements import Measurements
from nanguard.core.pending import PendingIncident
from nanguard.guard.losses import loss_value
from nanguard.guard.step import replaying


class HookedSupervisor(JaxSupervisor):
    variable_reader = JaxReader()

    def start(self) -> None:
        super().start()
        automatic.start(GuardedTransform(self, "written by hand", automatic=True).gradients)

    def dismiss(self) -> None:
        super().dismiss()
        automatic.stop()
        thread.unguarded_gradients.clear()

    def hold(self, *holders: object) -> None:
        for holder in holders:
            GUARDING.apply(holder)
            DIFFERENTIATING.apply(holder)

    def poll(self) -> None:
        if not replaying():
            calls.settle(self)

    def on_uncaught(self, error: BaseException) -> None:
        self.poll_without_raising()

    def trace_hint(self, pending: PendingIncident) -> str:
        return "this step was not replayed; nanguard.explain(step, ...) finds the line and cause"

    def watch(self, step: Callable[..., Any]) -> WatchedStep:
        return step if isinstance(step, WatchedStep) else WatchedStep(self, step)

    def observe(self, loss: Any) -> None:
        if not _internals.at_top_level():
            markers.show_loss(loss)
        elif place_among_last_results(loss) is not None:  # the loss of the update just made
            calls.settle()
            judge_again(self, thread.last_updates, Measurements(loss_value(loss)))
        elif not replaying():
            self.observed.add(loss_value(loss))

    show_scale = staticmethod(markers.show_scale)

    def seeing_loss(self) -> contextlib.AbstractContextManager[object]:
        return marking_gradients()

    def on_init(self, weights: Sequence[Any]) -> bool:
        if _internals.at_top_level():
            calls.settle()  # It may hold the last model's memory.
        return _internals.at_top_level()

    def enter(self, tag: UpdateTag, operands: Sequence[Any]) -> list[Any]:
        return markers.mark(markers.ENTER, tag, operands)

    def leave(self, tag: UpdateTag, given: Operands) -> list[Any]:
        if tag.tentative and _internals.at_top_level():
            return guard_if_training(tag, given.params, given.gradients)
        return markers.mark(markers.LEAVE, tag, [each for group in given for each in group])
