"""Lets the GPU decide a step, without a host sync. A fused optimizer takes a flag to skip on.

The host judges the same numbers when they have arrived, and before the next update at the latest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._device.summary import Summary
from nanguard.backends.torch._device.unread import Scratch, Sent, UnreadStep
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._protect.buffers import keep_others
from nanguard.backends.torch._protect.gate import TorchGate
from nanguard.backends.torch._protect.measure import MeasuredStep, Reading
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.backends.torch._protect.ranks import in_process_group
from nanguard.backends.torch._protect.side_state import statistics
from nanguard.backends.torch._thread import thread
from nanguard.core.decision import Decision
from nanguard.core.measurements import Fault, Measurements
from nanguard.core.pending import PendingIncident
from nanguard.core.sites import current_site
from nanguard.guard.interfaces import Gate, Replayable
from nanguard.guard.side_state.review import Review
from nanguard.patching.patches import shadowed

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# Times a norm within the limit, this is still finite, also after any momentum.
_LARGEST_RATE = 1e3
_INPUTS_EVERY = 16  # steps


def takes_a_flag(optimizer: torch.optim.Optimizer) -> bool:
    fused = type(optimizer) in _FUSED and all(each.get("fused") for each in optimizer.param_groups)
    return fused and versions.HAS_EVENTS


def may_decide_on_device(protected: ProtectedOptimizer) -> bool:
    """Only where a skip is all that can be due, and hearing of it a step later does no harm."""
    tracker, policy = protected.tracker, protected.tracker.policy
    only_skips = policy.action == "skip" and policy.spike in ("warn", "ignore")
    may_stop = policy.rollbacks or policy.patience == 1 or policy.max_bad_fraction < 0.01
    # Another optimizer would move weights that the explanation needs.
    alone = len(protected.peers) == 1 and not in_process_group()
    alone = alone and not statistics.are_in_use()
    # The flag does not keep fused SGD from taking its first momentum for initialised.
    settled = tracker.baseline.updates and not (tracker.state.recent_bad or tracker.verifies_next)
    explainable = thread.recorder is None and protected.unread.inputs.last is not False
    return bool(only_skips and not may_stop and alone and settled and explainable)


class DeviceGate(TorchGate):
    """Where the device cannot tell whether this step is sound, it is an ordinary gate."""

    _ahead: MeasuredStep | Reading | None = None
    _flag: torch.Tensor | None = None
    _unread: UnreadStep | None = None

    def admit(self, loss: Any = None) -> bool:
        self._loss = loss
        self._ahead = reading = self._start_reading(verify_weights=False)
        if isinstance(reading, Reading) and not (reading.narrow or reading.doubtful):
            self._set_flag(reading)
        return self._flag is not None or super().admit(loss)

    def finish(self) -> PendingIncident | None:
        if self._flag is None:
            return super().finish()
        protected = self.protected
        step = UnreadStep(self._reading, Sent.start(self._after_update()), current_site())
        if protected.unread.inputs.last and not step.sent.arrival.query():
            self._unread = step
            return None
        self._step, pending = judge(protected, step)
        return pending

    def after_no_incident(self) -> None:
        unread, log = self.protected.unread, self.protected.explainer.set_aside()
        if self._unread is not None:
            unread.add(self._unread._replace(aside=log))
        if not unread.inputs.last or self.protected.tracker.step % _INPUTS_EVERY == 0:
            unread.inputs.note(log)

    def close(self) -> None:
        if self._flag is not None:
            self._flag_is_set.close()

    def _start_reading(self, verify_weights: bool) -> MeasuredStep | Reading:
        ahead, self._ahead = self._ahead, None
        return ahead or super()._start_reading(verify_weights)

    def _set_flag(self, reading: Reading, withhold: bool = True) -> None:
        pairs = [each.beside_their_copies() for each in self.protected.buffers]
        if reading.rate > _LARGEST_RATE or None in pairs or (summary := reading.summary()) is None:
            return
        self._pairs = [pair for each in pairs for pair in each or ()]
        if any(values.device != summary.norm.device for values, _ in self._pairs):
            return
        self._reading, self._summary = reading, summary
        flag = _is_bad(summary, reading)
        self._flag = flag if withhold else flag.zero_()
        if (overflow := getattr(self.optimizer, "found_inf", None)) is not None:  # a scaler's
            torch.maximum(flag, overflow.reshape(()), out=flag)
        self._joined = reading.joined(flag.reshape(1))  # now, since a scaler's numbers are live
        self._flag_is_set = contextlib.ExitStack()
        self._flag_is_set.enter_context(shadowed(self.optimizer, "found_inf", flag))

    def _after_update(self) -> torch.Tensor:
        """Does on the device what `undo` would. Returns the numbers for the host."""
        protected = self.protected
        assert self._flag is not None
        if self._pairs:
            _restore_where(self._flag.bool(), self._pairs, protected.unread.scratch)
        for buffers in protected.buffers:
            buffers.keep()
        keep_others()
        if protected.scaler is not None and (beside := self._summary.beside) is not None:
            # The scale must not fall where the batch was at fault.
            for flag in _internals.scaler_state(protected.scaler, self.optimizer)[1:]:
                flag.masked_fill_(beside.isnan(), 0)
        return self._joined


class _Hindsight(Gate):
    """Shows the tracker a step that is over. Nothing is left to mend or to undo."""

    def __init__(self, protected: ProtectedOptimizer, step: MeasuredStep) -> None:
        self._protected, self._step = protected, step

    def measure(self, verify_weights: bool) -> Measurements:
        found = self._step.measurements
        found.doubtful, found.unfixable = False, True
        if verify_weights:
            found.faults = [*found.faults, *self.dead_weights()]
        if found.scaler_overflow:
            found.allow_for_scaler(self._step.scale)
        return found

    def dead_weights(self) -> Sequence[Fault]:
        optimizer = self._protected.optimizer()
        return () if optimizer is None else self._protected.meter.dead_weights(optimizer)

    def on_incident(self, measurements: Measurements, decision: Decision) -> None: ...

    def sanitize(self, limit: float) -> None: ...

    def scale_gradients(self, factor: float) -> None: ...

    def prepare_undo(self) -> None: ...

    def result_faults(self) -> Sequence[Fault]:
        return ()

    def undo(self) -> None: ...


def judge(
    protected: ProtectedOptimizer, unread: UnreadStep
) -> tuple[MeasuredStep, PendingIncident | None]:
    """Counts the step. Where host and device differ, what the device has done is reported."""
    tracker, (step, withheld) = protected.tracker, unread.read()
    pending = tracker.finish(tracker.admit(_Hindsight(protected, step)))
    tracker.skipped = withheld
    if pending is not None and pending.action != "raise" and not step.measurements.clipped:
        pending.action = "skip" if withheld else "warn"
        protected.surroundings.after_skip(step.measurements.loss)
    elif protected.surroundings.sums.waiting and not withheld:
        protected.surroundings.after_good_update(protected.supervisor.say_once)
    return step, pending


def catch_up(protected: ProtectedOptimizer, leave: int = 0) -> None:
    """Reports the steps that are unread, but for the last `leave` if they have not arrived."""
    steps = protected.unread.steps
    while steps and (len(steps) > leave or steps[0].sent.arrival.query()):
        unread = protected.unread.take()
        step, pending = explain.call_paused(judge, protected, unread)
        if pending is not None:
            protected.supervisor.report(pending, _source(protected, step, pending, unread))


def _source(
    protected: ProtectedOptimizer, step: MeasuredStep, pending: PendingIncident, unread: UnreadStep
) -> Replayable | None:
    if unread.aside is None:
        return None
    with explain.paused():  # The next forward pass may have changed them since.
        earlier = [pair for each in protected.buffers for pair in each.earlier()]
    culprit = step.culprit.call if step.culprit else None
    calls = [each.call for each in step.passes]
    update = explain.BadUpdate(calls, culprit, earlier, None)
    source = protected.explainer.after_incident(pending, update, aside=unread.aside)
    source.review = Review(pending.step, protected.surroundings)
    return source


def _is_bad(summary: Summary, reading: Reading) -> torch.Tensor:
    """1 or 0, as float32. Our own clip tames any norm that is finite."""
    norm = summary.norm_now + summary.norm * 0 if reading.clippings else summary.norm
    flag = torch.empty((), dtype=torch.float32, device=norm.device)
    return torch.ne(norm.clamp(max=reading.limit), norm, out=flag)


def _restore_where(
    bad: torch.Tensor,
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]],
    kept: dict[object, Scratch],
) -> None:
    for dtype in dict.fromkeys(values.dtype for values, _ in pairs):
        values, copies = zip(*(pair for pair in pairs if pair[0].dtype is dtype), strict=True)
        scratch = kept.get((dtype, bad.device))
        if scratch is None or scratch.shapes != [each.shape for each in values]:
            scratch = kept[dtype, bad.device] = Scratch(values)
        _internals.copy_all([*scratch.old_parts, *scratch.new_parts], [*copies, *values])
        torch.where(bad, scratch.old, scratch.new, out=scratch.new)
        _internals.copy_all(values, scratch.new_parts)
