"""Sends one guard's incidents to the terminal, the log and the user's callback."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nanguard.core.incident import Incident
from nanguard.reporting.atomic import replacing
from nanguard.reporting.batches import save_batch
from nanguard.reporting.console import say
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.history import History
from nanguard.reporting.log import append_incident
from nanguard.reporting.terminal import Terminal

Batch = tuple[tuple[Any, ...], dict[str, Any]]
StepListener = Callable[[int, "float | None", "float | None"], None]  # step, loss, norm

_WRITING = "writing to the output folder"
_MOST_BATCHES, _PROMPT_FLUSHES = 10, 3
# For each folder and process: a script may make thousands of optimizers, or skip for a minute.
_MOST_HISTORIES, _MOST_LOG_BYTES = 64, 32 << 20
_serial = itertools.count()
_histories_in: Counter[Path] = Counter()
_bytes_in: Counter[Path] = Counter()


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
        self.folders = folders
        self._callbacks = callbacks
        self._warn_on_error = warn_on_error
        self._rank = rank  # a function: process groups often start after the guard is made
        self._terminal = Terminal()
        self._histories: dict[str, list[History]] = {}  # by run
        self._patches: dict[str, Path] = {}  # by their text
        self._batches_saved = self._published = 0

    def start_run(self) -> tuple[str, StepListener]:
        """The id of one optimizer's run, and what records its steps."""
        run = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{os.getpid()}-{next(_serial)}"
        histories = self._histories[run] = []
        unopened = list(self.folders)

        def record(step: int, loss: float | None, norm: float | None) -> None:
            try:
                while unopened:
                    folder = unopened.pop()
                    _histories_in[folder] += 1
                    if _histories_in[folder] <= _MOST_HISTORIES:
                        histories.append(History(folder, run, self._rank(), self._framework))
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
        for folder in self.folders:
            with self._warn_on_error(_WRITING):
                saved = save_batch(folder, name, *batch)
        self._batches_saved += saved is not None
        return saved

    def save_patch(self, name: str, diff: str) -> Path | None:
        """Writes a patch for `git apply`, once however often it is offered."""
        for folder in () if diff in self._patches else self.folders:
            with self._warn_on_error(_WRITING), replacing(folder / "patches" / f"{name}.diff") as f:
                f.write(diff.encode(errors="surrogateescape"))
                self._patches[diff] = folder / "patches" / f"{name}.diff"
        return self._patches.get(diff)

    def log(self, incident: Incident, earlier: Incident | None = None) -> None:
        """Writes the incident to the log, in the place of an `earlier` account of it."""
        for folder in self.folders:
            full = _bytes_in[folder] > _MOST_LOG_BYTES
            if full and earlier is None and incident.action not in ("raise", "rollback"):
                continue
            with self._warn_on_error(_WRITING):
                _bytes_in[folder] += append_incident(folder, self._rank(), incident, earlier)
            if not full and _bytes_in[folder] > _MOST_LOG_BYTES:
                say("the incident log is large, so only stops and rollbacks are added from now on")

    def publish(
        self,
        incident: Incident,
        message: str | None,
        earlier: Incident | None = None,
        same_batch: bool = False,
    ) -> None:
        with self._warn_on_error("printing"):
            self._terminal.show(incident, message, same_batch)
        self.log(incident, earlier)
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
