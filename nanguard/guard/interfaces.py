"""What an adapter implements for the life of a step. See also `Recorder` and `Arrays`."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from nanguard.core.decision import Decision
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Fault, Measurements
from nanguard.diagnosis.trace import Trace
from nanguard.remedies.trial import Trial
from nanguard.reporting.reporter import Batch


class Restorable(Protocol):
    """One optimizer's weights and state. Its tracker holds it weakly, and keeps its snapshots."""

    def restore(self, snapshot: object, /) -> None:
        """Rolls back to a snapshot that was given to `Tracker.snapshot_if_due`."""


@runtime_checkable
class Savable(Protocol):
    """A `Restorable` whose weights can be written to a file, when the guard stops the run."""

    def save(self, stem: Path, snapshot: object | None, /) -> SavedWeights | None:
        """Writes the weights in the framework's own format, to `stem` and a suffix.

        They are the present ones if those are finite, else those of `snapshot`. It returns None
        where there are no good ones. It enters no collective: only rank 0 calls it, or each rank in
        its own time if the object has a true `is_shard`.
        """


class SavedWeights(NamedTuple):
    path: Path
    how_to_load: str  # a line of Python


class Gate(ABC):
    """One attempted update in an eager framework. `Tracker` calls these, in this order.

    On several ranks, what `measure`, `dead_weights` and `result_faults` return must lead all ranks
    to the same decision.
    """

    __slots__ = ()

    @abstractmethod
    def measure(self, verify_weights: bool) -> Measurements:
        """Measures loss, gradients and settings. With `verify_weights`, it adds dead weights."""

    @abstractmethod
    def dead_weights(self) -> Sequence[Fault]:
        """The weights that were non-finite before the step. Asked when the step is bad."""

    def on_incident(self, measurements: Measurements, decision: Decision) -> None:  # noqa: B027
        """The last look at a bad step or a spike, before anything is mended."""

    @abstractmethod
    def sanitize(self, limit: float) -> None:
        """Zeroes the gradient elements beyond `rules.sanitize_bound`, and restores bad buffers."""

    @abstractmethod
    def scale_gradients(self, factor: float) -> None:
        """Multiplies all gradients, to clip a spike."""

    @abstractmethod
    def prepare_undo(self) -> None:
        """Copies what the update will write. Called only where the measurements are `doubtful`."""

    @abstractmethod
    def result_faults(self) -> Sequence[Fault]:
        """What the update has made non-finite since `prepare_undo`."""

    @abstractmethod
    def undo(self) -> None:
        """Removes the marks of a withheld step: buffers, and the update itself if it has run."""


class Reviewer(Protocol):
    """Knows what the steps before a bad one say about it, which its own trace cannot."""

    batch_is_clean: bool  # read last; such a batch is not saved

    def known(self) -> Diagnosis | None:
        """The diagnosis, where it follows from those steps alone."""

    def amend(self, diagnosis: Diagnosis, trace: Trace | None) -> Diagnosis: ...


class Replayable:
    """What an adapter can show of a bad step. By default, that is nothing."""

    review: Reviewer | None = None
    # What the step is about to return to the script. None if that can read any of its values.
    results: Sequence[Any] | None = ()

    def batch(self) -> Batch | None:
        return None

    def recorded(self) -> Trace | None:
        """The step's trace, if it ran traced."""
        return None

    def can_replay(self) -> bool:
        return False

    def replay(self) -> Trace | None:
        """Runs the step again under a recorder, and leaves no mark on the run."""
        return None

    def rerun(self, trial: Trial) -> Trace | None:
        """Like `replay`, with the trial's edited source in place of the user's."""
        return None

    def explaining(self) -> contextlib.AbstractContextManager[object]:
        """Entered around the diagnosis, also on the ranks that do not make it."""
        return contextlib.nullcontext()

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        """Adds what only the adapter knows."""
        return diagnosis

    def before_stop(self) -> None:
        """Called between reporting a stop and raising it."""
