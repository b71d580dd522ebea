"""Measures one trainer's step, and lets its update through or not."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from nanguard.backends.dynet import _clip, _parameters
from nanguard.backends.dynet._internals import library, storage
from nanguard.backends.dynet._parameters import Parameters, Weights
from nanguard.core.decision import FLOAT32_LIMIT
from nanguard.core.measurements import (
    Fault,
    Measurements,
    Role,
    dead_weights,
    faults_in,
    scalar_faults,
)
from nanguard.core.monitor import Decision, Tracker
from nanguard.core.stats import ScanResult

NewMonitor = Callable[[Callable[[Any], None]], Tracker]


def is_bad_norm(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Magnitude of gradient is bad" in str(error)


class Gate:
    """`update` is the trainer's unguarded method."""

    def __init__(
        self, trainer: Any, model: Any, update: Callable[[], None], new_monitor: NewMonitor
    ) -> None:
        self._trainer, self._model, self._update = trainer, model, update
        self._new_monitor = new_monitor
        self.last_graph: int | None = None  # the version of the last update's graph
        self.started_monitor: Tracker | None = None  # from the first update on
        self._parameters = _parameters.access([])
        self._size = 0
        self._weights_at_start: ScanResult | None = None
        # Whether an update has come out finite. Settings such as an epsilon of 0 cannot be read.
        self._proven = False

    @property
    def monitor(self) -> Tracker:
        if self.started_monitor is None:
            restore = weakref.WeakMethod(self._restore)  # the guard outlives its trainers
            self.started_monitor = self._new_monitor(lambda weights: restore()(weights))  # type: ignore[misc]
        return self.started_monitor

    @property
    def parameters(self) -> Parameters:
        size = self._model.parameter_count()
        if size != self._size:  # a model may grow after its trainer is made
            self._size = size
            self._parameters = _parameters.access(_parameters.handles_of(self._model))
            self._weights_at_start = None
        return self._parameters

    def gradients_look_bad(self) -> bool:
        return not math.hypot(*self.parameters.norms() or ()) <= FLOAT32_LIMIT

    def step(self, loss: float | None) -> tuple[Measurements, Decision]:
        """Makes the update, or discards its gradients. The caller concludes the step."""
        parameters, monitor = self.parameters, self.monitor
        monitor.snapshot_if_due(self._capture)
        evidence = Measurements(loss, self._quick_look(parameters))
        rate = self._trainer.learning_rate
        if not math.isfinite(rate):
            evidence.faults = scalar_faults(Role.RATE, "learning_rate", rate)
        left_to_dynet = not (parameters.writable or library.clipping_hangs())
        suspect = evidence.faults or not math.isfinite(loss or 0.0)
        if suspect or (evidence.gradients is None and not left_to_dynet):
            self._look_closely(evidence)
        elif monitor.verification_due() or self._weights_at_start is None:
            evidence.faults = self._dead_weights()
        if _clip.factors:
            self._see_through_clip(evidence)
        try:
            return evidence, self._act(evidence)
        except RuntimeError as error:
            if not is_bad_norm(error) or evidence.gradients is not None:
                raise
        self._look_closely(evidence)  # Without norms, DyNet's own check is the first sign.
        return evidence, self._act(evidence)

    def _quick_look(self, parameters: Parameters) -> ScanResult | None:
        """The gradients' norms, if those are known and prove that all is well."""
        norms = parameters.norms()
        if norms is None or not math.hypot(*norms) <= FLOAT32_LIMIT:
            return None
        # A frozen parameter's gradient piles up from step to step, and moves nothing.
        for index, handle in enumerate(parameters.handles):
            if not handle.is_updated():
                norms[index] = 0.0
        total = math.hypot(*norms)  # which also bounds absmax
        rows = [(0, 0, 0, norm, norm) for norm in norms]
        return ScanResult(parameters.names, rows, (0, 0, 0, total, total))

    def _look_closely(self, evidence: Measurements) -> None:
        parameters = self._parameters
        if parameters.writable:
            self._clear_bad_frozen_gradients()
        evidence.gradients = gradients = parameters.scan_gradients()
        evidence.clipped = gradients.norm > FLOAT32_LIMIT > self._trainer.get_clip_threshold() > 0
        settings = [fault for fault in evidence.faults if fault.role is Role.RATE]
        evidence.faults = [*settings, *self._dead_weights()]

    def _clear_bad_frozen_gradients(self) -> None:
        """They harm no weight, but they would make DyNet's clipping raise."""
        frozen = _parameters.access([h for h in self._parameters.handles if not h.is_updated()])
        if not math.hypot(*frozen.norms() or ()) <= FLOAT32_LIMIT / 2:
            frozen.discard_gradients(self._model)

    def _see_through_clip(self, evidence: Measurements) -> None:
        """Puts back what `clip_by_global_norm` took from the figures."""
        factors = [_clip.factors.pop(key, 1.0) for key in self._parameters.keys]
        after = evidence.gradients
        if after is None or min(factors, default=1.0) == 1.0 or after.norm > FLOAT32_LIMIT:
            return
        rows = [
            stats._replace(absmax=stats.absmax / factor, norm=stats.norm / factor)
            for (_, stats), factor in zip(after.items(), factors, strict=True)
        ]
        evidence.gradients, evidence.clipped = ScanResult(self._parameters.names, rows), True

    def _dead_weights(self) -> list[Fault]:
        now = self._parameters.scan_weights()
        if self._weights_at_start is None:
            self._weights_at_start = now
        return dead_weights(now, self._weights_at_start)

    def _judge(self, evidence: Measurements) -> Decision:
        reading = evidence.reading()
        if not self._parameters.writable:
            reading = reading._replace(unfixable=True)
        return self.monitor.judge(reading)

    def _act(self, evidence: Measurements) -> Decision:
        parameters, ruling = self._parameters, self._judge(evidence)
        reading, _, verdict = ruling
        if not verdict.apply:
            parameters.discard_gradients(self._model)
            return ruling
        if verdict.sanitize:
            self._sanitize()
        elif reading.overflow and evidence.clipped and not reading.nonfinite:
            self._clip_overflow()
        elif reading.nonfinite or reading.overflow:  # action="warn": DyNet must not raise either
            self._apply(threshold=0.0)
            return ruling
        if verdict.scale < 1.0:
            parameters.scale_gradients(verdict.scale)
        threshold = self._arrange_clipping(blind=evidence.gradients is None)
        if self._proven and abs(self._trainer.learning_rate) * max(reading.norm, 1.0) < 1e18:
            self._apply(threshold)
            return ruling
        return self._apply_and_verify(evidence, threshold) or ruling

    def _arrange_clipping(self, blind: bool) -> float | None:
        """The trainer's threshold for this update, where that must differ from its own."""
        own = self._trainer.get_clip_threshold()
        if own and library.clipping_hangs():
            parameters = self._parameters
            norm = math.hypot(*parameters.norms() or [parameters.scan_gradients().norm])
            if norm > own:
                parameters.scale_gradients(own / norm)
            return 0.0
        # With no norms to go by, DyNet's check must run even where its clipping is off.
        return math.inf if blind and not own else None

    def _sanitize(self) -> None:
        parameters = self._parameters
        for gradient in parameters.gradients():
            gradient[~(np.abs(gradient) <= FLOAT32_LIMIT)] = 0.0
        if parameters.scan_gradients().norm > FLOAT32_LIMIT:
            parameters.scale_gradients(0.0)

    def _clip_overflow(self) -> None:
        norm = self._parameters.scan_gradients().norm
        if norm > FLOAT32_LIMIT:  # and not clipped already
            self._parameters.scale_gradients(self._trainer.get_clip_threshold() / norm)

    def _apply_and_verify(self, evidence: Measurements, threshold: float | None) -> Decision | None:
        """A new ruling if the update ruined the weights."""
        parameters = self._parameters
        weights, before = parameters.copy_weights(), parameters.scan_weights()
        self._apply(threshold)
        ruined = faults_in(Role.RESULT, parameters.scan_weights(), before)
        self._proven = not ruined
        if not ruined:
            return None
        evidence.faults = [*evidence.faults, *ruined]
        ruling = self._judge(evidence)
        if not ruling.verdict.apply:
            self._restore(weights)
        return ruling

    def _apply(self, threshold: float | None = None) -> None:
        trainer, scale = self._trainer, self.monitor.state.lr_scale
        if scale == 1.0 and threshold is None:
            self._update()
            return
        own_rate, own_threshold = trainer.learning_rate, trainer.get_clip_threshold()
        trainer.learning_rate = own_rate * scale
        scaled = trainer.learning_rate
        trainer.set_clip_threshold(own_threshold if threshold is None else threshold)
        try:
            self._update()
        finally:
            trainer.set_clip_threshold(own_threshold)
            if trainer.learning_rate == scaled:  # a cyclical trainer sets its own
                trainer.learning_rate = own_rate

    def _capture(self) -> Weights | None:
        return None if self._dead_weights() else self._parameters.copy_weights()

    def _restore(self, weights: Weights) -> None:
        """DyNet gives no access to a trainer's moments, so they start again from zero."""
        self._parameters.load_weights(weights)
        self._trainer.restart()
        if _parameters.in_place():
            storage.forget_update_count(self._trainer)
