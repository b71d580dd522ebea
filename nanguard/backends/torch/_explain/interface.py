"""All that protection knows of explaining. `_protect` imports no other module of this folder."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from nanguard.backends.torch._explain import errors, evaluation
from nanguard.backends.torch._explain.flight import boundaries, kinds
from nanguard.backends.torch._explain.flight.boundaries import flight, logged, unlogged
from nanguard.backends.torch._explain.flight.recording import Flight
from nanguard.backends.torch._explain.replay.plan import Setting
from nanguard.backends.torch._explain.tracing import tracer
from nanguard.backends.torch._explain.update import BadUpdate, Mark, StepLog, UpdateReplay
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._moments import RECORD
from nanguard.backends.torch._protect.parameters import Named, Parameters
from nanguard.backends.torch._releases import RELEASES
from nanguard.backends.torch._thread import thread
from nanguard.core.measurements import Fault, Role
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.log import Entry
from nanguard.guard.step import replaying
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Tracker
from nanguard.reporting.failures import WarnOnError

__all__ = ["BadUpdate", "Mark", "logged", "unlogged"]

T = TypeVar("T")

_MOST_BYTES_IN_A_STEP = 512 << 20  # of the batches whose gradients have accumulated
_IN_A_STEP = kinds.OPAQUE | kinds.BACKWARD | kinds.DIFFERENTIATES
_explainers: weakref.WeakSet[Explainer] = weakref.WeakSet()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps nanguard's own operations out of the log, and out of the trace of a running step."""
    here = flight()
    was_inside = here.inside
    here.leave()
    try:
        with contextlib.nullcontext() if thread.recorder is None else thread.recorder.paused():
            yield
    finally:
        if not was_inside:
            here.come_back()


def call_paused(function: Callable[..., T], *args: Any) -> T:
    """Like `paused`, for every step's work, since `with` costs more than a call."""
    if thread.recorder is not None:
        with paused():
            return function(*args)
    return function(*args) if thread.flight.inside else unlogged(function, *args)


