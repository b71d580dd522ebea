"""What it takes to explain one incident, and how the other ranks help."""

from __future__ import annotations

from nanguard.backends.torch import _ranks, _replay
from nanguard.backends.torch._attempt import Attempt
from nanguard.backends.torch._gate import Gate
from nanguard.backends.torch._tracing import tracer
from nanguard.core.monitor import Case
from nanguard.diagnosis.trace import Trace


class Inquest:
    """Only the rank where a fault arose explains it, but all ranks replay the step together.

    The step may hold collectives, of DDP, FSDP or the script, which one rank alone would hang in.
    """

    def __init__(self, gate: Gate, attempt: Attempt, case: Case) -> None:
        self.gate = gate
        self.case = case
        calls, culprit = attempt.calls()
        self._calls = calls
        # Which call to replay, counted back from the last, which is 1; or 0 for all of them.
        self._choice = len(calls) - calls.index(culprit) if culprit in calls else 0
        self._stage = attempt.stage
        self._update = calls[-1].updates if calls else 0
        self._ranks = gate.ranks
        if self._ranks is not None and case.evidence.origin is None:
            # A divergence is nobody's fault, and is still to be printed only once.
            case.evidence.origin = int(min(self._ranks.gather([_ranks.rank()]))[0])
        self._conferred = self._ranks is None or case.kind != "nonfinite"
        self._able = bool(calls) and all(call.replayable for call in calls)
        self.trace = tracer.trace_for(gate)
        self.replay = self._lead if self._able else None
        batch = self._chosen()[-1].batch if calls else None
        self.batch = batch if batch and any(batch) else None

    def attend(self) -> None:
        """On the other ranks: waits to hear whether the step is to be replayed."""
        if self.case.evidence.origin not in (None, _ranks.rank()) and self._confer(wanted=False):
            with self.gate.shield("the diagnosis"):
                self._run()

    def release_ranks(self) -> None:
        """On the rank of origin, once it has its diagnosis."""
        self._confer(wanted=False)

    def adjourn(self) -> None:
        """A launcher kills all ranks when one exits, so none may raise before all have reported."""
        if self._ranks is not None:
            self._ranks.any(False)

    def _lead(self) -> Trace | None:
        return self._run() if self._ranks is None or self._confer(wanted=True) else None

    def _confer(self, wanted: bool) -> bool:
        if self._conferred or self._ranks is None:
            return False
        self._conferred = True
        rows = self._ranks.gather([wanted, self._choice, self._able, len(self._calls)])
        wants, choices, able, counts = zip(*rows, strict=True)
        self._choice = int(choices[wants.index(max(wants))])
        return any(wants) and all(able) and len(set(counts)) == 1

    def _chosen(self) -> list[_replay.Call]:
        return [self._calls[-self._choice]] if self._choice else self._calls

    def _run(self) -> Trace | None:
        gate, calls = self.gate, self._chosen()
        update = self._update if calls[-1] is self._calls[-1] else calls[-1].updates
        return _replay.replay(calls, update, gate.parameters, self._stage, gate.shield)
