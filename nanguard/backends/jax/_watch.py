"""`Guard.watch`: what only the host can see of a step, namely its arguments and its result."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from nanguard.backends.jax import _gradients, _internals, _snapshot
from nanguard.backends.jax._calls import Attempt, is_deleted, thread
from nanguard.backends.jax._carried import Carried, loss_in
from nanguard.core.measurements import Fault, Measurements
from nanguard.diagnosis.investigator import Replay
from nanguard.guard.losses import loss_value
from nanguard.guard.reachable import ReachableNames
from nanguard.reporting.reporter import Batch

if TYPE_CHECKING:
    from nanguard.backends.jax._guard import Guard


class Watched:
    """A step under a guard. A jitted one keeps `lower` and its other attributes."""

    def __init__(self, guard: Guard, step: Callable[..., Any]) -> None:
        functools.update_wrapper(self, step, updated=())
        self._guard, self._step = guard, step
        self._scope = ReachableNames(step)
        self._whole = False  # whether the last step was one compiled function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_step"), name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if thread.attempts is not None or not _internals.at_top_level():
            with _gradients.look():
                return self._step(*args, **kwargs)
        carried = Carried((args, kwargs), None if self._whole else self._scope)
        attempts = thread.attempts = []
        thread.batch = functools.partial(_surviving, args, kwargs)
        try:
            with _gradients.look():
                result = self._step(*args, **kwargs)
        finally:
            thread.attempts = thread.batch = None
        if not attempts:
            return result
        self._whole, loss = all(each.program.whole for each in attempts), None
        with self._guard._shield("reading the step's result"):
            found = loss_in(result)
            loss = None if found is None else loss_value(found)
        if self._whole and (not all(each.healthy for each in attempts) or _is_finite(loss)):
            return result
        return self._finish(attempts, carried.after(result), loss, args, kwargs)

    def _finish(self, attempts: list[Attempt], state: Carried, loss: Any, *batch: Any) -> Any:
        """Does on the host what the graph does for a step that it sees whole."""
        stations = list(dict.fromkeys(each.station for each in attempts))
        # The arguments of a function that trains for an epoch are not the state before one step.
        single = len(stations) == len(attempts) and not any(a.program.loops for a in attempts)
        undoable = single and bool(state.old) and not any(map(is_deleted, state.old))
        for station in stations if undoable and not self._whole else ():
            station.monitor.step -= 1  # the snapshot is of the state before this step
            station.monitor.snapshot_if_due(lambda: _snapshot.capture(state.old))
            station.monitor.step += 1
        faults = [] if self._whole or not undoable else state.faults()
        replay = functools.partial(self._replay, state, *batch)
        judge_late(self._guard, attempts, loss, faults, undoable, replay, _surviving(*batch))
        for station in stations:
            snapshot, station.restored = station.restored, None
            if snapshot is not None and undoable:
                return state.with_values(snapshot.replace(state.new))
        if undoable and all(station.monitor.skipped for station in stations):
            return state.with_values(state.old)
        if faults and self._guard._policy.action == "sanitize":
            return state.without(faults)
        return state.result

    def _replay(self, state: Carried, args: Any, kwargs: Any) -> Any:
        from nanguard.backends.jax._replay import replay_step

        return replay_step(self._step, state, args, kwargs)


def judge_late(
    guard: Guard,
    attempts: Sequence[Attempt],
    loss: Any,
    faults: Sequence[Fault] = (),
    undoable: bool = False,
    replay: Replay | None = None,
    batch: Batch | None = None,
) -> None:
    """Judges a step again, where what it returned is bad although the graph saw nothing wrong."""
    mine = [each for each in attempts if each.station.guard is guard and not each.program.loops]
    if not mine or not all(each.healthy for each in attempts) or (_is_finite(loss) and not faults):
        return
    station = mine[-1].station
    monitor = station.monitor
    monitor.step, monitor.state = monitor.step - 1, station.state_before
    evidence = Measurements(loss, faults=faults)
    guard._conclude(monitor, evidence, monitor.judge(evidence.reading()))
    if not undoable:
        monitor.skipped = False
        if guard._cases[-1].action == "skip":
            guard._cases[-1].action = "warn"  # the update has been made, and cannot be undone
    guard._settle(replay=replay if undoable else None, batch=batch)


def _surviving(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """The arguments, with None for those that were donated."""

    def alive(value: Any) -> Any:
        return None if any(map(is_deleted, jax.tree.leaves(value))) else value

    return tuple(map(alive, args)), {name: alive(value) for name, value in kwargs.items()}


def _is_finite(loss: float | None) -> bool:
    return loss is None or math.isfinite(loss)
