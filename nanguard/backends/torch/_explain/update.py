"""Shows one bad update to the diagnosis, and has the other ranks replay it too."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from nanguard.backends.torch._explain.replay import replay
from nanguard.backends.torch._explain.step_call import TorchCall
from nanguard.backends.torch._explain.tracing import Client, tracer
from nanguard.backends.torch._protect.ranks import Ranks, rank
from nanguard.backends.torch._protect.snapshot import Pairs
from nanguard.backends.torch._thread import thread
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.step import StepCall
from nanguard.reporting.reporter import Batch


class BadUpdate(NamedTuple):
    """What protection knows of how an update came about."""

    calls: Sequence[StepCall | None]  # one for each backward pass that fed it
    culprit: StepCall | None  # that of the first pass with a bad loss or gradient
    closure: StepCall | None  # the evaluation that was judged, if `step` had a closure
    only_closure: bool  # the fault is in a later evaluation, which nothing else can repeat
    earlier: Pairs  # what tensors held during the step, where they have changed since
    ranks: Ranks | None


class UpdateReplay(Replayable):
    """Only the rank where a fault arose explains it, but all ranks replay the step together.

    The step may hold collectives, of DDP, FSDP or the script, which one rank alone would hang in.
    """

    def __init__(
        self,
        client: Client,
        pending: PendingIncident,
        update: BadUpdate,
        after_report: Callable[[], None],
    ) -> None:
        self.after_report = after_report
        self._client = client
        self._calls = calls = _repeatable_calls(update)
        culprit = update.culprit
        # Which call to replay, counted back from the last, which is 1; or 0 for all of them.
        self._choice = len(calls) - calls.index(culprit) if culprit in calls else 0
        self._earlier = update.earlier
        self._update = calls[-1].updates if calls else 0
        self._ranks = update.ranks
        self._is_origin = pending.measurements.origin in (None, rank())
        self._agreed = self._ranks is None or pending.kind != "nonfinite"
        self._able = bool(calls) and all(call.replayable for call in calls)
        self._trace = tracer().trace_for(client)
        batch = self._chosen()[-1].batch if calls else None
        self._batch = batch if batch and any(batch) else None

    def batch(self) -> Batch | None:
        return self._batch

    def recorded(self) -> Trace | None:
        return self._trace

    def can_replay(self) -> bool:
        return self._able

    def replay(self) -> Trace | None:
        return self._run() if self._ranks is None or self._agree(wanted=True) else None

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """The other ranks wait to hear from the rank of origin whether it replays the step."""
        if not self._is_origin and self._agree(wanted=False):
            with self._client.warn_on_error("the diagnosis"):
                self._run()
        try:
            yield
        finally:
            self._agree(wanted=False)

    def before_stop(self) -> None:
        """A launcher kills all ranks when one exits, so none may raise before all have reported."""
        tracer().dismiss(self._client)
        if self._ranks is not None:
            self._ranks.any(False)

    def _agree(self, wanted: bool) -> bool:
        """Whether all ranks replay the step. They ask each other once."""
        if self._agreed or self._ranks is None:
            return False
        self._agreed = True
        rows = self._ranks.gather([wanted, self._choice, self._able, len(self._calls)])
        wants, choices, able, counts = zip(*rows, strict=True)
        self._choice = int(choices[wants.index(max(wants))])
        return any(wants) and all(able) and len(set(counts)) == 1

    def _chosen(self) -> list[TorchCall]:
        return [self._calls[-self._choice]] if self._choice else self._calls

    def _run(self) -> Trace | None:
        client, calls = self._client, self._chosen()
        update = self._update if calls[-1] is self._calls[-1] else calls[-1].updates
        return replay(calls, update, client.parameters, self._earlier, client.warn_on_error)


def _repeatable_calls(update: BadUpdate) -> list[TorchCall]:
    """The calls that fed the update, each once. None, unless all of them can be repeated."""
    calls = update.calls or [thread.call]
    if update.only_closure or calls[-1] is None:
        calls = [update.closure]
    return [] if None in calls else cast("list[TorchCall]", list(dict.fromkeys(calls)))
