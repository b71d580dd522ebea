"""One attempted update: it is measured, judged, perhaps mended, and perhaps undone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch import _clip, _consensus, _internals, _replay
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._gauge import Measurement, allow_for_scaler
from nanguard.backends.torch._intake import scalar
from nanguard.backends.torch._parameters import Named
from nanguard.backends.torch._snapshot import Pairs, Snapshot, copies_of
from nanguard.backends.torch._tracing import tracer
from nanguard.core.decision import NONFINITE, SPIKE, WARN
from nanguard.core.measurements import Fault, Role
from nanguard.core.monitor import Decision

if TYPE_CHECKING:
    from nanguard.backends.torch._gate import Gate


class Attempt:
    # Defaults on the class, since most steps need none of these.
    stage: Pairs = ()  # what a replay must load, to see what the bad step saw
    _closure: _replay.Call | None = None
    _undo: Snapshot | None = None
    _signs: Sequence[float] = ()
    # The first bad evaluation of a closure after its first, and how to repeat it.
    _mishap: tuple[Measurement, Pairs, _replay.Call | None] | None = None
    _bad_points: tuple[object, ...] = ()
    _abandoned = _only_closure = False
    measurement: Measurement
    ruling: Decision

    def __init__(self, gate: Gate, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._gate = gate

    def expect(self, closure: _replay.Call | None) -> None:
        if self._mishap is None:
            self._closure = closure

    def admit(self, loss: Any = None) -> bool:
        """Judges the step, and mends it where the policy says so. True if the update may run."""
        if tracer.recorder is None:
            return self._admit(loss)
        with tracer.paused():
            return self._admit(loss)

    def _admit(self, loss: Any) -> bool:
        gate = self._gate
        verify = gate.monitor.verification_due()
        if verify:
            gate.find_buffers()
        self.measurement = measurement = self._measure(loss, verify)
        self._judge()
        if self.ruling.verdict.kind:
            self._handle_incident(verified=verify)
        if not self.ruling.verdict.apply or measurement.overflowed:
            _internals.note_step_called(self.optimizer)
            return False
        if measurement.doubtful and self._undo is None:
            self._undo = Snapshot(self.optimizer, gate.parameters)
        return True

    def prepare_undo(self) -> None:
        with tracer.paused():
            self._undo = Snapshot(self.optimizer, self._gate.parameters)

    def reconsider(self, loss: Any) -> None:
        """A line search may back away from a bad point, so only where it ends is judged."""
        with tracer.paused():
            measurement = self._measure(loss, verify=False, confer=False)
            if measurement.evidence.reading().nonfinite and self._gate.intake.ranks is None:
                self._bad_points += (self._point(),)
                if self._mishap is None:
                    stage = copies_of(self._gate.parameters.tensors)
                    self._mishap = measurement, stage, self._closure

    def _point(self) -> object:
        """Enough of the weights to know them again."""
        return scan_tensors(self._gate.parameters.names, self._gate.parameters.tensors).items()

    def abandon(self) -> bool:
        """After an error in the optimizer: True if a bad evaluation explains it."""
        can_undo = self._undo is not None and self._gate.monitor.policy.action != "warn"
        self._abandoned = can_undo and self._mishap is not None
        return self._abandoned

    def conclude(self) -> None:
        """Verifies the result where that is needed, and brings buffers and scaler in line."""
        if self.ruling.verdict.kind or self._undo or self._gate.buffers:
            tracer.unseen(self._tidy_up)

    def _tidy_up(self) -> None:
        gate = self._gate
        if self._undo is not None:
            self._verify(self._undo)
        reading, _, verdict = self.ruling
        evidence, ranks = self.measurement.evidence, gate.ranks
        if verdict.kind and ranks is not None:
            evidence.origin = _consensus.find_origin(ranks, self.measurement, self._signs)
        for buffers in gate.buffers:
            if not verdict.apply:
                buffers.restore(self._bad_buffers(), whole=True)
            buffers.keep()
        if verdict.kind == NONFINITE and verdict.action > WARN:
            # A generator's bad batch also passes through the critic, whose turn is yet to come.
            others = {each for other in gate.guard._gates for each in other.buffers}
            for buffers in others.difference(gate.buffers):
                buffers.restore_if_spoiled()
        if gate.scaler is not None and not (verdict.apply or reading.fatal):
            # The batch was at fault, not the scale, which bad batches would otherwise drive to 0.
            for flag in _internals.scaler_state(gate.scaler, self.optimizer)[1:]:
                flag.zero_()

    def calls(self) -> tuple[list[_replay.Call], _replay.Call | None]:
        """The calls that fed this update, if all can be repeated, and the one that went bad."""
        passes, culprit = self.measurement.passes, self.measurement.culprit
        calls = [each.call for each in passes] or [_replay.thread.call]
        if self._only_closure or calls[-1] is None:
            return [self._closure] if self._closure else [], None
        unique = [] if None in calls else list(dict.fromkeys(filter(None, calls)))
        return unique, culprit.call if culprit else None

    def _measure(self, loss: Any, verify: bool, confer: bool = True) -> Measurement:
        gate = self._gate
        passes = gate.intake.take()
        stated = gate.guard._observed.take(gate)
        if not (stated or passes) and isinstance(loss, torch.Tensor | float):
            stated = [loss if isinstance(loss, float) else scalar(loss)]
        measurement = gate.gauge.measure(
            self.optimizer, passes, stated, gate.buffers, gate.scaler, verify
        )
        if confer and gate.intake.ranks is not None:
            self._signs, ranks = _consensus.suspicion(measurement), gate.ranks
            if ranks is None:
                _consensus.trust_only_gradients(measurement)
            else:
                _consensus.agree(ranks, measurement)
        if measurement.overflowed:
            allow_for_scaler(measurement)
        return measurement

    def _judge(self, *, unfixable: bool = False) -> None:
        reading = self.measurement.evidence.reading()
        if unfixable or self.measurement.overflowed:
            reading = reading._replace(unfixable=True)
        self.ruling = self._gate.monitor.judge(reading)

    def _handle_incident(self, verified: bool) -> None:
        gate, measurement = self._gate, self.measurement
        if self.ruling.verdict.kind != SPIKE and not verified:
            self._add_faults(gate.gauge.dead_weights(self.optimizer))
        verdict = self.ruling.verdict
        names, gradients = gate.parameters.gradients()
        if verdict.kind == NONFINITE:
            for buffers in gate.buffers:
                self._mark(Role.BUFFER, measurement.evidence.faults, buffers.current())
            if measurement.culprit is None:
                self._mark(Role.GRADIENT, measurement.evidence.all_faults(), (names, gradients))
            if verdict.apply and gate.monitor.policy.replay:
                self.stage = copies_of(gate.parameters.tensors, "cpu")
                for buffers in gate.buffers:
                    self.stage = [*self.stage, *buffers.earlier()]
        if verdict.sanitize:
            self._sanitize(names, gradients)
        elif verdict.apply and verdict.scale < 1.0:
            # The script's own clipping may have done some of the work already.
            wanted = verdict.scale * self.ruling.reading.norm
            if wanted < measurement.norm_now:
                _clip.multiply(gradients, wanted / measurement.norm_now)

    def _sanitize(self, names: Sequence[str], gradients: Sequence[torch.Tensor]) -> None:
        limit, ranks = self.measurement.evidence.limit, self._gate.ranks
        _clip.zero_bad_elements(gradients, limit)
        too_large = scan_tensors(names, gradients).norm > limit
        if ranks.any(too_large) if ranks else too_large:
            _clip.zero_bad_elements(gradients, 0.0)
        for buffers in self._gate.buffers:
            buffers.restore(self._bad_buffers(), whole=False)

    def _verify(self, undo: Snapshot) -> None:
        gate, verdict = self._gate, self.ruling.verdict
        if verdict.apply and not self.measurement.overflowed:
            faults = undo.spoiled_since(self.optimizer)
            self._mark(Role.RESULT, faults, (gate.parameters.names, gate.parameters.tensors))
            # Replicas reach the same result by themselves. Shards have to confer.
            failed = self._add_faults(faults, ask=gate.ranks is not None and gate.ranks.sharded)
            if self._mishap and (failed or self._abandoned or self._point() in self._bad_points):
                self.measurement, self.stage, self._closure = self._mishap
                self._only_closure = True
                self._judge(unfixable=True)
        if not self.ruling.verdict.apply:
            undo.restore(self.optimizer)

    def _add_faults(self, faults: Sequence[Fault], ask: bool = True) -> bool:
        ranks, evidence = self._gate.ranks, self.measurement.evidence
        if faults and self._signs:
            self._signs = [*self._signs[:1], True, *self._signs[2:]]
        if ask and ranks is not None and ranks.any(bool(faults)):
            faults = _consensus.share_faults(ranks, faults)
        if faults:
            evidence.faults = [*evidence.faults, *faults]
            self._judge()
        return bool(faults)

    def _bad_buffers(self) -> set[str]:
        faults = self.measurement.evidence.faults
        return {fault.name for fault in faults if fault.role is Role.BUFFER}

    @staticmethod
    def _mark(role: Role, faults: Sequence[Fault], among: Named) -> None:
        """Shows a running recorder what went bad outside the backward pass."""
        bad = {fault.name for fault in faults if fault.role is role}
        for name, tensor in zip(*among, strict=True):
            if name in bad and tracer.recorder is not None:
                tracer.recorder.target(role, tensor)
