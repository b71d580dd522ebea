"""The guard's state inside a compiled graph.

A graph decides by itself and calls nobody. It writes each step into a few fixed-shape arrays that
are always finite; the host polls them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nanguard.core import decision
from nanguard.core.decision import DecisionInput, State, Verdict
from nanguard.core.measurements import Role
from nanguard.core.ops import Ops, Scalar
from nanguard.core.sites import Site

Array = Any

STEP_ROWS, INCIDENT_ROWS = 128, 65
LARGEST = float(np.finfo(np.float32).max)
STEP_HEAD, INCIDENT_HEAD = 5, 4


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
    given: DecisionInput,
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
    sound = ops.not_(given.nonfinite | given.overflow | given.excused | frozen)
    applied = verdict.apply & ops.not_(given.excused)
    head = arrays.floats([sound, applied, given.has_loss, given.loss, given.norm])
    row = arrays.concat([head, norms])
    row = ops.where(abs(row) <= LARGEST, row, LARGEST)
    # The row after the last incident is scratch, which spares the graph a branch.
    entry = arrays.concat([arrays.integers([step, verdict.kind, verdict.action, origin]), counts])
    return Journal(
        journal.counters + arrays.integers([1, verdict.kind > decision.HEALTHY]),
        arrays.floats(decision.flatten(state)),
        arrays.put_row(journal.steps, step % journal.steps.shape[0], row),
        arrays.put_row(journal.incidents, incidents % journal.incidents.shape[0], entry),
    )


def blank(
    layout: Layout,
    step: int = 0,
    state: State = State(),  # noqa: B008
    most_steps: int = STEP_ROWS,
) -> Journal:
    """`most_steps` is how many can be written between two reads, where that is known."""
    incident_rows = min(most_steps + 1, INCIDENT_ROWS)
    return Journal(
        np.array([step, 0], np.int32),
        np.array(decision.flatten(state), np.float32),
        np.zeros((min(most_steps, STEP_ROWS), STEP_HEAD + len(layout.gradients)), np.float32),
        np.zeros((incident_rows, INCIDENT_HEAD + 3 * len(layout.slots)), np.int32),
    )
