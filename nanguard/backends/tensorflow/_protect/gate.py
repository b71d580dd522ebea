"""Measures an eager update for the tracker, and mends, runs or undoes it."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._protect.measure import RATE_NAME, limit_for
from nanguard.backends.tensorflow._protect.optimizer import (
    ProtectedVariables,
    buffer_faults,
    check_faults,
    host_loss,
)
from nanguard.backends.tensorflow._protect.repair import repair, restore_buffers
from nanguard.backends.tensorflow._step.update import (
    LARGEST_RATE,
    CheckedTensors,
    Gradients,
    Update,
)
from nanguard.backends.tensorflow._step.variables import EAGER, is_inexact, names_of
from nanguard.core import rules
from nanguard.core.decision import SPIKE, Decision
from nanguard.core.measurements import Fault, Measurements, Role, faults_in, scalar_faults
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import scan_arrays
from nanguard.core.stats import ScanResult
from nanguard.guard.interfaces import Gate
from nanguard.guard.tracker import Attempt


class EagerGate(Gate):
    """One attempted update of an optimizer that runs eagerly."""

    def __init__(
        self,
        target: ProtectedVariables,
        update: Update,
        checked: CheckedTensors,
        on_bad_step: Callable[[], None],
    ) -> None:
        self._target, self._update, self._checked = target, update, checked
        self._gradients = update.gradients
        self._loss_scale = 1.0 if update.loss_scale is None else float(update.loss_scale)
        self._replaced: Measurements | None = None  # with the NaN that the script has taken out
        self._copies: list[Any] | None = None
        self._on_bad_step = on_bad_step  # called while weights and buffers are as it left them

    def run(self) -> tuple[Attempt, PendingIncident | None]:
        """Runs the update if the policy allows, and counts the step."""
        tracker, update = self._target.tracker, self._update
        self._target.begin_step(self._checked.buffers)
        attempt = tracker.admit(self)
        if attempt.applies:
            factor = attempt.decision.state.lr_scale
            with contextlib.nullcontext() if factor == 1.0 else update.scaled_rate(factor):
                update.run(self._gradients)
        pending = tracker.finish(attempt)
        if pending is not None:
            self._target.qualify(pending)
        elif self._replaced is not None:
            pending = self._target.tell_of_replacing(tracker.step - 1, self._replaced)
        return attempt, pending

    def measure(self, verify_weights: bool) -> Measurements:
        checked, update = self._checked, self._update
        limit = limit_for(list(update.gradients.values()))
        gradients = self._scan_stages(limit)
        sound = gradients.finite and gradients.norm <= limit
        faults = [*buffer_faults(checked), *_rate_faults(update)]
        if sound or not gradients.finite:  # else the overflow is what failed the checks
            faults += check_faults(checked)
        if verify_weights:
            faults += self.dead_weights()
        found = Measurements(
            host_loss(checked), gradients, faults, limit, doubtful=update.verify, site=checked.site
        )
        if gradients.nan and not faults and math.isfinite(found.loss or 0.0):
            applied = self._scan(checked.stages[-1])
            if rules.replaced_on_purpose(gradients, applied):
                self._replaced = copy.copy(found)
                found.gradients = gradients = applied
                sound = applied.norm <= limit
        if self._target.by_hand:
            only_nan = gradients.nan and not (gradients.posinf or gradients.neginf)
            usable = only_nan and 0 < gradients.norm < limit and math.isfinite(found.loss or 0.0)
            found.unfixable = not usable
        if not sound and checked.clip is not None:
            applied = self._scan(checked.stages[-1])
            found.clipped = applied.finite and applied.norm <= limit
        if update.dynamic_scale and not gradients.finite:
            if update.can_back_off is None or update.can_back_off:
                found.allow_for_scaler(self._loss_scale)
            found.unfixable = True
        return found

    def dead_weights(self) -> Sequence[Fault]:
        return self._target.dead_weights(self._checked.buffers)

    def on_incident(self, measurements: Measurements, decision: Decision) -> None:
        if decision.verdict.kind != SPIKE:
            self._on_bad_step()
        if decision.verdict.scale < 1.0 and len(self._checked.stages) > 1:
            measurements.norm_now = self._scan(self._gradients).norm

    def sanitize(self, limit: float) -> None:
        self._gradients = repair(self._gradients, True, 1.0, self._update.loss_scale)
        restore_buffers(self._checked.buffers, only_bad=True)

    def scale_gradients(self, factor: float) -> None:
        self._gradients = repair(self._gradients, False, factor, self._update.loss_scale)

    def prepare_undo(self) -> None:
        self._copies = EAGER.read(self._target.updated())

    def result_faults(self) -> Sequence[Fault]:
        variables = list(filter(is_inexact, self._target.updated()))
        names = names_of(variables)
        now = scan_arrays(names, variables)
        if now.finite:
            return []
        before = scan_arrays(names, list(filter(is_inexact, self._copies or ())))
        return faults_in(Role.RESULT, now, before)

    def undo(self) -> None:
        if self._copies is not None:
            EAGER.write(self._target.updated(), self._copies)
        restore_buffers(self._checked.buffers)

    def _scan_stages(self, limit: float) -> ScanResult:
        stages, results = self._checked.stages, []
        for stage in stages[:-1] if self._checked.just_clipped else stages:
            results.append(self._scan(stage))
            if results[-1].norm > limit:  # TensorFlow's own clip turns an overflow into NaN
                break
        return rules.worst_stage(results)

    def _scan(self, gradients: Gradients) -> ScanResult:
        target = self._target
        names = [target.names[target.places[key]] for key in gradients]
        return rules.unscaled(scan_arrays(names, list(gradients.values())), self._loss_scale)


def _rate_faults(update: Update) -> list[Fault]:
    rate = update.rate()
    value = 0.0 if rate is None else float(tf.convert_to_tensor(rate))
    return scalar_faults(
        Role.RATE, RATE_NAME, value * math.inf if abs(value) > LARGEST_RATE else value
    )
