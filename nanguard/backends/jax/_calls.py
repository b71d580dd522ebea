"""The host's turn around each call of a guarded program: read the journals, report, recover."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from nanguard.backends.jax import _internals, _markers, _measure, _snapshot
from nanguard.backends.jax._graph import markers_in
from nanguard.backends.jax._markers import Shapes
from nanguard.backends.jax._program import Program
from nanguard.backends.jax._rewrite import covers
from nanguard.backends.jax._station import Station
from nanguard.core.incident import NonFiniteError
from nanguard.core.journal import Journal, JournalReader
from nanguard.core.monitor import Case
from nanguard.guard.losses import loss_value
from nanguard.guard.sandbox import replaying
from nanguard.reporting.reporter import Batch

_KEPT_SOURCES = 16
_ACTIVE = frozenset({_markers.LOSS, _markers.ENTER, _markers.LEAVE})
_JIT_OPTIONS = ("donated_invars", "in_shardings", "out_shardings", "in_layouts", "out_layouts")


class Source(NamedTuple):
    """A computation of gradients that was a call of its own, before the update's."""

    shapes: Sequence[Shapes | None]
    loss: Callable[[], float | None]
    weight: Any  # one of its arguments, which tells whether the weights have changed since
    program: Program | None
    again: Any  # the program's arguments, or else a function that repeats it


class Attempt(NamedTuple):
    station: Station
    program: Program
    healthy: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sources: deque[Source] = deque(maxlen=_KEPT_SOURCES)
        self.observed: float | None = None  # the loss of the coming update
        self.attempts: list[Attempt] | None = None  # of the watched step that is running
        self.batch: Callable[[], Batch] | None = None
        self.last: list[Attempt] = []
        self.returned: dict[int, tuple[int, weakref.ref[Any]]] = {}  # loose results, by id


thread = _Thread()
_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


@functools.cache
def install() -> None:
    _internals.intercept_jit(_runner_for)


def _runner_for(parameters: dict[str, Any]) -> _internals.Runner | None:
    jaxpr = parameters["jaxpr"]
    # A jaxpr of "high" types comes here again once JAX has lowered them to arrays.
    if _ACTIVE.isdisjoint(markers_in(jaxpr)) or jaxpr.jaxpr.is_high:
        return None
    known = _programs.setdefault(jaxpr, {})
    key = tuple(parameters[name] for name in _JIT_OPTIONS)
    program = known.get(key) or known.setdefault(key, Program(parameters))
    return functools.partial(_call, program)


@_markers.marker.def_impl
def _run_marker(*operands: Any, kind: str, tag: Any, lanes: int) -> list[Any]:
    """A marker outside `jit`."""
    if kind == _markers.LOSS and tag is None and not replaying():
        thread.observed = loss_value(operands[0])
    idle = kind not in (_markers.ENTER, _markers.LEAVE) or tag.tentative or replaying()
    if idle or (kind == _markers.ENTER and not tag.station.prepares):
        return _markers.passed_on(operands, kind, tag)
    with jax.disable_jit(False):
        return _alone(kind, tag, lanes)(*operands)


@functools.lru_cache(maxsize=32)
def _alone(kind: str, tag: Any, lanes: int) -> Any:
    def update(*operands: Any) -> list[Any]:
        return _markers.marker.bind(*operands, kind=kind, tag=tag, lanes=lanes)

    return jax.jit(update)


def remember(source: Source) -> None:
    """Several in a row on the same weights are an accumulation; older ones are of no more use."""
    if thread.sources and thread.sources[-1].weight is not source.weight:
        thread.sources.clear()
    thread.sources.append(source)


def _call(program: Program, *args: Any) -> list[Any]:
    stations = program.updated
    sources = [] if program.losses else _sources_for(list(program.layouts))
    if program.whole:
        for station in stations:
            station.monitor.snapshot_if_due(
                lambda: _snapshot.capture([args[pair.old] for pair in program.state])
            )
    head = program.head(_loss_so_far(sources) if program.layouts else None)
    results, journals, losses = program.run(head, *args)
    if not stations:
        if program.losses:
            weight = next((each for each in args if _markers.is_inexact(each)), None)
            mean = functools.partial(_mean, losses)
            remember(Source(program.losses, mean, weight, program, args))
        return results

    thread.observed = None
    thread.sources.clear()
    cases = {s: _read(s, program, each) for s, each in zip(stations, journals, strict=False)}
    thread.last = [Attempt(s, program, not found) for s, found in cases.items()]
    if thread.attempts is not None:
        thread.attempts += thread.last
    if any(cases.values()):
        _recover(program, head, args, results, sources, cases)
    thread.returned = {id(results[at]): (at, weakref.ref(results[at])) for at in program.loose}
    return results


