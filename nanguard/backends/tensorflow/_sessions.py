"""Guarded updates in v1 graphs, and the host's part in each `Session.run` of one."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nanguard.backends.tensorflow import _replay
from nanguard.backends.tensorflow._errors import CheckFailed
from nanguard.backends.tensorflow._passes import notes_of
from nanguard.backends.tensorflow._session_graph import Station
from nanguard.backends.tensorflow._session_plan import Plan, make_plan, names_in
from nanguard.backends.tensorflow._variables import SessionStore
from nanguard.core.incident import NonFiniteError
from nanguard.core.monitor import Case
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace


@dataclass
class _Account:
    store: SessionStore
    plans: dict[tuple[frozenset[str], ...], Plan] = field(default_factory=dict)
    # Threads may share a session, and must not share a half-read journal.
    lock: threading.RLock = field(default_factory=threading.RLock)


_accounts: weakref.WeakKeyDictionary[Any, _Account] = weakref.WeakKeyDictionary()


def on_run(
    original: Any, session: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any
) -> Any:
    notes = notes_of(session.graph)
    if notes is None or not notes.stations:
        return original(session, fetches, feed_dict, *args, **kwargs)
    if session not in _accounts:
        _accounts[session] = _Account(SessionStore(session, original))
    account = _accounts[session]
    wanted = names_in(session.graph, fetches), names_in(session.graph, list(feed_dict or ()))
    if wanted not in account.plans:
        account.plans[wanted] = make_plan(session.graph, *wanted)
    plan = account.plans[wanted]
    if not plan.stations:
        return original(session, fetches, feed_dict, *args, **kwargs)
    feed = dict.fromkeys(plan.unavailable, 0.0) | {check.armed: False for check in plan.checks}
    feed.update(feed_dict or {})
    run = _Run(session, account.store, plan, feed)
    with account.lock:
        run.prepare()
    draws = [each.draws if each in plan.drawing else [] for each in plan.stations]
    everything = fetches, draws, [each.counts for each in plan.checks]
    result, draws, counts = original(session, everything, feed, *args, **kwargs)
    with account.lock:
        bad = run.settle(draws)
    for check, found in zip(plan.checks, counts, strict=True):
        if found.any() and not bad:
            raise CheckFailed(check.name, found)
    return result


def on_make_callable(
    original: Any, session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
) -> Any:
    """Without a feed list, TensorFlow's callable goes past `Session.run`."""
    call = original(session, fetches, feed_list, accept_options)
    notes = notes_of(session.graph)
    if feed_list or notes is None or not notes.stations:
        return call
    return functools.partial(session.run, fetches)


class _Run:
    def __init__(self, session: Any, store: SessionStore, plan: Plan, feed: Any) -> None:
        self._session, self._store, self._plan, self._feed = session, store, plan, feed
        self._gates = list({station.gate: None for station in plan.stations})
        # What a replay must see as it was. A skip leaves the weights alone; other policies do not.
        self._kept = list(plan.buffers)
        for gate in self._gates:
            if gate.replay_needs_copies:
                self._kept += gate.weights
        self._before: list[Any] = []

    def prepare(self) -> None:
        for gate in self._gates:
            gate.store = self._store
            gate.add_buffers(self._plan.buffers)
            gate.prepare()
        self._before = self._store.read(self._kept)

    def settle(self, draws: Sequence[Any]) -> bool:
        """True if a step was bad."""
        error, bad = None, False
        for station, drawn in zip(self._plan.stations, draws, strict=True):
            gate = station.gate
            cases = gate.collect()
            if cases:
                bad |= cases[-1].kind != "spike"
                self._restore_buffers(cases[-1])
            replay = None
            if station in self._plan.replayable and len(cases) == 1:
                replay = functools.partial(self._replay, station, drawn)
            try:
                gate.guard._settle(replay=replay, batch=self._batch() if cases else None)
            except NonFiniteError as stop:
                error = error or stop
        if error is not None:
            raise error
        return bad

    def _restore_buffers(self, case: Case) -> None:
        buffers = self._plan.buffers
        if case.action in ("skip", "raise"):
            self._store.write(buffers, self._before[: len(buffers)])
        elif case.action == "sanitize":
            pairs = zip(self._store.read(buffers), self._before, strict=False)
            self._store.write(buffers, [now if measure(now).finite else old for now, old in pairs])

    def _batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The user's feed, as one dict by the tensors' names."""
        named = {getattr(each, "name", str(each)): value for each, value in self._feed.items()}
        return ({name: value for name, value in named.items() if "nanguard" not in name},), {}

    def _replay(self, station: Station, drawn: Sequence[Any]) -> Trace:
        from nanguard.backends.tensorflow._recorder import trace_session

        feed = {**dict(zip(station.drawn, drawn, strict=False)), **self._feed}
        after = self._store.read(self._kept)
        self._store.write(self._kept, self._before)
        try:
            trace = trace_session(self._session, feed, station.targets)
        finally:
            self._store.write(self._kept, after)
        if len(self._plan.stations) > 1:
            trace.inexact = trace.inexact or _replay.LATER_STATE
        return trace
