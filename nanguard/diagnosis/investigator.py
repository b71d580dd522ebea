"""Explains a guard's cases: from the evidence where that is enough, else from a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from nanguard.core.evidence import Role
from nanguard.core.incident import Diagnosis
from nanguard.core.monitor import Case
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

    def explain(self, case: Case, trace: Trace | None, replay: Replay | None) -> Diagnosis | None:
        """`trace` is of the step as it ran; `replay` makes one, and is called within a budget."""
        if case.kind == "spike":
            return self._allow_for_divergence(case, None) if case.action == "raise" else None
        diagnosis = self._from_evidence(case)
        if wants_trace(case):
            traced = self._from_trace(case, trace, replay)
            if traced is not None and (diagnosis is None or traced.file):
                diagnosis = traced
                if _only_the_update_is_bad(case) and traced.phase in ("update", "input"):
                    diagnosis = self._blame_update(case, traced)
        return self._allow_for_divergence(case, diagnosis)

    def _from_trace(
        self, case: Case, trace: Trace | None, replay: Replay | None
    ) -> Diagnosis | None:
        if trace is not None:
            return diagnose(trace)
        budget = self._budgets.setdefault(case.evidence.symptom(), _Budget())
        if replay is None or not (case.step >= budget.next_step or case.action == "raise"):
            return None
        diagnosis = None
        try:
            trace = replay()
            if trace is not None:
                diagnosis = diagnose(trace) or self._clean_replay(case, trace)
            return diagnosis
        finally:
            budget.spend(case.step, diagnosis)

    def _clean_replay(self, case: Case, trace: Trace) -> Diagnosis | None:
        if _only_the_update_is_bad(case):
            return None
        if trace.inexact:
            finding = Finding("unknown", f"did not reproduce on replay, {trace.inexact}")
        else:
            finding = Finding("transient", "did not reproduce on replay")
        return compose(self._framework, finding)

    def _from_evidence(self, case: Case) -> Diagnosis | None:
        evidence = case.evidence
        first = {fault.role: fault for fault in reversed(evidence.all_faults())}
        phase, site = "update", evidence.site
        if case.kind == "overflow":
            detail = (
                f"every {evidence.measured} is finite, but the sum of their squares is too large"
            )
            finding = Finding("norm-overflow", detail)
        elif Role.WEIGHT in first:
            detail = f"{first[Role.WEIGHT].name} was non-finite before the step began"
            finding, phase, site = Finding("bad-parameter", detail), "input", None
        elif not _only_the_update_is_bad(case):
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

    def _blame_update(self, case: Case, traced: Diagnosis) -> Diagnosis:
        plain = self._from_evidence(case)
        if plain is None:
            return traced
        detail = f"{plain.detail}: {traced.detail}"
        return replace(
            traced, cause="optimizer", phase="update", detail=detail, fix=plain.fix, rows=None
        )

    def _allow_for_divergence(self, case: Case, diagnosis: Diagnosis | None) -> Diagnosis | None:
        rise = case.divergence
        if rise is None or (diagnosis and diagnosis.cause) not in _SYMPTOMS_OF_DIVERGENCE:
            return diagnosis
        detail = (
            f"the {rise.quantity} grew from {rise.start:.3g} to {rise.end:.3g} "
            f"in the {rise.steps} steps before"
        )
        if diagnosis is not None and diagnosis.detail:
            detail += f"; then {diagnosis.detail}"
        fix = fix_for(self._framework, "divergence")
        base = diagnosis or Diagnosis()
        return replace(base, cause="divergence", detail=detail, fix=fix, rows=None)


def wants_trace(case: Case) -> bool:
    """Whether a trace could say more than the evidence does."""
    return case.kind == "nonfinite" and all(
        fault.role is not Role.WEIGHT for fault in case.evidence.faults
    )


def _only_the_update_is_bad(case: Case) -> bool:
    roles = {fault.role for fault in case.evidence.all_faults()}
    return bool(roles) and roles <= {Role.RATE, Role.RESULT}
