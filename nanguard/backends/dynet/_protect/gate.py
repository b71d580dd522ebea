"""Measures one trainer's step, and lets its update through or not."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from nanguard.backends.dynet import _clip
from nanguard.backends.dynet._internals import library, storage
from nanguard.backends.dynet._protect import parameters
from nanguard.backends.dynet._protect.parameters import Parameters, Weights
from nanguard.core import rules
from nanguard.core.measurements import (
    Fault,
    Measurements,
    Role,
    faults_in,
    scalar_faults,
)
from nanguard.core.pending import PendingIncident
from nanguard.core.rules import FLOAT32_LIMIT
from nanguard.core.stats import ScanResult
from nanguard.guard.interfaces import Gate, SavedWeights
from nanguard.guard.supervisor import Supervisor
from nanguard.guard.tracker import Attempt, Tracker


def is_bad_norm(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Magnitude of gradient is bad" in str(error)


class ProtectedTrainer:
    """A trainer and its collection. `update` is the trainer's unguarded method."""

    def __init__(
        self, trainer: Any, model: Any, update: Callable[[], None], supervisor: Supervisor
    ) -> None:
        self.trainer, self.model, self.update = trainer, model, update
        self.last_graph: int | None = None  # the version of the last update's graph
        # Whether an update has come out finite. Settings such as an epsilon of 0 cannot be read.
        self.proven = False
        self._supervisor = supervisor
        self._parameters = parameters.access([])
        self._size = 0

    @functools.cached_property
    def tracker(self) -> Tracker:
        """Made at the first update, since the script's own guard may take the trainer over."""
        return self._supervisor.track(self, self.model, type(self.trainer).__name__)

    @property
    def parameters(self) -> Parameters:
        size = self.model.parameter_count()
        if size != self._size:  # a model may grow after its trainer is made
            self._size = size
            self._parameters = parameters.access(parameters.handles_of(self.model))
            if "tracker" in vars(self):
                self.tracker.baseline.forget(start_too=True)
        return self._parameters

    def gradients_look_bad(self) -> bool:
        return not math.hypot(*self.parameters.norms() or ()) <= FLOAT32_LIMIT

    def dead_weights(self) -> list[Fault]:
        return self.tracker.baseline.dead_weights(self._parameters.scan_weights())

    def capture(self) -> Weights | None:
        return None if self.dead_weights() else self._parameters.copy_weights()

    def restore(self, snapshot: object) -> None:
        """DyNet gives no access to a trainer's moments, so they start again from zero."""
        self._parameters.load_weights(cast(Weights, snapshot))
        self.trainer.restart()
        if parameters.in_place():
            storage.forget_update_count(self.trainer)

    def save(self, stem: Path, snapshot: object | None) -> SavedWeights | None:
        path, dead = Path(f"{stem}.model"), self.dead_weights()
        if dead and snapshot is None:
            return None
        with contextlib.ExitStack() as undo:
            if dead:  # DyNet saves only what the collection holds.
                undo.callback(self._parameters.load_weights, self._parameters.copy_weights())
                self._parameters.load_weights(cast(Weights, snapshot))
            self.model.save(str(path))
        return SavedWeights(path, f"model.populate({str(path)!r})")


