"""The host's account of one protected optimizer: its steps, its state and its rollbacks."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanguard.core import decision, rules
from nanguard.core.decision import Decision, State
from nanguard.core.measurements import FATAL, Fault, Measurements, WeightBaseline
from nanguard.core.ops import HOST
from nanguard.core.pending import PendingIncident
from nanguard.core.policy import Policy
from nanguard.core.sites import current_site
from nanguard.core.spikes import Level
from nanguard.core.stats import ScanResult, Stats
from nanguard.core.trend import BLOCK, LayerStats, Point, Trend
from nanguard.guard.interfaces import Gate, Restorable, Savable, SavedWeights
from nanguard.guard.progress import STREAK, Progress
from nanguard.guard.side_state.review import Surroundings
from nanguard.guard.snapshots import Snapshots
from nanguard.reporting.console import say
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import StepListener

WeightSaver = Callable[[Path], "SavedWeights | None"]

_updates = itertools.count(1)


@dataclass(slots=True)
class Attempt:
    """An update between `Tracker.admit` and `Tracker.finish`."""

    gate: Gate
    measurements: Measurements
    decision: Decision
    verifying: bool = False  # the gate has prepared to undo it

    @property
    def applies(self) -> bool:
        """Whether the update may run. A loss scaler that has seen an overflow skips it itself."""
        return bool(self.decision.verdict.apply)


class Tracker:
    """An eager adapter calls `admit`, runs the update if it may, and calls `finish`.

    A compiled one decides in its graph, and has a `JournalReader` bring the tracker up to date.
    """

    def __init__(
        self,
        policy: Policy,
        run_id: str,
        on_step: StepListener,
        target: Restorable | None = None,
        progress: Progress | None = None,
        warn_on_error: WarnOnError | None = None,
        on_start: Callable[[], object] = tuple,
    ) -> None:
        self.progress = progress  # under `install`
        self._warn_on_error = warn_on_error or WarnOnError()
        self._on_start = on_start
        self._has_warned_of_growth = False
        self.policy = policy
        self.run_id = run_id
        self.step = 0  # of the next update
        self.state = State()
        self.baseline = WeightBaseline()  # for the adapter's scans of the weights
        self.skipped = False
        self.bad_steps = 0
        self.spikes = 0
        self.rollbacks_used = 0
        self.last_update = 0  # orders the trackers of a process
        # Set when the host changes `state` or `step`, so that a graph's copy must be replaced.
        self.changed = False
        # From the first bad step on, where the supervisor has a `variable_reader`.
        self.surroundings: Surroundings | None = None
        self.say_once: Callable[[str, str], None] = lambda _, text: say(text)
        self._on_step = on_step
        self._target = None if target is None else weakref.ref(target)
        self._state_before = self.state  # of the last update
        self._trend = Trend()
        self._snapshots = Snapshots(policy.snapshot_every)
        self._next_verification = 0

    def admit(self, gate: Gate) -> Attempt:
        """Measures and judges an update, and mends its gradients where the policy says so."""
        verify = self.verification_due()
        measurements = gate.measure(verify)
        attempt = Attempt(gate, measurements, self._judge(measurements))
        if attempt.decision.verdict.kind:
            self._mend(attempt, verify)
        if measurements.doubtful and attempt.applies and not measurements.scaler_overflow:
            try:
                gate.prepare_undo()
                attempt.verifying = True
            except Exception as error:  # The copy may not fit in memory.
                self._warn_on_error.warn("the copy for undoing an update", error)
        return attempt

    def count_if_sound(self, measurements: Measurements) -> bool:
        """In place of `admit` and `finish`, where no verification is due and no rollback is kept.

        False, and nothing has changed, if the step is an incident.
        """
        decided = self._judge(measurements)
        sound = bool(decided.verdict.apply and not decided.verdict.kind)
        if sound:
            self._count(measurements, decided)
        return sound

    def revise(self, attempt: Attempt, measurements: Measurements) -> None:
        """Judges an admitted update again, by what has come to light while it ran."""
        attempt.measurements, attempt.decision = measurements, self._judge(measurements)

    def finish(self, attempt: Attempt) -> PendingIncident | None:
        """Verifies the result where it is in doubt, undoes a withheld step, and counts it."""
        if attempt.verifying and attempt.applies:
            self._add_faults(attempt, attempt.gate.result_faults())
        if not attempt.decision.verdict.apply:
            attempt.gate.undo()
        return self._count(attempt.measurements, attempt.decision)

    def revise_last(self, measurements: Measurements, *, undone: bool) -> PendingIncident | None:
        """Judges the last step again, where a graph passed it but could not see all of it."""
        self.step, self.state = self.step - 1, self._state_before
        if self.progress is not None:
            self.progress.take_back_good_step()
        pending = self._count(measurements, self._judge(measurements))
        if not undone:
            self.skipped = False
            if pending is not None and pending.action == "skip":
                pending.action = "warn"
        return pending

    def _judge(self, measurements: Measurements) -> Decision:
        given = measurements.for_decision()
        return Decision(given, *decision.decide(HOST, self.policy, self.state, given))

    def _mend(self, attempt: Attempt, verified: bool) -> None:
        gate, measurements = attempt.gate, attempt.measurements
        known_dead = any(fault.role in FATAL for fault in measurements.faults)
        if attempt.decision.verdict.kind != decision.SPIKE and not (verified or known_dead):
            self._add_faults(attempt, gate.dead_weights())
        gate.on_incident(measurements, attempt.decision)
        given, _, verdict = attempt.decision
        if verdict.sanitize:
            gate.sanitize(measurements.limit)
        elif verdict.apply and verdict.scale < 1.0:
            now = given.norm if measurements.norm_now is None else measurements.norm_now
            factor = rules.spike_factor(HOST, verdict.scale, given.norm, now)
            if factor < 1.0:
                gate.scale_gradients(factor)

    def _add_faults(self, attempt: Attempt, faults: Sequence[Fault]) -> None:
        if faults:
            attempt.measurements.faults = [*attempt.measurements.faults, *faults]
            self.revise(attempt, attempt.measurements)

    def _count(self, measurements: Measurements, decided: Decision) -> PendingIncident | None:
        given, state, verdict = decided
        step, pending = self.step, None
        self.step += 1
        self.advance(state, skipped=given.excused or not verdict.apply)
        if verdict.kind:
            measurements.site = measurements.site or current_site()
            pending = self.open_incident(step, verdict.kind, verdict.action, measurements)
        if given.nonfinite or given.overflow or given.excused:
            self._on_step(step, None, None)
        else:
            layers = tuple if measurements.gradients is None else measurements.gradients.items
            self.note(step, given.loss if given.has_loss else None, given.norm, layers)
        return self.escalate(pending) if self.policy.rollbacks else pending

    # What `JournalReader` and `Supervisor` call.

    def advance(self, state: State, skipped: bool) -> None:
        """Takes the state that the latest update has left."""
        if not self.last_update:
            self._on_start()
        self._state_before, self.state, self.skipped = self.state, state, skipped
        self.last_update = next(_updates)

    def note(self, step: int, loss: float | None, norm: float, layers: LayerStats) -> None:
        """Takes a step with finite readings into the history."""
        self._trend.add(Point(loss, norm, layers))
        self.baseline.updates += 1
        if self.policy.rollbacks:
            self._snapshots.observe(norm)
        if self.progress is not None:
            self.progress.good_step()
        if self.surroundings is not None and self.surroundings.sums.waiting:
            self.surroundings.after_good_update(self.say_once)
        if step % BLOCK == 0 and not self._has_warned_of_growth:
            self._warn_of_growth(step)
        self._on_step(step, loss, norm)

    def _warn_of_growth(self, step: int) -> None:
        growth = self._trend.lasting_growth()
        if growth is not None and self.policy.spike != "ignore":
            self._has_warned_of_growth = True
            say(
                f"by step {step} the loss has grown from {growth[0]:.3g} to {growth[1]:.3g} and "
                "stayed there. It is finite, so nothing was skipped; the run may have diverged"
            )

    def open_incident(
        self, step: int, kind: float, action: float, measurements: Measurements
    ) -> PendingIncident:
        bad = kind != decision.SPIKE and action != decision.CLIP
        self.bad_steps += bad
        self.spikes += kind == decision.SPIKE
        if self.progress is not None and kind != decision.SPIKE:
            # With the action "warn" the user has asked never to be stopped.
            held_back = bad and action != decision.WARN
            (self.progress.bad_step if held_back else self.progress.good_step)()
        return self.describe(step, kind, action, measurements)

    def describe(
        self, step: int, kind: float, action: float, measurements: Measurements
    ) -> PendingIncident:
        """An incident of this optimizer's run, which is not counted."""
        return PendingIncident(
            run=self.run_id,
            step=step,
            kind=decision.KIND_NAMES[kind],
            action=decision.ACTION_NAMES[action],
            measurements=measurements,
            policy=self.policy,
            streak=int(self.state.streak),
            recent_bad=int(self.state.recent_bad),
            bad_steps=self.bad_steps,
            rollbacks_left=self.policy.rollbacks - self.rollbacks_used,
            divergence=self._trend.divergence(),
            blow_up=self.baseline.blow_up(),
            good_updates=self.baseline.updates,
            growth=self._trend.growth(),
            usual=Point(self.state.loss.mean, self.state.norm.mean),
        )

    def escalate(self, pending: PendingIncident | None) -> PendingIncident | None:
        """Takes the last step's incident, if any. Where the run is diverging and a rollback is
        left, asks for it now: skipping cannot help, and overflow may be hundreds of steps away."""
        if not self.may_roll_back() or self.policy.action == "warn":
            return pending
        if pending is None or pending.kind == "spike":
            unset = self.progress is not None and self.progress.patient
            if not self._trend.is_runaway(STREAK if unset else self.policy.patience):
                return pending
            last = self._trend.points[-1]
            seen = Measurements(last.loss, ScanResult([""], [Stats(norm=last.norm)]))
            step = self.step - 1
            pending = pending or self.open_incident(step, decision.SPIKE, decision.HALT, seen)
            pending.divergence = self._trend.divergence()
        if pending.divergence is not None:
            pending.action = "raise"
        return pending

    def lift_halt(self, pending: PendingIncident) -> None:
        """Lets updates run again after a stop, and makes that a rollback where one is left."""
        self.state = self.state._replace(halted=0.0)
        self.changed = True
        self._next_verification = self.step
        target = None if self._target is None else self._target()
        if target is None or not self.may_roll_back():
            return
        snapshot = self._snapshots.choose()
        target.restore(snapshot.contents)
        self.rollbacks_used += 1
        self.state = State(lr_scale=self.state.lr_scale * self.policy.lr_factor)
        self._trend = Trend()
        self.baseline.forget()
        pending.action, pending.restored_step = "rollback", snapshot.step
        pending.rollbacks_left = self.policy.rollbacks - self.rollbacks_used
        pending.lr_scale = self.state.lr_scale

    def may_roll_back(self) -> bool:
        left = self.rollbacks_used < self.policy.rollbacks and self.policy.action != "raise"
        return left and self._snapshots.has_one()

    # What adapters call between steps.

    @property
    def verifies_next(self) -> bool:
        return self.step >= self._next_verification

    def verification_due(self) -> bool:
        """True at the first step and at intervals: the weights should be scanned."""
        if not self.verifies_next:
            return False
        self._next_verification = self.step + self.policy.snapshot_every
        return True

    def snapshot_if_due(self, capture: Callable[[], object], step: int | None = None) -> None:
        """`capture` gives a verified host copy of the state before `step`, or None if that is bad.

        `step` is the coming one by default. The copy must not refer to the `Restorable`.
        """
        step = self.step if step is None else step
        if self.rollbacks_used < self.policy.rollbacks and self._snapshots.due(step):
            try:
                contents = capture()
            except Exception as error:  # The copy may not fit in memory.
                self._warn_on_error.warn("the snapshot for a rollback", error)
                self._snapshots.postpone(step)
                return
            if contents is not None:
                self._snapshots.keep(step, contents)

    def weight_saver(self, rank: int) -> WeightSaver | None:
        """A function that writes the last good weights, and keeps them alive until then."""
        target = None if self._target is None else self._target()
        if not isinstance(target, Savable) or (rank and not getattr(target, "is_shard", False)):
            return None
        return lambda stem: target.save(stem, self._snapshots.trusted_contents())

    def drop_snapshots(self) -> None:
        self._snapshots = Snapshots(self.policy.snapshot_every)

    def forget_levels(self) -> None:
        """For a new model, whose first losses are no spikes against those of the one before."""
        self.state = self.state._replace(loss=Level(), norm=Level())

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "bad_steps": self.bad_steps,
            "spikes": self.spikes,
            "rollbacks_used": self.rollbacks_used,
            "decision": [float(value) for value in decision.flatten(self.state)],
            "trend": [[point.loss, point.norm] for point in self._trend.points],
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.step = int(saved["step"])
        self.bad_steps = int(saved["bad_steps"])
        self.spikes = int(saved["spikes"])
        self.rollbacks_used = int(saved["rollbacks_used"])
        self.state = decision.unflatten([float(value) for value in saved["decision"]])
        self._trend = Trend(Point(loss, float(norm)) for loss, norm in saved["trend"])
        # Snapshots and verifications so far were of the weights from before the resume.
        self.drop_snapshots()
        self.baseline.forget()
        self._next_verification = self.step
        self.changed = True
