"""Guarded updates in v1 graphs, and the host's part in each `Session.run` of one."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain import notices
from nanguard.backends.tensorflow._explain.replay import LATER_STATE
from nanguard.backends.tensorflow._optimizers.by_hand import is_automatic
from nanguard.backends.tensorflow._step.errors import CheckFailed
from nanguard.backends.tensorflow._step.variables import SessionStore
from nanguard.backends.tensorflow._v1 import ancestry, by_hand
from nanguard.backends.tensorflow._v1.evaluation import check_results
from nanguard.backends.tensorflow._v1.graph import SessionUpdate, histogram_switches, updates_in
from nanguard.backends.tensorflow._v1.plan import SessionPlan, make_plan, names_in
from nanguard.backends.tensorflow._v1.source import SessionReplay, batch_of
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import measure
from nanguard.diagnosis import limits
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.failures import is_about_numbers
from nanguard.guard.supervisor import Report, report_all
from nanguard.reporting.console import say


@dataclass
class _SessionState:
    store: SessionStore
    plans: dict[tuple[frozenset[str], ...], SessionPlan] = field(default_factory=dict)
    failed: set[tf.Operation] = field(default_factory=set)
    # Threads may share a session, and must not share a half-read journal.
    lock: threading.RLock = field(default_factory=threading.RLock)


_states: weakref.WeakKeyDictionary[Any, _SessionState] = weakref.WeakKeyDictionary()


def on_run(
    original: Any, session: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if by_hand.plan_for(session, fetches, feed_dict) is not None:
        original = functools.partial(by_hand.run, original)
    if not updates_in(session.graph):
        return _evaluate(original, session, fetches, feed_dict, *args, **kwargs)
    try:
        return _run_guarded(original, session, fetches, feed_dict, *args, **kwargs)
    except tf.errors.InvalidArgumentError as error:
        _note_failure(session, feed_dict or {}, error)
        raise


def _evaluate(
    original: Any, session: Any, fetches: Any, feed_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    result = original(session, fetches, feed_dict, *args, **kwargs)
    if is_automatic() or updates_in(session.graph):
        check_results(session, fetches, feed_dict, result)
    return result


def _note_failure(session: Any, feed: Any, error: Any) -> None:
    """Traces what a failing operation was given now: the session may be closed by the time that
    the error turns out to be uncaught. A script may catch it again and again, hence only once."""
    from nanguard.backends.tensorflow._explain.session import failed_op, trace_failure

    supervisor, failed = notices.addressee(), _states[session].failed
    op = failed_op(session.graph, error)
    if op is None or op in failed or not is_about_numbers(error):
        return
    failed.add(op)
    if supervisor is not None and supervisor.policy.replay:
        slow = functools.partial(say, "looking for a NaN behind this error")
        with contextlib.suppress(Exception, limits.Abandoned), limits.limited(slow):
            trace = trace_failure(session, feed, op)
            notices.note_failure(error, lambda *_: SessionReplay(batch_of(feed), lambda: trace))


def _run_guarded(
    original: Any, session: Any, fetches: Any, feed_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    if session not in _states:
        _states[session] = _SessionState(SessionStore(session, original))
    state = _states[session]
    wanted = names_in(session.graph, fetches), names_in(session.graph, list(feed_dict or ()))
    if wanted not in state.plans:
        state.plans[wanted] = make_plan(session.graph, *wanted)
    plan = state.plans[wanted]
    if not plan.updates:
        return _evaluate(original, session, fetches, feed_dict, *args, **kwargs)
    feed = dict.fromkeys(plan.unavailable, 0.0) | {check.armed: False for check in plan.checks}
    feed.update(dict.fromkeys(histogram_switches(session.graph), False))
    feed.update(feed_dict or {})
    run = _Run(session, state.store, plan, feed)
    with state.lock:
        run.prepare()
    draws = [each.draws if each in plan.drawing else [] for each in plan.updates]
    everything = fetches, draws, [each.counts for each in plan.checks]
    result, draws, counts = original(session, everything, feed, *args, **kwargs)
    with state.lock:
        bad = run.settle(draws, result)
    for check, found in zip(plan.checks, counts, strict=True):
        if found.any() and not bad:
            raise CheckFailed(check.name, found)
    return result


def on_make_callable(
    original: Any, session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
) -> Any:
    """Without a feed list, TensorFlow's callable goes past `Session.run`."""
    call = original(session, fetches, feed_list, accept_options)
    if feed_list or not (updates_in(session.graph) or by_hand.plan_for(session, fetches, None)):
        return call
    return functools.partial(session.run, fetches)


def on_callable_from_options(original: Any, session: Any, options: Any) -> Any:
    """So does the callable by which Keras 2 trains when eager execution is off."""
    if options.tensor_connection or not updates_in(session.graph):
        return original(session, options)
    fetches = list(options.fetch), list(options.target)

    def call(*values: Any, run_metadata: Any = None) -> Any:
        feed = dict(zip(options.feed, values, strict=True))
        return session.run(fetches, feed, options.run_options, run_metadata)[0]

    return call


class _Run:
    """The host's work before and after one `Session.run` that has guarded updates."""

    def __init__(self, session: Any, store: SessionStore, plan: SessionPlan, feed: Any) -> None:
        self._session, self._store, self._plan, self._feed = session, store, plan, feed
        self._targets = list({update.target: None for update in plan.updates})
        # What a replay must see as it was. A skip leaves the weights alone; other policies do not.
        self._kept = list(plan.buffers)
        for target in self._targets:
            if target.replay_needs_copies:
                self._kept += target.weights
        self._before: list[Any] = []

    def prepare(self) -> None:
        for target in self._targets:
            target.store = self._store
            target.add_buffers(self._plan.buffers)
            target.prepare()
        self._before = self._store.read(self._kept)

    def settle(self, draws: Sequence[Any], result: Any) -> bool:
        """True if a step was bad."""
        reports = []
        for update, drawn in zip(self._plan.updates, draws, strict=True):
            incidents = update.target.collect()
            if incidents:
                self._restore_buffers(incidents[-1])
                replay = None
                if update in self._plan.replayable and len(incidents) == 1:
                    replay = functools.partial(self._replay, update, drawn)
                pairs = zip(update.drawn, drawn, strict=False)
                data = {tensor: it for tensor, it in pairs if ancestry.draws_data(tensor.op)}
                source = SessionReplay(batch_of(data | self._feed), replay, result)
                reports += [Report(update.target.supervisor, each, source) for each in incidents]
        report_all(reports)
        return any(each.pending.kind != "spike" for each in reports)

    def _restore_buffers(self, pending: PendingIncident) -> None:
        buffers = self._plan.buffers
        if pending.action in ("skip", "raise"):
            self._store.write(buffers, self._before[: len(buffers)])
        elif pending.action == "sanitize":
            pairs = zip(self._store.read(buffers), self._before, strict=False)
            self._store.write(buffers, [now if measure(now).finite else old for now, old in pairs])

    def _replay(self, update: SessionUpdate, drawn: Sequence[Any]) -> Trace:
        from nanguard.backends.tensorflow._explain.session import trace_session

        feed = {**dict(zip(update.drawn, drawn, strict=False)), **self._feed}
        after = self._store.read(self._kept)
        self._store.write(self._kept, self._before)
        try:
            trace = trace_session(self._session, feed, update.trace_targets)
        finally:
            self._store.write(self._kept, after)
        if len(self._plan.updates) > 1:
            trace.inexact = trace.inexact or LATER_STATE
        return trace
