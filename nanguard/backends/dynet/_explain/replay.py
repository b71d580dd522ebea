"""Shows a bad step to the diagnosis. Nothing runs again: that would move faults of memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from nanguard.backends.dynet._explain.lines import lines
from nanguard.backends.dynet._explain.recorder import trace_graph
from nanguard.backends.dynet._explain.tables import ParameterNames
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._protect.parameters import Parameters
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Batch


class GraphReplay(Replayable):
    """Reads the live graph. `early_trace` is of an earlier graph of the update that was bad."""

    results = None

    def __init__(
        self,
        pending: PendingIncident,
        supervisor: Supervisor,
        collections: Sequence[Parameters],
        batch: Batch | None,
        early_trace: Trace | None,
    ) -> None:
        self._pending, self._collections, self._batch = pending, collections, batch
        self._warn_on_error = supervisor.warn_on_error
        self._traced = pending.kind == "nonfinite" and supervisor.wants_trace(pending.step)
        self._trace = early_trace

    def batch(self) -> Batch | None:
        return self._batch

    def recorded(self) -> Trace | None:
        return self.replay() if self._traced else None

    def can_replay(self) -> bool:
        return True

    def replay(self) -> Trace | None:
        self._trace = self._trace or trace_graph(self._collections, self._warn_on_error)
        return self._trace

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.op and not diagnosis.line:
            lines.expect_news()
        dead = [each for each in self._pending.measurements.faults if each.role is Role.WEIGHT]
        rows = ParameterNames(self._collections).bad_rows_of(dead[0].name) if dead else None
        if rows is None or diagnosis.cause != "bad-parameter":
            return diagnosis
        return dataclasses.replace(diagnosis, detail=f"{diagnosis.detail}, in {rows}")


@dataclasses.dataclass
class EvaluationReplay(Replayable):
    """Reads a live graph that had no backward pass, from the last node that was evaluated."""

    collections: Sequence[Parameters]
    warn_on_error: WarnOnError

    def can_replay(self) -> bool:
        return True

    def replay(self) -> Trace | None:
        return trace_graph(self.collections, self.warn_on_error, [graph.evaluated_count() - 1])
