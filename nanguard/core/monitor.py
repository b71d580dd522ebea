"""The host's account of one protected optimizer: its steps, its state and its rollbacks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nanguard.core import decision
from nanguard.core.decision import Reading, State, Verdict
from nanguard.core.evidence import Evidence
from nanguard.core.ops import HOST
from nanguard.core.policy import Policy
from nanguard.core.snapshots import Snapshots
from nanguard.core.stats import ScanResult, Stats
from nanguard.core.trend import Divergence, LayerStats, Point, Trend

StepListener = Callable[[int, "float | None", "float | None"], None]


class Ruling(NamedTuple):
    reading: Reading
    state: State
    verdict: Verdict


@dataclass
class Case:
    """An incident in the making: decided, but not yet explained or reported."""

    monitor: Monitor
    step: int
    kind: str
    action: str
    evidence: Evidence
    streak: int
    recent_bad: int
    bad_steps: int
    divergence: Divergence | None
    growth: dict[str, list[float]]
    usual: Point  # the recent means, against which a spike stands out
    restored_step: int | None = None


class Monitor:
    """`restore` receives what a `snapshot_if_due` call captured, when a rollback needs it."""

    def __init__(
        self,
        policy: Policy,
        on_step: StepListener,
        restore: Callable[[Any], None] | None = None,
    ) -> None:
        self.policy = policy
        self.step = 0  # of the next update
        self.state = State()
        self.skipped = False
        self.bad_steps = 0
        self.spikes = 0
        self.rollbacks_used = 0
        # Set when the host changes `state` or `step`, so that a graph's copy must be replaced.
        self.changed = False
        self._on_step = on_step
        self._restore = restore
        self._trend = Trend()
        self._snapshots = Snapshots(policy.snapshot_every)
        self._next_verification = 0

    def judge(self, reading: Reading) -> Ruling:
        """Commits to nothing, so that an adapter can judge again once it has seen the result."""
        state, verdict = decision.decide(HOST, self.policy, self.state, reading)
        return Ruling(reading, state, verdict)

    def commit(self, evidence: Evidence, ruling: Ruling) -> Case | None:
        reading, self.state, verdict = ruling
        step = self.step
        self.step += 1
        self.skipped = reading.excused or not verdict.apply
        case = (
            self.open_case(step, verdict.kind, verdict.action, evidence) if verdict.kind else None
        )
        if reading.nonfinite or reading.overflow or reading.excused:
            self._on_step(step, None, None)
        else:
            layers = tuple if evidence.gradients is None else evidence.gradients.items
            self.note(step, reading.loss if reading.has_loss else None, reading.norm, layers)
        return self.escalate(case) if self.policy.rollbacks else case

    def escalate(self, case: Case | None) -> Case | None:
        """Takes the last step's case, if any. Where the run is diverging and a rollback is left,
        asks for it now: skipping cannot help, and overflow may be hundreds of steps away."""
        if not self._may_roll_back() or self.policy.action == "warn":
            return case
        if case is None or case.kind == "spike":
            if not self._trend.is_runaway(self.policy.patience):
                return case
            last = self._trend.points[-1]
            evidence = Evidence(last.loss, ScanResult([""], [Stats(norm=last.norm)]))
            case = case or self.open_case(self.step - 1, decision.SPIKE, decision.HALT, evidence)
            case.divergence = self._trend.divergence()
        if case.divergence is not None:
            case.action = "raise"
        return case

    def _may_roll_back(self) -> bool:
        left = self.rollbacks_used < self.policy.rollbacks and self.policy.action != "raise"
        return left and self._restore is not None and self._snapshots.has_one()

    def note(self, step: int, loss: float | None, norm: float, layers: LayerStats) -> None:
        """Takes a step with finite readings into the history."""
        self._trend.add(Point(loss, norm, layers))
        if self.policy.rollbacks:
            self._snapshots.observe(norm)
        self._on_step(step, loss, norm)

    def open_case(self, step: int, kind: float, action: float, evidence: Evidence) -> Case:
        self.bad_steps += kind != decision.SPIKE and action != decision.CLIP
        self.spikes += kind == decision.SPIKE
        return Case(
            self,
            step,
            decision.KIND_NAMES[kind],
            decision.ACTION_NAMES[action],
            evidence,
            int(self.state.streak),
            int(self.state.recent_bad),
            self.bad_steps,
            self._trend.divergence(),
            self._trend.growth(),
            Point(self.state.loss.mean, self.state.norm.mean),
        )

    def verification_due(self) -> bool:
        """True at the first step and at intervals: the adapter should scan the weights."""
        if self.step < self._next_verification:
            return False
        self._next_verification = self.step + self.policy.snapshot_every
        return True

    def snapshot_if_due(self, capture: Callable[[], Any]) -> None:
        """Call between steps. `capture` gives a verified host copy, or None if the state is bad."""
        if self.rollbacks_used < self.policy.rollbacks and self._snapshots.due(self.step):
            contents = capture()
            if contents is not None:
                self._snapshots.keep(self.step, contents)

    def release(self, case: Case) -> None:
        """Lifts the halt that `case` set, and makes it a rollback where one is left."""
        self.state = self.state._replace(halted=0.0)
        self.changed = True
        self._next_verification = self.step
        if not self._may_roll_back():
            return
        assert self._restore is not None
        snapshot = self._snapshots.choose()
        self._restore(snapshot.contents)
        self.rollbacks_used += 1
        self.state = State(lr_scale=self.state.lr_scale * self.policy.lr_factor)
        self._trend = Trend()
        case.action, case.restored_step = "rollback", snapshot.step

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
        self._snapshots = Snapshots(self.policy.snapshot_every)
        self._next_verification = self.step
        self.changed = True
