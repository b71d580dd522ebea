"""One attempted update: it is measured, perhaps mended, and perhaps undone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _clip, _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.device import capturing
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect import consensus
from nanguard.backends.torch._protect.backward import scalar
from nanguard.backends.torch._protect.buffers import keep_others, restore_others
from nanguard.backends.torch._protect.measure import MeasuredStep, Reading
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.backends.torch._protect.ranks import Ranks, rank
from nanguard.backends.torch._protect.side_state import leniency
from nanguard.backends.torch._protect.snapshot import Pairs, Snapshot, copies_of, load
from nanguard.backends.torch._ranks import engines
from nanguard.backends.torch._thread import thread
from nanguard.core import rules
from nanguard.core.decision import NONFINITE, WARN, Decision
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Gate
from nanguard.guard.tracker import Attempt


class _BadEvaluation(NamedTuple):
    """An evaluation of a closure, after its first, that was not finite."""

    step: MeasuredStep
    weights: Pairs


class TorchGate(Gate):
    """`step.py` calls `admit` and then `finish`, with the recorder paused."""

    # Defaults on the class, since most steps need none of these.
    _loss: Any = None  # that a closure has returned
    _earlier: Pairs = ()  # what a replay must load, to see what the bad step saw
    _undo: Snapshot | None = None
    _signs: Sequence[float] = ()  # that the fault arose on this rank
    _first_bad_evaluation: _BadEvaluation | None = None
    _bad_points: tuple[object, ...] = ()
    _abandoned = _verified = _verifying = False
    _replaced: Measurements | None = None  # of gradients whose NaN the script has removed
    _step: MeasuredStep
    _attempt: Attempt

    def __init__(self, protected: ProtectedOptimizer, optimizer: torch.optim.Optimizer) -> None:
        self.protected = protected
        self.optimizer = optimizer
        protected.parameters.follow(optimizer)
        if protected.tracker.policy.rollbacks and not capturing():
            explain.call_paused(protected.tracker.snapshot_if_due, protected.capture)

    def admit(self, loss: Any = None) -> bool:
        """Has the step judged, and mended where the policy says so. True if the update may run."""
        self._loss = loss
        self._attempt = attempt = self.protected.tracker.admit(self)
        if attempt.measurements.scaler_overflow or not attempt.decision.verdict.apply:
            _internals.note_step_called(self.optimizer)
            return False
        if self.protected.foreign:
            self.prepare_undo()
        attempt.verifying = self._verifying  # A line search has its copy made beforehand.
        return True

    def reconsider(self, loss: Any) -> None:
        """Takes a closure's further evaluation. A line search may back away from a bad point, so
        only where it ends is judged."""
        self._loss = loss
        step, protected = self._read(self._start_reading(verify_weights=False))[0], self.protected
        if step.measurements.for_decision().nonfinite and protected.backward.ranks is None:
            self._bad_points += (self.point(),)
            if self._first_bad_evaluation is None:
                weights = copies_of(protected.parameters.tensors)
                self._first_bad_evaluation = _BadEvaluation(step, weights)

    def abandon(self) -> bool:
        """After an error in the optimizer: True if a bad evaluation explains it."""
        can_undo = self._undo is not None and self.protected.tracker.policy.action != "warn"
        self._abandoned = can_undo and self._first_bad_evaluation is not None
        return self._abandoned

    def finish(self) -> PendingIncident | None:
        """Has the step verified and counted, and brings the buffers' copy up to date."""
        protected, attempt = self.protected, self._attempt
        pending = protected.tracker.finish(attempt)
        del self._attempt  # It refers to this gate, and the cycle would keep the optimizer alive.
        for buffers in protected.buffers:
            buffers.keep()
        engines.after_update(protected, attempt)
        if pending is not None:
            self._after_incident(pending, attempt.decision)
        elif self._replaced is not None:
            pending = leniency.tell_of_replacing(protected, self._replaced)
        elif protected.surroundings.sums.waiting:
            protected.surroundings.after_good_update(protected.supervisor.say_once)
        keep_others()
        return pending

    def close(self) -> None:
        """Called when the optimizer's own `step` has ended, also by an error."""

    def after_no_incident(self) -> None:
        self.protected.explainer.after_update()

    def bad_update(self) -> explain.BadUpdate:
        culprit = self._step.culprit
        return explain.BadUpdate(
            calls=[each.call for each in self._step.passes],
            culprit=culprit.call if culprit else None,
            earlier=self._earlier,
            ranks=self.protected.ranks,
            optimizer=self.optimizer,
        )

    # What the tracker calls.

    def measure(self, verify_weights: bool) -> Measurements:
        protected = self.protected
        if verify_weights:
            protected.find_buffers()
            protected.surroundings.note_modes(o for each in protected.buffers for o in each.owners)
        reading = self._start_reading(verify_weights)
        others, ranks = protected.backward.others, protected.ranks
        if ranks is not None:
            measurements = self._confer(ranks, reading, verify_weights)
        else:
            measurements = self._take(self._read(reading)[0])
            if others.ranks is not None or others.by_hand or others.unknown:
                engines.judge_without_conferring(others, measurements)
        if measurements.scaler_overflow:
            measurements.allow_for_scaler(self._step.scale)
        return measurements

    def dead_weights(self) -> Sequence[Fault]:
        if self._verified:  # by some rank, which will not come to confer
            return ()
        return self._on_any_rank(self._dead_here())

    def on_incident(self, measurements: Measurements, decision: Decision) -> None:
        if decision.verdict.kind != NONFINITE:
            return
        protected, parameters = self.protected, self.protected.parameters
        for buffers in protected.buffers:
            explain.mark(Role.BUFFER, measurements.faults, buffers.current())
        if self._step.culprit is None:
            explain.mark(Role.GRADIENT, measurements.all_faults(), parameters.gradients())
        if decision.verdict.apply:
            self._keep_for_replay()

    def sanitize(self, limit: float) -> None:
        gradients = self.protected.parameters.gradients()[1]
        elements = sum(each.numel() for each in gradients)  # A DTensor counts all its shards.
        _clip.zero_bad_elements(gradients, rules.sanitize_bound(limit, max(elements, 1)))
        self._restore_buffers(whole=False)
        restore_others()

    def scale_gradients(self, factor: float) -> None:
        _clip.multiply(self.protected.parameters.gradients()[1], factor)

    def prepare_undo(self) -> None:
        protected, self._verifying = self.protected, True
        if self._undo is None and protected.can_copy:
            protected.can_copy = False
            with protected.supervisor.warn_on_error("the copy for verifying each update"):
                self._undo = Snapshot(self.optimizer, protected.parameters)
                protected.can_copy = True

    def result_faults(self) -> Sequence[Fault]:
        parameters, ranks = self.protected.parameters, self.protected.ranks
        spoiled: list[Fault] = []
        with self.protected.supervisor.warn_on_error("verifying an update"):
            spoiled = self._undo.spoiled_since(self.optimizer) if self._undo else []
        explain.mark(Role.RESULT, spoiled, (parameters.names, parameters.tensors))
        # Replicas reach the same result by themselves. Shards have to confer.
        faults = self._on_any_rank(spoiled, confer=ranks is not None and ranks.sharded)
        bad = self._first_bad_evaluation
        if bad is None or not (faults or self._abandoned or self.point() in self._bad_points):
            return faults
        # The search has ended badly, and that evaluation says why.
        self._step, self._earlier = bad
        bad.step.measurements.unfixable = True
        self.protected.tracker.revise(self._attempt, bad.step.measurements)
        return ()

    def undo(self) -> None:
        if self._undo is not None:
            self._undo.restore(self.optimizer)
        self._restore_buffers(whole=True)
        restore_others()
        scaler = self.protected.scaler
        if scaler is not None and not self._attempt.decision.given.fatal:
            # The batch was at fault, not the scale, which bad batches would otherwise drive to 0.
            for flag in _internals.scaler_state(scaler, self.optimizer)[1:]:
                flag.zero_()

    def _start_reading(self, verify_weights: bool) -> MeasuredStep | Reading:
        """This rank's own view of the step."""
        protected, loss = self.protected, self._loss
        passes = protected.backward.take()
        stated = protected.supervisor.observed.take(protected, thread.passes)
        if not (stated or passes) and isinstance(loss, torch.Tensor | float):
            stated = [loss if isinstance(loss, float) else scalar(loss)]
        return protected.meter.start(
            self.optimizer, passes, stated, protected.buffers, protected.scaler, verify_weights
        )

    def _read(
        self, reading: MeasuredStep | Reading, beside: torch.Tensor | None = None
    ) -> tuple[MeasuredStep, list[float]]:
        if isinstance(reading, Reading):
            return reading.wait(beside)
        return reading, [] if beside is None else beside.tolist()

    def _confer(
        self, ranks: Ranks, reading: MeasuredStep | Reading, verified: bool
    ) -> Measurements:
        others = self.protected.backward.others
        standing = consensus.Standing(verified, others.has_been_alone)
        early = consensus.send_early(ranks, reading, standing) if ranks.confers_early else None
        step, values = self._read(reading, early)
        measurements = self._take(step)
        self._signs = consensus.suspicion(measurements)
        self._verified, apart = consensus.agree(ranks, measurements, standing, values)
        if apart:
            others.has_been_alone = False
            consensus.share_history(ranks, self.protected.tracker)
        return measurements

    def _take(self, step: MeasuredStep) -> Measurements:
        """Takes out of a bad step what the script, or its optimizer, has seen to itself."""
        self._step, measurements, protected = step, step.measurements, self.protected
        if step.culprit is None and not measurements.faults:
            return measurements
        if any(fault.role is Role.WEIGHT for fault in measurements.faults):
            others = [fault for fault in measurements.faults if fault.role is not Role.WEIGHT]
            measurements.faults = [*others, *self._dead_here()]
        leniency.repair_dropped_batch(protected, measurements)
        fused = getattr(self.optimizer, "grad_scale", None) is not None
        replaced = leniency.accept_replaced(
            protected, measurements, self._step.scale if fused else 1
        )
        if replaced is not None and leniency.is_news(protected):
            self._replaced = replaced
            self._keep_for_replay()
        return measurements

    def _dead_here(self) -> list[Fault]:
        """Weights that the optimizer has moved along a bad gradient, as SAM does, are put back."""
        protected = self.protected
        dead = protected.meter.dead_weights(self.optimizer)
        if not dead or protected.tracker.policy.action == "warn":
            return dead
        if self._undo is not None:
            self._undo.restore(self.optimizer)
        ours = set(map(id, protected.parameters.tensors))
        for peer in list(protected.peers):
            load([pair for pair in peer.rescue.weights if id(pair[0]) in ours])
        self._step.measurements.unfixable = True
        return protected.meter.dead_weights(self.optimizer)

    def _keep_for_replay(self) -> None:
        """For an update that is applied, and explained afterwards."""
        protected = self.protected
        if protected.tracker.policy.replay:
            with protected.supervisor.warn_on_error("the copy for a replay"):
                buffers = [pair for each in protected.buffers for pair in each.earlier()]
                self._earlier = [*copies_of(protected.parameters.tensors, "cpu"), *buffers]

    def _after_incident(self, pending: PendingIncident, decision: Decision) -> None:
        protected, ranks, verdict = self.protected, self.protected.ranks, decision.verdict
        if ranks is not None:
            faults = pending.measurements.faults
            protected.dead_on_some_rank = any(each.role is Role.WEIGHT for each in faults)
            if verdict.kind:
                origin, seen, alone = consensus.find_origin(ranks, self._step.passes, self._signs)
                pending.origin_is_sure = seen and alone
                if not seen and verdict.kind == NONFINITE:
                    engines.doubt_origin(protected, pending)
            else:  # A divergence is no rank's fault, and is still to be printed only once.
                origin = int(min(ranks.gather([rank()]))[0])
            pending.measurements.origin = origin
        if verdict.kind == NONFINITE and verdict.action > WARN:
            # A generator's bad batch also passes through the critic, whose turn is yet to come.
            others = {each for peer in list(protected.peers) for each in peer.buffers}
            for buffers in others.difference(protected.buffers):
                buffers.restore_if_spoiled()
            protected.surroundings.after_skip(pending.measurements.loss)

    def _on_any_rank(self, faults: Sequence[Fault], confer: bool = True) -> Sequence[Fault]:
        ranks = self.protected.ranks
        if faults and self._signs:
            self._signs = [*self._signs[:1], True, *self._signs[2:]]
        if confer and ranks is not None and ranks.any(bool(faults)):
            return consensus.share_faults(ranks, faults)
        return faults

    def _restore_buffers(self, whole: bool) -> None:
        bad = {each.name for each in self._step.measurements.faults if each.role is Role.BUFFER}
        for buffers in self.protected.buffers:
            buffers.restore(bad, whole=whole)

    def point(self) -> object:
        """Enough of the weights to know them again."""
        parameters = self.protected.parameters
        return scan_tensors(parameters.names, parameters.tensors).items()


class OverflowGate(TorchGate):
    """An update that a loss scaler other than `GradScaler` has skipped, at `loss_scale`."""

    def __init__(
        self, protected: ProtectedOptimizer, optimizer: torch.optim.Optimizer, loss_scale: float
    ) -> None:
        super().__init__(protected, optimizer)
        self._loss_scale = loss_scale

    def _read(
        self, reading: MeasuredStep | Reading, beside: torch.Tensor | None = None
    ) -> tuple[MeasuredStep, list[float]]:
        step = super()._read(reading, beside)[0]  # Without the values, the ranks confer in full.
        step.measurements.scaler_overflow, step.scale = True, self._loss_scale
        return step, []
