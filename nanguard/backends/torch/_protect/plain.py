"""Passes the usual healthy step on the CPU without a gate, whose many calls a small model feels."""

from __future__ import annotations

import torch

from nanguard.backends.torch._device.schedule import UNSEEN
from nanguard.backends.torch._protect.measure import MeasuredStep
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.backends.torch._protect.ranks import in_process_group
from nanguard.backends.torch._thread import thread
from nanguard.core.rules import FLOAT32_LIMIT
from nanguard.core.stats import ScanResult


def admit_plainly(protected: ProtectedOptimizer, optimizer: torch.optim.Optimizer) -> bool:
    """True if the step is sound, and has been counted. Otherwise all is left for a gate."""
    tracker, passes = protected.tracker, protected.backward.passes
    if tracker.verifies_next:
        protected.plain = not (protected.foreign or tracker.policy.rollbacks)
        return False
    if not protected.plain or protected.buffers or protected.scaler or len(passes) != 1:
        return False
    scan = passes[0].gradients
    if type(scan) is not ScanResult or scan is UNSEEN or not scan.norm < FLOAT32_LIMIT:
        return False
    waiting = protected.surroundings.sums.waiting or not protected.supervisor.observed.is_empty
    if waiting or thread.recorder or tracker.state.lr_scale != 1.0 or in_process_group():
        return False
    protected.parameters.follow(optimizer)
    step = protected.meter.start(optimizer, passes, [], (), None, False)
    if type(step) is not MeasuredStep:
        protected.plain = False  # Until the next verification, since it has cost a scan.
        return False
    if not tracker.count_if_sound(step.measurements):
        return False
    protected.backward.take()
    return True
