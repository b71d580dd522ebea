"""Steps that look bad, and are not: the script has already dealt with the NaN in its own way."""

from __future__ import annotations

import copy
import math

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.core import decision, rules
from nanguard.core.measurements import Measurements, Role
from nanguard.core.pending import PendingIncident

_REPLACED = "the script replaces NaN in its gradients; such updates run, and this is said once"


def repair_dropped_batch(protected: ProtectedOptimizer, measurements: Measurements) -> None:
    """Restores the statistics that an earlier batch has spoiled, so that this update can run.

    A batch that leaves NaN in them also makes the layer's output NaN. So where the loss and the
    gradients are finite, it was another batch, which the script dropped before its update.
    """
    faults, gradients = measurements.faults, measurements.gradients
    sound = math.isfinite(measurements.loss or 0.0) and gradients is not None and gradients.finite
    statistics = all(f.role is Role.BUFFER and ".running_" in f".{f.name}" for f in faults)
    wanted = protected.tracker.policy.action != "warn" and any(f.stats.nan for f in faults)
    if sound and statistics and wanted:
        for buffers in protected.buffers:
            if own := {fault.name for fault in buffers.faults(scan_tensors(*buffers.current()))}:
                buffers.repair(own, whole=False)
        measurements.faults = ()


def accept_replaced(
    protected: ProtectedOptimizer, measurements: Measurements, loss_scale: float
) -> Measurements | None:
    """Judges the gradients as they are now, if the script has taken NaN out of them on purpose.

    It then returns the measurements from before. `loss_scale` is what they are still scaled by.
    """
    before = measurements.gradients
    alone = not (measurements.faults or measurements.scaler_overflow)
    if before is None or not (before.nan and alone and math.isfinite(measurements.loss or 0.0)):
        return None
    now = rules.unscaled(scan_tensors(*protected.parameters.gradients()), loss_scale)
    if not rules.replaced_on_purpose(before, now):
        return None
    original, measurements.gradients = copy.copy(measurements), now
    return original


def is_news(protected: ProtectedOptimizer) -> bool:
    """Whether an incident should tell of it. Ranks would have to agree on one, and get a line."""
    if protected.backward.ranks is not None:
        protected.supervisor.say_once(_REPLACED, _REPLACED)
    return not protected.supervisor.has_said(_REPLACED)


def tell_of_replacing(protected: ProtectedOptimizer, before: Measurements) -> PendingIncident:
    tracker = protected.tracker
    protected.supervisor.is_new(_REPLACED)
    pending = tracker.describe(tracker.step - 1, decision.NONFINITE, decision.WARN, before)
    pending.headline = _REPLACED
    return pending
