"""Reads what a compiled graph has decided, from its journal."""

from __future__ import annotations

import functools
import math

import numpy as np

from nanguard.core import decision
from nanguard.core.journal import (
    INCIDENT_HEAD,
    LARGEST,
    STEP_HEAD,
    Journal,
    Layout,
    blank,
)
from nanguard.core.measurements import Fault, Measurements
from nanguard.core.pending import PendingIncident
from nanguard.core.stats import ScanResult, Stats
from nanguard.guard.tracker import Tracker
from nanguard.reporting.console import say


class JournalReader:
    """Brings a tracker up to date with a graph's journal."""

    def __init__(self, tracker: Tracker, layout: Layout) -> None:
        self.tracker = tracker
        self.layout = layout
        self._incidents_read = 0

    def restart(self) -> Journal:
        """A journal with the host's state: for the first step, and when `tracker.changed`."""
        self.tracker.changed = False
        self._incidents_read = 0
        return blank(self.layout, self.tracker.step, self.tracker.state)

    def read(self, journal: Journal) -> list[PendingIncident]:
        """The incidents since the last read. `journal` has NumPy arrays that stay as they are."""
        tracker = self.tracker
        steps, incidents = journal.counters.tolist()
        if steps <= tracker.step:
            return []
        rows = len(journal.steps)
        skipped = not journal.steps[(steps - 1) % rows, 1]
        tracker.advance(decision.unflatten(journal.state.tolist()), skipped)
        found = []
        for entry in self._new_entries(journal, incidents):
            step, kind, action, origin = entry[:INCIDENT_HEAD]
            self._note_steps(journal, steps, until=step)
            row = journal.steps[step % rows] if step >= steps - rows else None
            measurements = self._measurements(entry[INCIDENT_HEAD:], row, origin)
            found.append(tracker.open_incident(step, kind, action, measurements))
        self._note_steps(journal, steps, until=steps)
        last = tracker.escalate(found.pop() if found and found[-1].step == steps - 1 else None)
        return found if last is None else [*found, last]

    def _new_entries(self, journal: Journal, incidents: int) -> list[list[int]]:
        rows = len(journal.incidents) if incidents else 1
        first = max(self._incidents_read, incidents - rows + 1)
        if first > self._incidents_read:
            say(
                f"{first - self._incidents_read} incidents were handled but not recorded: "
                f"a compiled call keeps {rows - 1}"
            )
        self._incidents_read = incidents
        return [journal.incidents[at % rows].tolist() for at in range(first, incidents)]

    def _note_steps(self, journal: Journal, steps: int, until: int) -> None:
        rows = len(journal.steps)
        for step in range(max(self.tracker.step, steps - rows), until):
            row = journal.steps[step % rows]
            sound, _, has_loss, loss, norm = row[:STEP_HEAD].tolist()
            if sound:
                layers = functools.partial(self._layers, row[STEP_HEAD:].copy())
                self.tracker.note(step, loss if has_loss else None, norm, layers)
        self.tracker.step = max(self.tracker.step, until)

    def _layers(self, norms: np.ndarray) -> list[tuple[str, Stats]]:
        named = zip(self.layout.gradients, norms.tolist(), strict=True)
        return [(name, Stats(norm=norm)) for name, norm in named]

    def _measurements(self, counts: list[int], row: np.ndarray | None, origin: int) -> Measurements:
        names = self.layout.gradients
        stats = [Stats(*counts[at : at + 3]) for at in range(0, len(counts), 3)]
        loss, gradients, others = stats[0], stats[1 : 1 + len(names)], stats[1 + len(names) :]
        value = None
        if row is not None:
            value = float(row[3]) if row[2] else None
            norms = [math.inf if norm >= LARGEST else norm for norm in row[STEP_HEAD:].tolist()]
            gradients = [s._replace(norm=norm) for s, norm in zip(gradients, norms, strict=True)]
        if not loss.finite:
            value = math.nan if loss.nan else math.inf if loss.posinf else -math.inf
        faults = [
            Fault(role, name, found)
            for (role, name), found in zip(self.layout.others, others, strict=True)
            if not found.finite
        ]
        scanned = ScanResult(names, gradients)
        return Measurements(value, scanned, faults, origin=origin or None, site=self.layout.site)
