"""Explains incidents: from the measurements where those are enough, else from a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.diagnose import compose, diagnose
from nanguard.diagnosis.fixes import fix_for
from nanguard.diagnosis.trace import Finding, Trace

Replay = Callable[[], "Trace | None"]

# What a diverging run dies of is incidental.
_SYMPTOMS_OF_DIVERGENCE = (None, "overflow", "norm-overflow", "singularity", "unknown")
_FREE_REPEATS, _BACK_OFF, _LONGEST_WAIT = 2, 4, 4096


@dataclass
class _Budget:
    """For one symptom: tracing gets rarer for as long as it keeps giving the same answer."""

    answer: Hashable = None
    repeats: int = 0
    next_step: int = 0

    def spend(self, step: int, diagnosis: Diagnosis | None) -> None:
        answer = diagnosis and (diagnosis.cause, diagnosis.file, diagnosis.line)
        self.repeats = self.repeats + 1 if answer == self.answer else 1
        self.answer = answer
        if self.repeats >= _FREE_REPEATS:
            self.next_step = step + min(_BACK_OFF**self.repeats, _LONGEST_WAIT)


class Investigator:
    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._budgets: dict[Hashable, _Budget] = {}

    def explain(
        self, pending: PendingIncident, trace: Trace | None, replay: Replay | None
    ) -> Diagnosis | None:
        """`trace` is of the step as it ran; `replay` makes one, and is called within a budget."""
        if pending.kind == "spike":
            return self._allow_for_divergence(pending, None) if pending.action == "raise" else None
        diagnosis = self._from_measurements(pending)
        if wants_trace(pending):
            traced = self._from_trace(pending, trace, replay)
            if traced is not None and (diagnosis is None or traced.file):
                diagnosis = traced
                if _only_the_update_is_bad(pending) and traced.phase in ("update", "input"):
                    diagnosis = self._blame_update(pending, traced)
        return self._allow_for_divergence(pending, diagnosis)

    def _from_trace(
        self, pending: PendingIncident, trace: Trace | None, replay: Replay | None
    ) -> Diagnosis | None:
        if trace is not None:
            return diagnose(trace)
        budget = self._budgets.setdefault(pending.measurements.symptom(), _Budget())
        if replay is None or not (pending.step >= budget.next_step or pending.action == "raise"):
            return None
        diagnosis = None
        try:
            trace = replay()
            if trace is not None:
                diagnosis = diagnose(trace) or self._clean_replay(pending, trace)
            return diagnosis
        finally:
            budget.spend(pending.step, diagnosis)

    def _clean_replay(self, pending: PendingIncident, trace: Trace) -> Diagnosis | None:
        if _only_the_update_is_bad(pending):
            return None
        if trace.inexact:
            finding = Finding("unknown", f"did not reproduce on replay, {trace.inexact}")
        else:
            finding = Finding("transient", "did not reproduce on replay")
        return compose(self._framework, finding)

    def _from_measurements(self, pending: PendingIncident) -> Diagnosis | None:
        measurements = pending.measurements
        first = {fault.role: fault for fault in reversed(measurements.all_faults())}
        phase, site = "update", measurements.site
        if pending.kind == "overflow":
            detail = (
                f"every {measurements.measured} is finite, "
                "but the sum of their squares is too large"
            )
            finding = Finding("norm-overflow", detail)
        elif Role.WEIGHT in first:
            detail = f"{first[Role.WEIGHT].name} was non-finite before the step began"
            finding, phase, site = Finding("bad-parameter", detail), "input", None
            if pending.good_updates:
                detail += ", though it was finite when training started"
                finding = Finding("bad-parameter", detail, remedy="written")
        elif not _only_the_update_is_bad(pending):
            return None
        elif Role.RATE in first:
            detail = f"loss and gradients are finite, but {first[Role.RATE].name} is not"
            finding = Finding("optimizer", detail, remedy="rate")
        else:
            detail = (
                f"loss and gradients are finite, but the update ruins {first[Role.RESULT].name}"
            )
            finding = Finding("optimizer", detail)
        return compose(self._framework, finding, phase=phase, site=site)

    def _blame_update(self, pending: PendingIncident, traced: Diagnosis) -> Diagnosis:
        plain = self._from_measurements(pending)
        if plain is None:
            return traced
        detail = f"{plain.detail}: {traced.detail}"
        return replace(
            traced, cause="optimizer", phase="update", detail=detail, fix=plain.fix, rows=None
        )

    def _allow_for_divergence(
        self, pending: PendingIncident, diagnosis: Diagnosis | None
    ) -> Diagnosis | None:
        rise, cause = pending.divergence or pending.blow_up, diagnosis and diagnosis.cause
        thrown_out = cause == "domain" and pending.blow_up is not None
        if rise is None or not (cause in _SYMPTOMS_OF_DIVERGENCE or thrown_out):
            return diagnosis
        if diagnosis is None and pending.divergence is None and pending.kind != "spike":
            return None  # Weights alone do not rule out a bad sample.
        steps = "the one update" if rise.steps == 1 else f"the {rise.steps} steps"
        detail = (
            f"the {rise.quantity} grew from {rise.start:.3g} to {rise.end:.3g} in {steps} before"
        )
        if diagnosis is not None and diagnosis.detail:
            detail += f"; then {diagnosis.detail}"
        fix = fix_for(self._framework, "divergence")
        base = diagnosis or Diagnosis()
        return replace(base, cause="divergence", detail=detail, fix=fix, rows=None)


def wants_trace(pending: PendingIncident) -> bool:
    """Whether a trace could say more than the measurements do."""
    return pending.kind == "nonfinite" and all(
        fault.role is not Role.WEIGHT for fault in pending.measurements.faults
    )


def _only_the_update_is_bad(pending: PendingIncident) -> bool:
    roles = {fault.role for fault in pending.measurements.all_faults()}
    return bool(roles) and roles <= {Role.RATE, Role.RESULT}
