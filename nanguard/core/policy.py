"""What a guard does about bad steps."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral, Real

ACTIONS = ("skip", "sanitize", "warn", "raise")
SPIKE_ACTIONS = ("ignore", "warn", "skip", "clip")


@dataclass(frozen=True)
class Policy:
    """How a guard answers NaN, Inf, overflow and spikes.

    Args:
        action: for a bad step: `skip` it, `sanitize` (zero the bad elements and go on), `warn`
            (change nothing, and never stop), or `raise`.
        spike: for a loss or gradient norm far above its history: `ignore`, `warn`, `skip`, `clip`.
        patience: this many bad steps in a row roll back or stop the run.
        rollbacks: how often to restore a snapshot before stopping.
        snapshot_every: steps between snapshots, and between verifications of the weights.
        lr_factor: what each rollback multiplies the learning rate by.
        max_bad_fraction: more than this share of the last 100 steps also rolls back or stops.
        replay: whether a bad step may be run a second time to explain it.
    """

    action: str = "skip"
    spike: str = "warn"
    patience: int = 5
    rollbacks: int = 0
    snapshot_every: int = 100
    lr_factor: float = 0.5
    max_bad_fraction: float = 0.2
    replay: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("action", ACTIONS), ("spike", SPIKE_ACTIONS)):
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")
        for name, least in (("patience", 1), ("rollbacks", 0), ("snapshot_every", 1)):
            value = getattr(self, name)
            self._require(name, _is(value, Integral) and value >= least, f"an integer >= {least}")
        for name in ("lr_factor", "max_bad_fraction"):
            value = getattr(self, name)
            self._require(name, _is(value, Real) and 0 < value <= 1, "above 0 and at most 1")
        self._require("replay", isinstance(self.replay, bool), "True or False")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"Policy.{name} must be {expected}, not {getattr(self, name)!r}")


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
