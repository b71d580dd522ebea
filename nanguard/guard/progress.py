"""Whether a process is still learning, over all the optimizers that `install` guards in it.

A skipped step costs time, while a stop loses a run or a whole sweep. So where the user has set no
patience, bad steps stop the run only when nothing else in the process is going well either.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from time import monotonic

from nanguard.guard import run

STREAK = 5
QUIET_SECONDS = 60.0


class _Model:
    """Optimizers come and go, as in each round of a federated run, while their model stays."""

    status: str | None = None  # "learning" or "stalled"


class _Process:
    def __init__(self) -> None:
        self.last_good: float | None = None  # or the time of the first step
        self.streak = 0  # of the optimizer that stepped last
        self.fruitless = 0  # new optimizers in a row that have had no good step
        self.counts = {"learning": 0, "stalled": 0}  # of models, freed ones included
        self.models: dict[int, _Model] = {}
        # Saves the weights of the model that stalled last, should the run end that way.
        self.save_stalled: Callable[[], object] | None = None

    def publish(self) -> None:
        gave_up = self.fruitless >= STREAK
        run.note("learning", self.counts["learning"] > 0 and not gave_up)
        run.note("stalled", self.counts["stalled"] > 0)


_process = _Process()


class Progress:
    """One optimizer's part in that. `model` is an object that stands for its weights, if known."""

    def __init__(self, model: object, patient: bool) -> None:
        self.streak: int | None = None  # None before its first step
        self.patient = patient
        self._model = _Model()
        self._before_good: tuple[int | None, str | None, tuple[float | None, int, int]] | None = (
            None
        )
        _process.save_stalled = None  # The next trial of a sweep needs the memory.
        if model is not None and id(model) not in _process.models:
            with contextlib.suppress(TypeError):  # It cannot be weakly referenced.
                weakref.finalize(model, _process.models.pop, id(model), None).atexit = False
                _process.models[id(model)] = self._model
        self._model = _process.models.get(id(model), self._model)

    def for_model(self, model: object) -> Progress:
        """For an optimizer that goes on to train another model."""
        return Progress(model, self.patient)

    def good_step(self) -> None:
        self._before_good = (
            self.streak,
            self._model.status,
            (_process.last_good, _process.streak, _process.fruitless),
        )
        _process.last_good = monotonic()
        if self.streak != 0 or _process.streak:
            self.streak = _process.streak = _process.fruitless = 0
            _process.save_stalled = None
            run.note("stop", False)  # The script has caught it, and goes on.
            self._become("learning")

    def take_back_good_step(self) -> None:
        """For one that has turned out bad. Else a run of such steps would never be a streak."""
        if self._before_good is not None:
            self.streak, status, process = self._before_good
            _process.last_good, _process.streak, _process.fruitless = process
            self._before_good = None
            self._become(status)

    def bad_step(self) -> None:
        self._before_good = None
        if _process.last_good is None:
            _process.last_good = monotonic()
        if self.streak is None:  # A new optimizer does not start the count afresh.
            self.streak = _process.streak
            _process.fruitless += 1
        self.streak = _process.streak = self.streak + 1
        # Under a patience of the user's own, only a model that never learned counts as stalled.
        if self.streak >= STREAK and (self.patient or self._model.status is None):
            self._become("stalled")

    @property
    def stalled(self) -> bool:
        return self._model.status == "stalled"

    def has_given_up(self) -> bool:
        quiet = _process.last_good is not None and monotonic() - _process.last_good > QUIET_SECONDS
        return quiet and (self.streak or 0) >= STREAK

    def _become(self, status: str | None) -> None:
        if self._model.status is not None:
            _process.counts[self._model.status] -= 1
        if status is not None:
            _process.counts[status] += 1
        self._model.status = status
        _process.publish()


def on_stall(save: Callable[[], object]) -> None:
    _process.save_stalled = save


def save_if_stalled() -> None:
    """Call when the script has ended."""
    save, _process.save_stalled = _process.save_stalled, None
    if save is not None and not run.happened_here("learning"):
        save()


def reset() -> None:
    global _process
    _process = _Process()
