"""The host's side of the updates, each of which reports through `jax.debug.callback`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax

from nanguard.backends.jax._public import gate
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._thread import report, thread
from nanguard.core.incident import NonFiniteError
from nanguard.core.pending import PendingIncident
from nanguard.guard.supervisor import Report
from nanguard.guard.tracker import Tracker


class Update(NamedTuple):
    tracker: Tracker
    pending: PendingIncident | None
    spared: bool = False  # some lanes of a `vmap` went on


class UpdateLog(JaxSupervisor):
    held: list[Update] | None = None  # while a step is watched. Callbacks run on any thread.
    expects_callbacks = False

    @contextlib.contextmanager
    def holding(self) -> Iterator[list[Update]]:
        """Collects the updates of its body, whose incidents are then the caller's to report."""
        self.poll()
        self.held = []
        try:
            yield self.held
            self.poll()
        finally:
            self.held = None

    def poll(self) -> None:
        if self.expects_callbacks and not thread.in_callback:
            try:
                jax.effects_barrier()
            except Exception:
                if self._postponed is None:  # Otherwise it is our own stop, as JAX has wrapped it.
                    raise

    def on_callback(self, reading: gate.Reading, summary: gate.Summary) -> None:
        thread.in_callback = True
        try:
            self.account(reading, summary)
        except NonFiniteError as stop:
            self._postponed = stop  # for the exit status
            raise  # Nothing else can end a script that is not watched.
        except Exception as error:
            self.warn_on_error.warn("the report of a step", error)
        finally:
            thread.in_callback = False

    def account(self, reading: gate.Reading, summary: gate.Summary) -> None:
        summary = jax.device_get(summary)
        if summary.device:
            return
        optimizer = reading.tag.optimizer
        tracker = optimizer.tracker
        optimizer.has_run, tracker.changed = True, False
        pending = tracker.finish(tracker.admit(gate.Decided(reading.measurements(summary))))
        spared = bool(tracker.skipped and summary.applied)
        optimizer.take_note(spared=spared, replaced=bool(summary.replaced))
        if self.held is not None:
            self.held.append(Update(tracker, pending, spared))
        elif pending is not None:
            report([Report(self, pending)])