class DyNetGate(Gate):
    """One call of a trainer's `update`."""

    _trusts_dynet = True  # to find a bad norm, where reading the gradients is too slow
    _before: tuple[Weights, ScanResult] | None = None  # if the update is to be verified

    def __init__(self, protected: ProtectedTrainer, loss: float | None) -> None:
        self._protected, self._loss = protected, loss
        self._trainer, self._parameters = protected.trainer, protected.parameters

    def run(self) -> PendingIncident | None:
        """Makes the update, or discards its gradients."""
        tracker = self._protected.tracker
        if tracker.policy.rollbacks:
            tracker.snapshot_if_due(self._protected.capture)
        attempt = tracker.admit(self)
        try:
            self._update(attempt)
        except RuntimeError as error:
            if not is_bad_norm(error) or attempt.measurements.gradients is not None:
                raise
            self._trusts_dynet, self._before = False, None
            attempt = tracker.admit(self)
            self._update(attempt)
        return tracker.finish(attempt)

    def measure(self, verify_weights: bool) -> Measurements:
        protected, rate = self._protected, self._trainer.learning_rate
        measured = Measurements(self._loss, self._read_norms())
        measured.unfixable = not self._parameters.writable
        if not math.isfinite(rate):
            measured.faults = scalar_faults(Role.RATE, "learning_rate", rate)
        suspect = measured.faults or not math.isfinite(self._loss or 0.0)
        if suspect or (measured.gradients is None and not self._left_to_dynet()):
            self._scan_gradients(measured)
        if verify_weights or not protected.tracker.baseline.taken:
            measured.faults = [*measured.faults, *protected.dead_weights()]
        if _clip.factors:
            self._see_through_clip(measured)
        norm = 0.0 if measured.gradients is None else measured.gradients.norm
        measured.doubtful = not protected.proven or rules.is_huge_update(rate, norm, FLOAT32_LIMIT)
        return measured

    def dead_weights(self) -> Sequence[Fault]:
        return self._protected.dead_weights()

    def sanitize(self, limit: float) -> None:
        gradients = self._parameters.gradients()
        bound = rules.sanitize_bound(limit, sum(each.size for each in gradients))
        for gradient in gradients:
            gradient[~(np.abs(gradient) <= bound)] = 0.0

    def scale_gradients(self, factor: float) -> None:
        self._parameters.scale_gradients(factor)

    def prepare_undo(self) -> None:
        self._before = self._parameters.copy_weights(), self._parameters.scan_weights()

    def result_faults(self) -> Sequence[Fault]:
        if self._before is None:
            return ()
        ruined = faults_in(Role.RESULT, self._parameters.scan_weights(), self._before[1])
        self._protected.proven = not ruined
        return ruined

    def undo(self) -> None:
        if self._before is None:
            self._parameters.discard_gradients(self._protected.model)
        else:
            self._protected.restore(self._before[0])

    # Measuring.

    def _read_norms(self) -> ScanResult | None:
        """The gradients' norms, if those are known and prove that all is well."""
        norms = self._parameters.norms()
        if norms is None or not math.hypot(*norms) <= FLOAT32_LIMIT:
            return None
        # A frozen parameter's gradient piles up from step to step, and moves nothing.
        for index, handle in enumerate(self._parameters.handles):
            if not handle.is_updated():
                norms[index] = 0.0
        total = math.hypot(*norms)  # which also bounds absmax
        rows = [(0, 0, 0, norm, norm) for norm in norms]
        return ScanResult(self._parameters.names, rows, (0, 0, 0, total, total))

    def _left_to_dynet(self) -> bool:
        return self._trusts_dynet and not (self._parameters.writable or library.clipping_hangs())

    def _scan_gradients(self, measured: Measurements) -> None:
        if self._parameters.writable:
            self._clear_bad_frozen_gradients()
        measured.gradients = gradients = self._parameters.scan_gradients()
        measured.clipped = gradients.norm > FLOAT32_LIMIT > self._trainer.get_clip_threshold() > 0

    def _clear_bad_frozen_gradients(self) -> None:
        """They harm no weight, but they would make DyNet's clipping raise."""
        frozen = parameters.access([h for h in self._parameters.handles if not h.is_updated()])
        if not math.hypot(*frozen.norms() or ()) <= FLOAT32_LIMIT / 2:
            frozen.discard_gradients(self._protected.model)

    def _see_through_clip(self, measured: Measurements) -> None:
        """Puts back what `clip_by_global_norm` took from the figures."""
        factors = [_clip.factors.pop(key, 1.0) for key in self._parameters.keys]
        after = measured.gradients
        if after is None or min(factors, default=1.0) == 1.0 or after.norm > FLOAT32_LIMIT:
            return
        rows = [
            stats._replace(absmax=stats.absmax / factor, norm=stats.norm / factor)
            for (_, stats), factor in zip(after.items(), factors, strict=True)
        ]
        measured.gradients = ScanResult(self._parameters.names, rows)
        measured.clipped, measured.norm_now = True, after.norm

    # Updating.

    def _update(self, attempt: Attempt) -> None:
        given, _, verdict = attempt.decision
        if not verdict.apply:
            return
        if (given.nonfinite or given.overflow) and not verdict.sanitize:
            if given.nonfinite or not given.clipped:  # action="warn": DyNet must not raise either
                self._before = None
                self._apply(threshold=0.0)
                return
            self._clip_overflow()
        self._apply(self._arrange_clipping(has_norms=attempt.measurements.gradients is not None))

    def _clip_overflow(self) -> None:
        norm = self._parameters.scan_gradients().norm
        if norm > FLOAT32_LIMIT:  # and not clipped already
            self.scale_gradients(self._trainer.get_clip_threshold() / norm)

    def _arrange_clipping(self, has_norms: bool) -> float | None:
        """The trainer's threshold for this update, where that must differ from its own."""
        own = self._trainer.get_clip_threshold()
        if own and library.clipping_hangs():
            norms = self._parameters.norms() or [self._parameters.scan_gradients().norm]
            if (norm := math.hypot(*norms)) > own:
                self.scale_gradients(own / norm)
            return 0.0
        # With no norms to go by, DyNet's check must run even where its clipping is off.
        return None if has_norms or own else math.inf

    def _apply(self, threshold: float | None) -> None:
        trainer, scale = self._trainer, self._protected.tracker.state.lr_scale
        if scale == 1.0 and threshold is None:
            self._protected.update()
            return
        own_rate, own_threshold = trainer.learning_rate, trainer.get_clip_threshold()
        trainer.learning_rate = own_rate * scale
        scaled = trainer.learning_rate
        trainer.set_clip_threshold(own_threshold if threshold is None else threshold)
        try:
            self._protected.update()
        finally:
            trainer.set_clip_threshold(own_threshold)
            if trainer.learning_rate == scaled:  # a cyclical trainer sets its own
                trainer.learning_rate = own_rate
