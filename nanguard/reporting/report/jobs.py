"""Puts the ranks of a job together, and groups its incidents by where they arose."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from nanguard.core.incident import Diagnosis, Incident
from nanguard.reporting.report.reading import Recording

_RUN_ID = re.compile(r"(\d{8}T\d{6})-\d+-(\d+)")
_MOST_SECONDS_APART = 600  # Ranks make their guards after loading the model, each at its own pace.


@dataclass
class Origin:
    """The incidents that arose in one place, for one cause."""

    number: int
    incidents: list[Incident]

    @property
    def is_traced(self) -> bool:
        return self.incidents[0].diagnosis is not None

    @property
    def diagnosis(self) -> Diagnosis:
        return self.incidents[0].diagnosis or Diagnosis()


@dataclass
class Job:
    """One protected optimizer's run, with a recording for each rank."""

    recordings: list[Recording]

    @property
    def started(self) -> datetime | None:
        return _parse_id(self.recordings[0].run)[0]

    @cached_property
    def incidents(self) -> list[Incident]:
        """Each once. Every rank logs it, and the rank where it arose has the diagnosis."""
        merged: dict[Hashable, Incident] = {}
        for recording in self.recordings:
            repeats: Counter[Hashable] = Counter()  # A rewound run comes to a step twice.
            for incident in recording.incidents:
                event = (incident.step, incident.rank, incident.kind)
                key = (event, repeats[event])
                repeats[event] += 1
                is_own = incident.rank == recording.rank
                known = merged.setdefault(key, incident)
                if (bool(incident.diagnosis), is_own) > (bool(known.diagnosis), False):
                    merged[key] = incident
        return sorted(merged.values(), key=lambda incident: incident.step)

    @cached_property
    def origins(self) -> list[Origin]:
        """In the order of their first incident, and spikes last: they are rarely the news."""
        groups: dict[Hashable, list[Incident]] = {}
        for incident in sorted(self.incidents, key=lambda each: each.kind == "spike"):
            groups.setdefault(_origin_key(incident), []).append(incident)
        return [Origin(number, group) for number, group in enumerate(groups.values(), 1)]

    @cached_property
    def span(self) -> tuple[int, int]:
        """The first and the last step of which anything is known."""
        steps = [incident.step for incident in self.incidents]
        for recording in self.recordings:
            for curve in recording.curves.values():
                steps += [int(curve.first.min()), int(curve.last.max())]
        return min(steps), max(steps)


def symptom_of(incident: Incident) -> Hashable:
    return incident.kind, tuple(entry["name"] for entry in incident.tensors[:1])


def _origin_key(incident: Incident) -> Hashable:
    if (found := incident.diagnosis) is None:
        return symptom_of(incident)
    return found.file, found.line, found.phase, found.op, found.cause


def group_into_jobs(recordings: Iterable[Recording]) -> list[Job]:
    """Newest first. Ranks share no id, so those that started closest together are matched."""
    ordered = sorted(recordings, key=lambda each: (each.rank, _id_key(each.run)))
    jobs: list[Job] = []
    for rank in sorted({each.rank for each in ordered}):
        waiting = {index: each for index, each in enumerate(ordered) if each.rank == rank}
        pairs = [
            (distance, place, index)
            for place, job in enumerate(jobs)
            for index, each in waiting.items()
            if (distance := _distance(job.recordings[0].run, each.run)) is not None
        ]
        for _, place, index in sorted(pairs):
            if index in waiting and jobs[place].recordings[-1].rank != rank:
                jobs[place].recordings.append(waiting.pop(index))
        jobs += [Job([each]) for each in waiting.values()]
    return sorted(jobs, key=lambda job: _id_key(job.recordings[0].run), reverse=True)


def _parse_id(run: str) -> tuple[datetime | None, int]:
    """When the run started, in UTC, and its number within its process."""
    match = _RUN_ID.fullmatch(run)
    with contextlib.suppress(ValueError):
        if match:
            return datetime.strptime(match[1], "%Y%m%dT%H%M%S"), int(match[2])
    return None, 0


def _id_key(run: str) -> tuple[datetime, int, str]:
    started, number = _parse_id(run)
    return started or datetime.min, number, run


def _distance(run: str, other: str) -> tuple[int, float] | None:
    """How unlike two ids are, or None if they cannot be of one job."""
    (started, number), (other_started, other_number) = _parse_id(run), _parse_id(other)
    if started is None or other_started is None:
        return (0, 0.0) if run == other else None
    seconds = abs((started - other_started).total_seconds())
    return (abs(number - other_number), seconds) if seconds <= _MOST_SECONDS_APART else None
