"""One call of a program that updates: reads its journals, reports, and recovers.

While the steps are healthy, a call is read only when the next one is about to begin, or when
someone asks for the incidents. The script prepares its next batch meanwhile, and a replay still
finds the weights of the bad step.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.program import Program, Record
from nanguard.backends.jax._explain.failure import explain_failure
from nanguard.backends.jax._explain.replay import ProgramReplay, surviving_arguments
from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer, RunState
from nanguard.backends.jax._thread import (
    GradientCall,
    UpdateCall,
    WatchedCall,
    place_among_last_results,
    report,
    thread,
)
from nanguard.core.incident import NonFiniteError
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import scan_arrays
from nanguard.core.stats import Stats
from nanguard.guard.journal_reader import JournalReader
from nanguard.guard.supervisor import Report, Supervisor
from nanguard.reporting.reporter import Batch

# A loader may fill the same NumPy array again. Up to this size it is copied for a late replay.
_MOST_COPIED_BYTES = 1 << 20

# For a call that has not seen the forward pass, and so cannot speak for its buffers.
_UPDATE_ONLY = "skipped; weights and optimizer are untouched"
_ZEROED = "had its gradients zeroed"

_unread: dict[Unread, int] = {}  # oldest first, each with its thread


def settle(supervisor: Supervisor | None = None) -> None:
    """Reads this thread's calls that have not been read, and this supervisor's in any thread."""
    for call, ident in list(_unread.items()):
        if ident == threading.get_ident() or supervisor in call.supervisors:
            call.settle()


def settle_before(program: Program) -> None:
    for call, ident in list(_unread.items()):
        shared = not call.program.layouts.keys().isdisjoint(program.updated)
        if shared or ident == threading.get_ident():
            call.settle()


class Unread(ABC):
    """A call that the device may still be working on."""

    program: Program
    supervisors: Sequence[Supervisor]

    def postpone(self) -> None:
        _unread[self] = threading.get_ident()

    def settle(self) -> None:
        if _unread.pop(self, None) is not None:  # Another thread may have been quicker.
            self.finish()

    @abstractmethod
    def finish(self) -> None:
        """Waits for the device, and reports what the call has found."""


class Call(Unread):
    def __init__(
        self,
        program: Program,
        head: np.ndarray,
        args: Sequence[Any],
        earlier: list[GradientCall],
        results: list[Any],
        record: Any,
    ) -> None:
        self.program, self.supervisors, self.results = program, program.supervisors, results
        self._head, self._args, self._earlier, self._record = head, list(args), earlier, record
        self._updates = [UpdateCall(each, program) for each in program.updated]
        self._watched = WatchedCall.running()
        self._late, self._inexact = False, False
        self._copies: dict[int, np.ndarray] = {}  # by the id of the original
        self.spoiled: dict[int, str] = {}  # arguments that a skipped step has returned, by place
        thread.last_updates = self._updates
        if self._watched is not None:
            self._watched.updates += tuple(self._updates)
            if program.checked_losses:
                self._watched.checked += tuple(id(results[at]) for at in program.checked_losses)

    def postpone(self) -> None:
        self._late, program, args = True, self.program, self._args
        if jax.default_backend() != "cpu":
            self._record.copy_to_host_async()
        if program.skips_whole and len(program.updated) == 1 and self._watched is None:
            for pair in program.state:  # A skip returns them, so their memory can be freed.
                args[pair.old] = None
        for at in program.data:
            if type(args[at]) is np.ndarray:
                if args[at].nbytes <= _MOST_COPIED_BYTES:
                    self._copies[id(args[at])] = copy = args[at].copy()
                    args[at] = copy
                else:
                    self._inexact = True
        super().postpone()

    def finish(self) -> None:
        """Waits for the device. A skip or a rollback may change `results`."""
        program = self.program
        if self._late:
            program.note_late_read(self.results)
        try:
            with _versions.unrestricted():
                record = program.read(self._record)
        except Exception as error:
            explain_failure(program.supervisors[0], program.plan, self._args, error)
            if self._late:  # The script gets the same error from its own results.
                return
            raise
        incidents = []
        for at, update in enumerate(self._updates):
            found = self._read(update.optimizer, record, at)
            update.healthy = not found
            incidents += [(update.optimizer, pending) for pending in found]
        if incidents:
            with _versions.unrestricted(), _versions.outside_any_trace():
                self._recover(incidents)

    def _read(
        self, optimizer: ProtectedOptimizer, record: Record, at: int
    ) -> list[PendingIncident]:
        tracker, written = optimizer.tracker, record.journals[at]
        optimizer.has_run, optimizer.after_bad_step, tracker.changed = True, None, False
        if written.counters[1] and not self.program.loops:
            note_weights(optimizer, self.program, self._before_step(not written.steps[:, 1].any()))
        found = JournalReader(tracker, self.program.layouts[optimizer]).read(written)
        spared, replaced = record.notes[at]
        if spared or replaced:
            optimizer.take_note(spared=bool(spared), replaced=bool(replaced))
        for pending in found:
            seen = pending.measurements
            if optimizer.supervisor.distributed():
                seen.origin = seen.origin or 0  # so that one process speaks for all
            # The journal says that a loss scale has collapsed, but has no room for its value.
            seen.faults = [
                each._replace(stats=Stats(absmax=record.scale)) if each.role is Role.SCALE else each
                for each in seen.faults
            ]
        return found

    def _recover(self, incidents: list[tuple[ProtectedOptimizer, PendingIncident]]) -> None:
        program, args, results = self.program, self._args, self.results
        skipped = [each.tracker.skipped for each in program.updated]
        before = self._before_step(all(skipped))
        batch = self._batch(before)
        for optimizer in program.updated:
            optimizer.after_bad_step = self._state(optimizer)
        if any(skipped) and not program.loops:
            self._put_back_what_was_fed_back()
        reports = []
        for optimizer, pending in incidents:
            if pending.action == "skip" and not (program.differentiates or self._watched):
                pending.outcome = _ZEROED if program.only_zeroes else _UPDATE_ONLY
            source = ProgramReplay(
                program, self._head, before, self._earlier, optimizer, pending, batch
            )
            source.spoiled, source.saw_later_data = self.spoiled, self._inexact
            reports.append(Report(optimizer.supervisor, pending, source))
        try:
            report(reports)
        except NonFiniteError as stop:
            for pair in () if self._late else program.plan.pairs:
                if is_deleted(args[pair.old]):
                    _versions.revive(args[pair.old], results[pair.new])
            raise stop.with_traceback(None) from None
        if any(skipped) and program.only_zeroes and program.supervisors[0].automatic:
            program.supervisors[0].say_once(
                "by hand",
                "the update is written by hand, outside the jit of its gradients, so a skip only "
                "makes those zero. Momentum, weight decay and batch statistics are not held back",
            )
        if not self._late:  # Otherwise the next call starts from the snapshot.
            roll_back(program, results, [pair.new for pair in program.state])

    def _before_step(self, skipped: bool) -> list[Any]:
        """Each argument as it was, or None. A skip has returned the state unchanged."""
        state = self.program.state if skipped and not self.program.loops else ()
        returned = {pair.old: self.results[pair.new] for pair in state}
        gone = [each is None or is_deleted(each) for each in self._args]
        return [returned.get(at) if gone[at] else each for at, each in enumerate(self._args)]

    def _batch(self, args: list[Any]) -> Batch:
        if self._watched is not None:
            given = surviving_arguments(self._watched)
            return (
                jax.tree.map(lambda a: self._copies.get(id(a), a), given) if self._copies else given
            )
        places = self.program.data if self.program.carries_weights else ()
        return tuple(args[at] for at in places), {}

    def _state(self, optimizer: ProtectedOptimizer) -> RunState:
        program = self.program
        if program.carries_weights:
            arrays = [self.results[pair.new] for pair in program.state]
            return RunState(arrays, program.weights[optimizer])
        given = dict(zip(program.plan.graph.ins, self._args, strict=True))
        gates = [each for each in program.plan.gates.values() if each.tag.optimizer is optimizer]
        named = [
            each for g in gates for each in zip(g.tag.update_names, g.given.params, strict=False)
        ]
        places = {name: at for at, (name, slot) in enumerate(named) if slot in given}
        return RunState([given.get(slot) for _, slot in named], places)

    def _put_back_what_was_fed_back(self) -> None:
        """What the last call returned and this one took is state, whatever its jaxpr says."""
        for old in () if self._late else self._args:
            at = place_among_last_results(old)
            if at is None or at not in self.program.unpaired or is_deleted(old):
                continue
            # A scalar may be the clock that picks the data, and so goes on if it can.
            new = self.results[at]
            if new.shape == old.shape and (old.ndim or measure.spoiled(new, old)):
                self.results[at] = old


def roll_back(program: Program, arrays: list[Any], places: list[int]) -> None:
    """Puts a snapshot that has just been restored at the places of the program's state."""
    for optimizer in program.updated if program.carries_weights else ():
        if (snapshot := optimizer.take_restored()) is not None:
            for at, value in zip(
                places, snapshot.replace([arrays[at] for at in places]), strict=True
            ):
                arrays[at] = value


def note_weights(optimizer: ProtectedOptimizer, program: Program, args: Sequence[Any]) -> None:
    """Scans the weights for the tracker, which tells from them whether an update blew them up."""
    weights = {n: args[program.state[at].old] for n, at in program.weights[optimizer].items()}
    if weights and all(isinstance(w, jax.Array) and not w.is_deleted() for w in weights.values()):
        with (
            optimizer.supervisor.warn_on_error("the scan of the weights"),
            _versions.unrestricted(),
        ):
            optimizer.tracker.baseline.dead_weights(scan_arrays([*weights], [*weights.values()]))