def _sources_for(stations: list[Station]) -> list[Source]:
    return [
        source
        for source in thread.sources
        if any(covers(loss, station) for loss in source.shapes for station in stations)
    ]


def _loss_so_far(sources: list[Source]) -> float | None:
    if thread.observed is not None:
        return thread.observed
    return sources[-1].loss() if sources else None


def _mean(losses: Any) -> float | None:
    total, count = np.asarray(losses).tolist()
    return total / count if count else None


def _read(station: Station, program: Program, written: Journal) -> list[Case]:
    """Waits for the step: the one host sync of a call."""
    monitor = station.monitor
    station.state_before, station.has_run, monitor.changed = monitor.state, True, False
    counters, state, steps = map(np.asarray, written[:3])
    incidents = np.asarray(written.incidents) if counters[1] else None
    reader = JournalReader(monitor, program.layouts[station])
    cases = reader.read(Journal(counters, state, steps, incidents))
    station.guard._queue(monitor, ())
    for case in cases if station.guard._distributed() else ():
        case.evidence.origin = case.evidence.origin or 0  # so that one process speaks for all
    return cases


def _recover(
    program: Program,
    head: np.ndarray,
    args: Sequence[Any],
    results: list[Any],
    sources: list[Source],
    cases: dict[Station, list[Case]],
) -> None:
    before = _undonated(program, args, results)
    stop = None
    for station, found in cases.items():
        for case in found:
            replay = None
            with station.guard._shield("the diagnosis"):
                from nanguard.backends.jax._replay import replay_for  # seldom needed

                replay = replay_for(program, head, before, sources, station, case)
            station.guard._queue(station.monitor, [case])
            station.guard._splits = program.splits(before)
            try:
                station.guard._settle(replay=replay, batch=_batch(program, before))
            except NonFiniteError as error:
                stop = stop or error
    if stop is not None:
        for pair in program.plan.pairs:
            if is_deleted(args[pair.old]):
                _internals.revive(args[pair.old], results[pair.new])
        raise stop.with_traceback(None)
    if not program.loops and any(station.monitor.skipped for station in cases):
        _put_back_what_was_fed_back(program, args, results)
    for station in cases if program.whole else ():
        snapshot, station.restored = station.restored, None
        if snapshot is not None:
            restored = snapshot.replace([results[pair.new] for pair in program.state])
            for pair, value in zip(program.state, restored, strict=True):
                results[pair.new] = value


def _undonated(program: Program, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """The arguments as they were, or None. A skip has returned what was donated, unchanged."""
    skipped = not program.loops and all(each.monitor.skipped for each in program.updated)
    returned = {pair.old: results[pair.new] for pair in program.state} if skipped else {}
    return [returned.get(at) if is_deleted(each) else each for at, each in enumerate(args)]


def _batch(program: Program, args: list[Any]) -> Batch:
    if thread.batch is not None:
        return thread.batch()
    state = {pair.old for pair in program.state}
    return tuple(each for at, each in enumerate(args) if at not in state and program.whole), {}


def _put_back_what_was_fed_back(program: Program, args: Sequence[Any], results: list[Any]) -> None:
    """A result that the last call returned and this one took is state, whatever its jaxpr says."""
    for old in args:
        at = place_among_last_results(old)
        if at is None or at not in program.loose or is_deleted(old):
            continue
        # A scalar may be the clock that picks the data, and so goes on if it can.
        new = results[at]
        if new.shape == old.shape and (old.ndim or _measure.spoiled(new, old)):
            results[at] = old


def place_among_last_results(value: Any) -> int | None:
    at, alive = thread.returned.get(id(value), (None, None))
    return at if alive is not None and alive() is value else None


def is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()
