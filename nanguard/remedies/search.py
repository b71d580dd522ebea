"""Tries remedies on the failed step until one cures it, and gives that as a diff."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.core.sites import is_user_file
from nanguard.diagnosis.blame import find_origins
from nanguard.diagnosis.diagnose import diagnose
from nanguard.diagnosis.limits import Abandoned, current_limit
from nanguard.diagnosis.trace import Trace
from nanguard.remedies import table
from nanguard.remedies.diff import unified_diff
from nanguard.remedies.fault import Fault, Remedy
from nanguard.remedies.observed import Observed
from nanguard.remedies.source import Address, Source
from nanguard.remedies.spelling import FRAMEWORKS, MODULES
from nanguard.remedies.trial import Trial

# Runs the failed step with the trial's source, as a replay does. None if it cannot.
Rerun = Callable[[Trial], "Trace | None"]

_MOST_RUNS, _MOST_EDITS = 16, 4
# A step this large is finite, and ruins the weights all the same.
_LARGEST_GRADIENT, _LARGEST_LOSS = 1e9, 1e7


class Patches:
    """Searches once for each origin."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        self._known: dict[tuple[object, ...], str | None] = {}

    def find(self, diagnosis: Diagnosis, rerun: Rerun) -> str | None:
        file, line = diagnosis.file, diagnosis.line
        if diagnosis.cause not in table.CAUSES or not file or not line or not is_user_file(file):
            return None
        if self._framework not in FRAMEWORKS:
            return None
        origin = (file, line, diagnosis.cause, diagnosis.op)
        if origin not in self._known:
            search = _Search(self._framework, rerun)
            self._known[origin] = None  # also if the search is given up
            self._known[origin] = search.run(file, line)
            if not search.has_run:  # as for a validation loss, which leaves no step to try
                return self._known.pop(origin)
        return self._known[origin]


class _Outcome(NamedTuple):
    watched: frozenset[Address]
    seen: dict[Address, Observed]
    trace: Trace
    diagnosis: Diagnosis | None  # None if all is finite

    @property
    def place(self) -> tuple[object, ...]:
        found = self.diagnosis or Diagnosis()
        return found.file, found.line, found.cause, found.op, found.phase

    def largest(self, role: Role) -> float | None:
        """None unless there are such values, all finite."""
        values = [value for its, value in self.trace.targets if its is role]
        finite = values and all(value.stats.finite for value in values)
        return max(value.stats.absmax for value in values) if finite else None


class _Search:
    def __init__(self, framework: str, rerun: Rerun) -> None:
        self._framework, self._rerun = framework, rerun
        self.has_run = False
        self._runs = 0
        self._tried: set[str] = set()

    def run(self, file: str, line: int) -> str | None:
        source = Source.read(file)
        cured = source and self._cure(source, line, _MOST_EDITS)
        return unified_diff(cured) if cured else None

    def _cure(self, source: Source, line: int, edits_left: int) -> Source | None:
        fault = Fault(source, self._framework, line)
        # This run also shows that the step fails without the edit, and on this line.
        before = self._try(source, table.to_watch(fault)) if fault.ops else None
        found = before and before.diagnosis
        if not before or not found or found.line != line or not _in_reach(found, source):
            return None
        fault.seen, fault.cause = before.seen, found.cause or ""
        fault.learned = _is_learned(before.trace)
        self._tried.add(source.text)
        for remedy in table.remedies(fault):
            current_limit().check()
            if self._runs >= _MOST_RUNS:
                break
            edited = _apply(source, remedy)
            if edited is None or edited.text in self._tried:
                continue
            self._tried.add(edited.text)
            watched = [source.addresses[each] for each in remedy.watched]
            after = self._try(edited, watched)
            if after is None or not _is_faithful(before, after, remedy):
                continue
            if after.diagnosis is None:
                if _is_tame(after, remedy):
                    return edited
            elif (
                edits_left > 1 and _has_moved(before, after) and _in_reach(after.diagnosis, source)
            ):
                cured = self._cure(edited, after.diagnosis.line or 0, edits_left - 1)
                if cured is not None:
                    return cured
        return None

    def _try(self, source: Source, watched: Iterable[Address]) -> _Outcome | None:
        current_limit().check()
        self._runs += 1
        if self._runs > _MOST_RUNS:
            return None
        trial = Trial(source, watched)
        try:
            trace = self._rerun(trial)
        except (Exception, Abandoned):  # A remedy may not fit the types or shapes that it meets.
            current_limit().check()
            self.has_run = True
            logging.getLogger("nanguard").debug("nanguard: a trial failed", exc_info=True)
            return None
        self.has_run |= trace is not None
        if trace is None or not trace.targets:
            return None
        return _Outcome(trial.watched, trial.take_seen(), trace, diagnose(trace))


def _apply(source: Source, remedy: Remedy) -> Source | None:
    try:
        edited = source.edited(remedy.changes, MODULES)
    except SyntaxError:  # as inside an f-string
        return None
    edited.rebuilt |= {source.addresses[a]: source.addresses[b] for a, b in remedy.rebuilt}
    return edited


def _in_reach(found: Diagnosis, source: Source) -> bool:
    return source.is_file(found.file or "") and found.cause in table.CAUSES


def _is_learned(trace: Trace) -> bool:
    for role in Role:
        bad = [value for its, value in trace.targets if its is role and value.marks is not None]
        if origins := find_origins(bad):
            record = origins[0].value.producer
            record = record and (record.forward or record)
            return record is not None and any(value.learned for value in record.inputs[:1])
    return False


def _has_moved(before: _Outcome, after: _Outcome) -> bool:
    """Whether the fault is now another one. One line may hold two of a kind."""
    mended = (each.finite and not before.seen[at].finite for at, each in after.seen.items())
    return after.place != before.place or any(mended)


def _is_faithful(before: _Outcome, after: _Outcome, remedy: Remedy) -> bool:
    """Whether the edit has left the healthy rows as they were."""
    found = before.diagnosis or Diagnosis()
    for address in after.watched:
        old, new = before.seen.get(address), after.seen.get(address)
        if old is None or new is None:
            return False
        rows = found.rows or (), found.batch_size
        healthy = old.agreement(new, rows, remedy.edges, remedy.scale)
        if healthy is None or (remedy.caps and not healthy):
            return False
    old_loss, new_loss = before.largest(Role.LOSS), after.largest(Role.LOSS)
    if old_loss is None or new_loss is None or remedy.caps or remedy.scale:
        return True
    return bool(np.isclose(old_loss, new_loss, rtol=0.02, atol=0.01))


def _is_tame(after: _Outcome, remedy: Remedy) -> bool:
    if remedy.kind == "stable":  # the true value, however large
        return True
    loss = 0 if remedy.caps else after.largest(Role.LOSS) or 0
    return loss < _LARGEST_LOSS and (after.largest(Role.GRADIENT) or 0) < _LARGEST_GRADIENT
