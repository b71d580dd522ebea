"""Sends one guard's incidents to the terminal, the log and the user's callback."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nanguard.core.incident import Incident
from nanguard.reporting.batches import save_batch
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.history import History
from nanguard.reporting.log import append_incident
from nanguard.reporting.terminal import Terminal

Batch = tuple[tuple[Any, ...], dict[str, Any]]
StepListener = Callable[[int, "float | None", "float | None"], None]  # step, loss, norm

_WRITING = "writing to the output folder"
_MOST_BATCHES, _PROMPT_FLUSHES = 10, 3
_serial = itertools.count()


class Reporter:
    def __init__(
        self,
        framework: str,
        folders: Sequence[Path],
        callbacks: Sequence[Callable[[Incident], object]],
        warn_on_error: WarnOnError,
        rank: Callable[[], int],
    ) -> None:
        self._framework = framework
        self._folders = folders
        self._callbacks = callbacks
        self._warn_on_error = warn_on_error
        self._rank = rank  # a function: process groups often start after the guard is made
        self._terminal = Terminal()
        self._histories: dict[str, list[History]] = {}  # by run
        self._batches_saved = self._published = 0

    def start_run(self) -> tuple[str, StepListener]:
        """The id of one optimizer's run, and what records its steps."""
        run = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.getpid()}-{next(_serial)}"
        histories = self._histories[run] = []

        def record(step: int, loss: float | None, norm: float | None) -> None:
            try:
                if len(histories) < len(self._folders):
                    rank = self._rank()
                    histories[:] = [History(f, run, rank, self._framework) for f in self._folders]
                for history in histories:
                    history.add(step, loss, norm)
            except Exception as error:  # not `with`, which costs too much on every step
                self._warn_on_error.warn(_WRITING, error)

        return run, record

    def end_run(self, run: str) -> None:
        self._flush(self._histories.pop(run))

    def save_batch(self, name: str, batch: Batch) -> str | None:
        if self._batches_saved >= _MOST_BATCHES:
            return None
        saved = None
        for folder in self._folders:
            with self._warn_on_error(_WRITING):
                saved = save_batch(folder, name, *batch)
        self._batches_saved += saved is not None
        return saved

    def publish(self, incident: Incident, message: str | None) -> None:
        with self._warn_on_error("printing"):
            self._terminal.show(incident, message)
        for folder in self._folders:
            with self._warn_on_error(_WRITING):
                append_incident(folder, self._rank(), incident)
        self._published += 1
        # A history writes itself now and then; after each of many incidents it would cost too much.
        if self._published <= _PROMPT_FLUSHES or incident.action == "raise":
            self._flush(itertools.chain(*self._histories.values()))
        for callback in self._callbacks:
            with self._warn_on_error("the on_incident callback"):
                callback(incident)

    def close(self) -> None:
        self._flush(itertools.chain(*self._histories.values()))
        if self._rank() == 0:
            self._terminal.summarise()

    def _flush(self, histories: Iterable[History]) -> None:
        for history in histories:
            with self._warn_on_error(_WRITING):
                history.flush()