def before_backward(roots: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mark:
    """Logs a call of `torch.autograd.backward`. Call it within `unlogged`."""
    if thread.recorder is not None:
        tracer().before_backward()
    here = thread.flight
    if not here.awake:
        return Mark(None, thread.arguments)
    here.trained, here.log.most_bytes = here.training, _MOST_BYTES_IN_A_STEP
    options = _backward_options(*args, **kwargs)
    return Mark(
        here.mark(torch.autograd.backward, (roots,), options, kinds.BACKWARD), thread.arguments
    )


def _backward_options(
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
    *_later: Any,  # Newer releases pass more, and a replay does without it.
    **_named: Any,
) -> dict[str, Any] | None:
    if grad_tensors is None and inputs is None and not (retain_graph or create_graph):
        return None
    kept = {"retain_graph": retain_graph, "create_graph": create_graph}
    return {"seeds": grad_tensors, "inputs": inputs, **kept}


def replay_backward(backward: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of a backward pass inside a function that is being replayed."""
    if thread.player is None:
        return backward(roots, *args, **kwargs)
    return thread.player.backward(roots, **_backward_options(*args, **kwargs) or {})


def reach_update(closure: Callable[[], Any] | None) -> Any:
    """Takes the place of a protected update inside a function that is being replayed."""
    loss = None if closure is None else closure()
    if thread.player is not None:
        thread.player.reach_update()
    return loss


def note_loss(loss: torch.Tensor) -> None:
    """Call it within `paused`."""
    flight().mark(note_loss, (loss,), None, kinds.LOSS)


def note_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Those of the step that is beginning: its batch, for the passes until the next update."""
    keywords = {key: _shallow(value) for key, value in kwargs.items()} if kwargs else {}
    thread.arguments = tuple(map(_shallow, args)), keywords


def _shallow(argument: Any) -> Any:
    """Steps often take their labels out of the batch, with `pop`."""
    is_container = issubclass(type(argument), (dict, list, UserDict))
    return copy.copy(argument) if is_container else argument


def run_watched(step: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    here = flight()
    updates, thread.watching = here.updates, True
    note_arguments(args, kwargs)
    try:
        return step(*args, **kwargs)
    finally:
        thread.watching = False
        if here.updates != updates:
            thread.arguments = None


def note_metric(supervisor: Supervisor, name: str, value: Any) -> None:
    if not replaying():
        with paused(), supervisor.warn_on_error("the diagnosis"):
            evaluation.on_metric(supervisor, _setting(), name, value)


def on_uncaught(supervisor: Supervisor, error: BaseException) -> None:
    """Every supervisor is shown the error. That of the latest update speaks."""
    latest = _latest()
    if supervisor is latest.supervisor if latest else supervisor.automatic:
        with paused():
            errors.explain_error(supervisor, _setting(), error)


def record(holder: object, supervisor: Supervisor) -> bool:
    """Has the flight recorder on for as long as `holder` lives, if the policy allows replays."""
    if not (supervisor.policy.replay and _works()):
        return False
    RECORD.apply(holder)
    boundaries.hold(holder, functools.partial(_on_bad_number, weakref.ref(supervisor)))
    return True


def stop(holder: object) -> None:
    """Also ends the tracing of this thread's steps, if all optimizers that wanted it are gone."""
    boundaries.release(holder)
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
        self.supervisor = supervisor
        self.tracker = tracker
        self._since = flight().updated  # the log's count at the last update
        if supervisor.run is None:
            tracer().reset()  # What an earlier run left traced is not for this one.

    def start(self) -> None:
        _explainers.add(self)
        log = flight().log
        if not any(
            each.kind & _IN_A_STEP for each in log.all_entries() if each.number >= self._since
        ):
            log.age()  # What came before is no part of a step: the data, and the weights.
            self._since = log.count
        for each in self.parameters.tensors:
            log.known.pop(id(each), None)
        if record(self, self.supervisor):
            boundaries.wake()
        if self._wants_trace():
            tracer().enrol(self)

    def stop(self) -> None:
        _explainers.discard(self)
        boundaries.release(self)
        tracer().dismiss(self)

    def after_update(self) -> None:
        """Call after an update that had no incident."""
        here = flight()
        if here.open is not None:
            here.open.note = (here.open.note or 0) + 1
        log = here.log
        if len(_explainers) == 1:
            log.clear()
        elif id(self) in here.updaters:  # Optimizers may share a forward pass.
            log.age()
            here.updaters.clear()
        here.updaters.add(id(self))
        self._since = log.count
        here.after_update(boundaries.may_run(here))
        if not thread.watching:
            thread.arguments = None
        wanted = self._wants_trace()
        if wanted or thread.recorder or thread.tracer_waits:
            tracer().after_update(self, wanted)

    def set_aside(self) -> StepLog:
        """Call in place of `after_update`, where it is not yet known whether the step was bad."""
        log = self._step_log()
        self.after_update()
        return log

    def after_incident(
        self, pending: PendingIncident, update: BadUpdate, aside: StepLog | None = None
    ) -> Replayable:
        """Call in place of `after_update`. The result goes to `Supervisor.report`."""
        if aside is not None:
            return UpdateReplay(self, pending, update, aside, lambda: None)
        return UpdateReplay(self, pending, update, self._step_log(), self._after_report)

    def _step_log(self) -> StepLog:
        here = flight()
        entries = here.log.all_entries()
        return StepLog(here, entries, self._since, here.updated > self._since, thread.arguments)

    def _after_report(self) -> None:
        here = flight()
        if not here.awake:  # The fault may come again, and is then worth the cost of logging.
            here.pace.refill(after_incident=True)
        self.after_update()
        here.reported = here.log.count

    def _wants_trace(self) -> bool:
        run = self.supervisor.run
        start = run.trace_from if run and versions.CAN_TRACE else None
        return start is not None and self.tracker.step >= start


@functools.cache
def _works() -> bool:
    with WarnOnError()("the flight recorder"):
        RELEASES.probe(RECORD.patches)
        with RECORD.applied():
            return versions.CAN_TRACE
    return False


def _latest() -> Explainer | None:
    return max(list(_explainers), key=lambda each: each.tracker.last_update, default=None)


def _setting() -> Setting:
    return Setting(flight(), [it for each in list(_explainers) for it in each.parameters.models])


def _on_bad_number(
    holders: weakref.ref[Supervisor], here: Flight, entry: Entry, number: float
) -> None:
    latest = _latest()
    supervisor = latest.supervisor if latest else holders()
    if supervisor is not None:
        with paused(), supervisor.warn_on_error("the diagnosis"):
            evaluation.on_read(supervisor, _setting(), entry, number)
