"""All that protection knows of explaining. `_protect` imports no other module of this folder."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nanguard.backends.torch._explain.replay import reach_update
from nanguard.backends.torch._explain.step_call import LastStepFunction, TorchCall
from nanguard.backends.torch._explain.tracing import tracer
from nanguard.backends.torch._explain.update import BadUpdate, UpdateReplay
from nanguard.backends.torch._protect.parameters import Named, Parameters
from nanguard.backends.torch._thread import thread
from nanguard.core.measurements import Fault, Role
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Replayable
from nanguard.guard.step import StepCall
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Tracker

__all__ = [
    "BadUpdate",
    "Explainer",
    "before_backward",
    "call_paused",
    "mark",
    "paused",
    "reach_update",
    "stop_unless_needed",
    "watched_call",
]

T = TypeVar("T")

_NOTHING = contextlib.nullcontext()


def paused() -> contextlib.AbstractContextManager[None]:
    """Keeps nanguard's own operations out of the record of the running step."""
    return _NOTHING if thread.recorder is None else thread.recorder.paused()


def call_paused(function: Callable[..., T], *args: Any) -> T:
    """Like `paused`, for every step's work, since `with` costs more than a call."""
    if thread.recorder is None:
        return function(*args)
    with thread.recorder.paused():
        return function(*args)


def before_backward() -> StepCall | None:
    """Notes a backward pass. Returns the call that can repeat it, for `BadUpdate.calls`."""
    if thread.recorder is not None:
        tracer().before_backward()
    return thread.call


def watched_call() -> StepCall | None:
    """The watched step that is running. Its incidents must wait until it has returned."""
    call: Any = thread.call
    return call if call is not None and call.is_running else None


def stop_unless_needed() -> None:
    """Ends the tracing of this thread's steps, if all optimizers that wanted it are gone."""
    tracer().stop_unless_needed()


def mark(role: Role, faults: Sequence[Fault], among: Named) -> None:
    """Shows a running recorder the tensors that went bad outside the backward pass."""
    if thread.recorder is not None:
        bad = {fault.name for fault in faults if fault.role is role}
        thread.recorder.target(role, [t for name, t in zip(*among, strict=True) if name in bad])


class Explainer:
    """Follows the updates of one protected optimizer, so that a bad one can be explained."""

    def __init__(self, supervisor: Supervisor, tracker: Tracker, parameters: Parameters) -> None:
        self.parameters = parameters
        self.warn_on_error = supervisor.warn_on_error
        self._supervisor = supervisor
        self._tracker = tracker
        self._closures = LastStepFunction()
        if supervisor.run is None:
            tracer().reset()  # What an earlier run left armed is not for this one.

    def start(self) -> None:
        if self._supervisor.wants_trace(self._tracker.step):
            tracer().enrol(self)

    def stop(self) -> None:
        tracer().dismiss(self)

    def before_closure(self, closure: Callable[[], Any]) -> StepCall | None:
        """Returns what can repeat this evaluation, for `BadUpdate.closure`."""
        if not self._tracker.policy.replay:
            return None
        return TorchCall(closure, self._closures.read(closure), (), {})

    def after_update(self) -> None:
        """Call after an update that had no incident."""
        self._count_update()
        self._go_on()

    def after_incident(self, pending: PendingIncident, update: BadUpdate) -> Replayable:
        """Call in place of `after_update`. The result goes to `Supervisor.report`."""
        source = UpdateReplay(self, pending, update, self._go_on)
        self._count_update()
        return source

    @staticmethod
    def _count_update() -> None:
        call = thread.call
        if isinstance(call, TorchCall):
            if call.is_running:
                call.updates += 1
            else:
                thread.call = None

    def _go_on(self) -> None:
        wanted = self._supervisor.wants_trace(self._tracker.step)
        if wanted or thread.recorder or thread.tracer_waits:
            tracer().after_update(self, wanted)
