"""The guard's state inside a compiled graph, and how the host reads it.

A graph decides by itself and calls nobody. It writes each step into a few fixed-shape arrays that
are always finite; the host polls them.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanguard.core import decision
from nanguard.core.decision import Reading, State, Verdict
from nanguard.core.evidence import Evidence, Fault, Role
from nanguard.core.monitor import Case, Monitor
from nanguard.core.ops import Ops, Scalar
from nanguard.core.sites import Site
from nanguard.core.stats import ScanResult, Stats

Array = Any

STEP_ROWS, INCIDENT_ROWS = 128, 65
_LARGEST = float(np.finfo(np.float32).max)
_STEP_HEAD, _INCIDENT_HEAD = 5, 4


class ArrayOps(NamedTuple):
    """What writing a journal needs beyond `Ops`, whose `where` must then broadcast."""

    floats: Callable[[Sequence[Scalar]], Array]  # stacks scalars of any dtype as float32
    integers: Callable[[Sequence[Scalar]], Array]  # the same as int32
    concat: Callable[[Sequence[Array]], Array]
    put_row: Callable[[Array, Scalar, Array], Array]  # (matrix, index, row) -> new matrix


class Journal(NamedTuple):
    counters: Array  # int32: steps, incidents
    state: Array  # float32: `decision.flatten`
    steps: Array  # float32 ring: sound, applied, has_loss, loss, norm, each gradient's norm
    incidents: Array  # int32 ring: step, kind, action, origin, then nan, +inf, -inf of each slot


class Layout(NamedTuple):
    """The names behind a journal's columns. A slot is a tensor whose bad elements are counted."""

    gradients: Sequence[str]
    others: Sequence[tuple[Role, str]] = ()
    site: Site | None = None  # of the clipping or the update

    @property
    def slots(self) -> list[tuple[Role, str]]:
        gradients = [(Role.GRADIENT, name) for name in self.gradients]
        return [(Role.LOSS, "loss"), *gradients, *self.others]


def write(
    ops: Ops,
    arrays: ArrayOps,
    journal: Journal,
    state: State,
    reading: Reading,
    verdict: Verdict,
    norms: Array,
    counts: Array,
    origin: Scalar = 0,
) -> Journal:
    """The journal after a step.

    `norms` is a float32 vector over `Layout.gradients`. `counts` is an int32 vector with three
    entries for each of `Layout.slots`; it is read only for incidents, so zeros do otherwise.
    """
    step, incidents = journal.counters[0], journal.counters[1]
    frozen = (verdict.action >= decision.SKIP) & (verdict.kind <= decision.HEALTHY)
    sound = ops.not_(reading.nonfinite | reading.overflow | reading.excused | frozen)
    applied = verdict.apply & ops.not_(reading.excused)
    head = arrays.floats([sound, applied, reading.has_loss, reading.loss, reading.norm])
    row = arrays.concat([head, norms])
    row = ops.where(abs(row) <= _LARGEST, row, _LARGEST)
    # The row after the last incident is scratch, which spares the graph a branch.
    entry = arrays.concat([arrays.integers([step, verdict.kind, verdict.action, origin]), counts])
    return Journal(
        journal.counters + arrays.integers([1, verdict.kind > decision.HEALTHY]),
        arrays.floats(decision.flatten(state)),
        arrays.put_row(journal.steps, step % STEP_ROWS, row),
        arrays.put_row(journal.incidents, incidents % INCIDENT_ROWS, entry),
    )


def blank(layout: Layout, step: int = 0, state: State = State()) -> Journal:  # noqa: B008
    return Journal(
        np.array([step, 0], np.int32),
        np.array(decision.flatten(state), np.float32),
        np.zeros((STEP_ROWS, _STEP_HEAD + len(layout.gradients)), np.float32),
        np.zeros((INCIDENT_ROWS, _INCIDENT_HEAD + 3 * len(layout.slots)), np.int32),
    )


class JournalReader:
    """Brings a monitor up to date with a graph's journal."""

    def __init__(self, monitor: Monitor, layout: Layout) -> None:
        self.monitor = monitor
        self.layout = layout
        self._incidents_read = 0

    def restart(self) -> Journal:
        """A journal with the host's state: for the first step, and when `monitor.changed`."""
        self.monitor.changed = False
        self._incidents_read = 0
        return blank(self.layout, self.monitor.step, self.monitor.state)

    def read(self, journal: Journal) -> list[Case]:
        """The cases since the last read. `journal` holds NumPy arrays that nothing overwrites."""
        monitor = self.monitor
        steps, incidents = journal.counters.tolist()
        if steps <= monitor.step:
            return []
        monitor.state = decision.unflatten(journal.state.tolist())
        cases = []
        for entry in self._new_entries(journal, incidents):
            step, kind, action, origin = entry[:_INCIDENT_HEAD]
            self._note_steps(journal, steps, until=step)
            row = journal.steps[step % STEP_ROWS] if step >= steps - STEP_ROWS else None
            evidence = self._evidence(entry[_INCIDENT_HEAD:], row, origin)
            cases.append(monitor.open_case(step, kind, action, evidence))
        self._note_steps(journal, steps, until=steps)
        monitor.skipped = not journal.steps[(steps - 1) % STEP_ROWS, 1]
        last = monitor.escalate(cases.pop() if cases and cases[-1].step == steps - 1 else None)
        return cases if last is None else [*cases, last]

    def _new_entries(self, journal: Journal, incidents: int) -> list[list[int]]:
        first = max(self._incidents_read, incidents - INCIDENT_ROWS + 1)
        if first > self._incidents_read:
            logging.getLogger("nanguard").warning(
                "nanguard: %d incidents were handled but not recorded: a compiled call keeps %d",
                first - self._incidents_read,
                INCIDENT_ROWS - 1,
            )
        self._incidents_read = incidents
        return [journal.incidents[at % INCIDENT_ROWS].tolist() for at in range(first, incidents)]

    def _note_steps(self, journal: Journal, steps: int, until: int) -> None:
        for step in range(max(self.monitor.step, steps - STEP_ROWS), until):
            row = journal.steps[step % STEP_ROWS]
            sound, _, has_loss, loss, norm = row[:_STEP_HEAD].tolist()
            if sound:
                layers = functools.partial(self._layers, row[_STEP_HEAD:].copy())
                self.monitor.note(step, loss if has_loss else None, norm, layers)
        self.monitor.step = max(self.monitor.step, until)

    def _layers(self, norms: np.ndarray) -> list[tuple[str, Stats]]:
        named = zip(self.layout.gradients, norms.tolist(), strict=True)
        return [(name, Stats(norm=norm)) for name, norm in named]

    def _evidence(self, counts: list[int], row: np.ndarray | None, origin: int) -> Evidence:
        names = self.layout.gradients
        stats = [Stats(*counts[at : at + 3]) for at in range(0, len(counts), 3)]
        loss, gradients, others = stats[0], stats[1 : 1 + len(names)], stats[1 + len(names) :]
        value = None
        if row is not None:
            value = float(row[3]) if row[2] else None
            norms = [math.inf if norm >= _LARGEST else norm for norm in row[_STEP_HEAD:].tolist()]
            gradients = [s._replace(norm=norm) for s, norm in zip(gradients, norms, strict=True)]
        if not loss.finite:
            value = math.nan if loss.nan else math.inf if loss.posinf else -math.inf
        faults = [
            Fault(role, name, found)
            for (role, name), found in zip(self.layout.others, others, strict=True)
            if not found.finite
        ]
        scanned = ScanResult(names, gradients)
        return Evidence(value, scanned, faults, origin=origin or None, site=self.layout.site)
