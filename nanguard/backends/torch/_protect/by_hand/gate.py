"""Judges one backward pass of weights that are updated by hand, and zeroes bad gradients."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from nanguard.backends.torch import _clip, _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.backward import scalar
from nanguard.backends.torch._protect.buffers import Buffers, keep_others, restore_others
from nanguard.backends.torch._protect.by_hand.candidates import are_finite, may_be_scaled
from nanguard.backends.torch._protect.models import models_around
from nanguard.backends.torch._protect.parameters import Parameters, plain_name
from nanguard.backends.torch._protect.saving import save_weights
from nanguard.backends.torch._protect.side_state import statistics
from nanguard.backends.torch._protect.side_state.review import Surroundings
from nanguard.backends.torch._protect.side_state.variables import visible_variables
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements, WeightBaseline
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Gate, SavedWeights
from nanguard.guard.side_state.review import Review
from nanguard.guard.supervisor import Supervisor

Gradients = list[torch.Tensor | None]  # one for each weight

_OUTCOMES = {
    "skip": "had its gradients zeroed, and bad buffers restored",
    "sanitize": "had the bad elements of its gradients zeroed",
}
_LEFT_TO_SCALER = "is left to the loss scaler to skip; bad buffers were restored"
_LIMIT = (
    "no torch.optim optimizer makes this update, so it still runs: its momentum, weight decay and "
    "counters move. Such an optimizer's step would be skipped whole"
)


class HandTrained:
    """One set of such weights. It holds them weakly, since nothing tells when training is over."""

    def __init__(self, supervisor: Supervisor, tensors: Sequence[torch.Tensor], step: int) -> None:
        self.supervisor = supervisor
        self.tracker = tracker = supervisor.track(self, tensors[0], "weights updated by hand")
        # A script may clean its own gradients later on, and must not lose those that are finite.
        action = "sanitize" if tracker.policy.action == "skip" else tracker.policy.action
        tracker.policy = dataclasses.replace(tracker.policy, action=action, rollbacks=0)
        tracker.step = step
        self.baseline = WeightBaseline()
        self.surroundings = Surroundings(supervisor.warn_on_error)
        self.explainer = explain.Explainer(supervisor, tracker, Parameters(()))
        self.may_be_scaled = may_be_scaled(tensors)  # until an overflow has ruined them
        self._tensors = list(map(weakref.ref, tensors))
        known: dict[int, str] = {}
        with supervisor.warn_on_error("reading the script's variables"):
            known = {id(each.value): each.name for each in reversed(visible_variables())}
        ours = set(map(id, tensors))
        # Where an optimizer that is not used already has the buffers' copy.
        self.buffers: weakref.WeakSet[Buffers] = weakref.WeakSet()
        for model in models_around(tensors):
            named = {id(each): plain_name(name) for name, each in model.named_parameters()}
            known.update(named)
            if ours.isdisjoint(named):
                continue
            self.buffers.update(filter(None, [Buffers.if_kept(model)]))
            for module in model.modules():
                statistics.follow(module)
        self.names = [known.get(id(each), f"tensor {at}") for at, each in enumerate(tensors)]
        self._all_names = self.names
        self.explainer.start()

    def tensors(self) -> list[torch.Tensor]:
        """Those that are alive. The others are forgotten, with their names."""
        found = [each for reference in self._tensors if (each := reference()) is not None]
        if len(found) != len(self.names):
            named = zip(self.names, self._tensors, strict=True)
            self.names = [name for name, reference in named if reference() is not None]
            self._tensors = list(map(weakref.ref, found))
        return found

    def go_on_with(self, successors: Sequence[torch.Tensor]) -> None:
        self._tensors, self.names = list(map(weakref.ref, successors)), self._all_names

    def parameters(self) -> Parameters:
        tensors = self.tensors()
        parameters = Parameters(models_around(tensors))
        parameters.tensors, parameters.names = tensors, self.names
        return parameters

    def restore(self, snapshot: object) -> None:
        """No snapshot is taken, since the update's own state is out of reach."""

    def save(self, stem: Path, snapshot: object | None) -> SavedWeights | None:
        with explain.paused():
            parameters = self.parameters()
            whole = len(parameters.tensors) == len(self._all_names)
            return save_weights(stem, parameters) if whole else None

    def close(self) -> None:
        self.explainer.stop()


class PassGate(Gate):
    """With `scaled`, a `GradScaler` must see an overflow, so the gradients are not read."""

    def __init__(
        self,
        trained: HandTrained,
        gradients: Gradients,
        roots: Sequence[torch.Tensor],
        scaled: bool,
        in_place: bool,
    ) -> None:
        self.gradients = gradients
        self.trained = trained
        self.overflowed = False  # perhaps by the script's own loss scale, so it was let through
        self._roots = roots
        self._scaled = scaled
        self._in_place = in_place

    def run(self, explainable: bool) -> None:
        trained = self.trained
        pending = explain.call_paused(self._judge)
        if pending is None:
            trained.explainer.after_update()
            return
        trained.explainer.parameters = trained.parameters()
        try:
            update = explain.BadUpdate((), None, (), None)
            source = trained.explainer.after_incident(pending, update)
            source.review = Review(pending.step, trained.surroundings)
            if not explainable:
                pending.policy = dataclasses.replace(pending.policy, replay=False)
            trained.supervisor.report(pending, source)
        finally:
            trained.explainer.parameters = Parameters(())

    def _judge(self) -> PendingIncident | None:
        trained, tracker = self.trained, self.trained.tracker
        pending = tracker.finish(tracker.admit(self))
        if pending is None:
            if trained.surroundings.sums.waiting:
                trained.surroundings.after_good_update(trained.supervisor.say_once)
        elif pending.action in _OUTCOMES:
            pending.outcome = _LEFT_TO_SCALER if self._scaled else _OUTCOMES[pending.action]
            pending.caveat = None if self._scaled else _LIMIT
            trained.surroundings.after_skip(pending.measurements.loss)
            if pending.action == "sanitize" and tracker.progress is not None:
                tracker.progress.good_step()  # The rest of the gradient trains the model.
        for buffers in trained.buffers:
            if pending is not None and pending.action != "warn":
                buffers.restore_if_spoiled()
            buffers.keep()
        keep_others()
        return pending

    def measure(self, verify_weights: bool) -> Measurements:
        named = zip(self.trained.names, self.gradients, strict=True)
        found = [] if self._scaled else [(name, g) for name, g in named if g is not None]
        scan = scan_later([name for name, _ in found], [each for _, each in found])
        roots = [each for each in self._roots if each.numel() == 1 and each.is_floating_point()]
        (gradients,), losses = collect([scan], list(map(scalar, roots)))
        loss = rules.mean_loss(losses)
        if self.trained.may_be_scaled and not math.isnan(loss or 0.0):  # No scale makes it NaN.
            self.overflowed = not (gradients.finite and math.isfinite(loss or 0.0))
            if self.overflowed:
                loss, gradients = None, scan_tensors([], [])
        limit = rules.norm_limit(all(each.dtype is torch.float64 for _, each in found))
        only_nan = gradients.nan and not (gradients.posinf or gradients.neginf)
        usable = only_nan and 0 < gradients.norm < limit and math.isfinite(loss or 0.0)
        faults = self.dead_weights() if verify_weights else ()
        return Measurements(loss, gradients, faults, limit, unfixable=not usable)

    def dead_weights(self) -> Sequence[Fault]:
        trained = self.trained
        tensors = trained.tensors()
        return trained.baseline.dead_weights(scan_tensors(trained.names, tensors))

    def sanitize(self, limit: float) -> None:
        _clip.zero_bad_elements(self._writable(), limit)
        restore_others()

    def scale_gradients(self, factor: float) -> None:
        _clip.multiply(self._writable(), factor)

    def prepare_undo(self) -> None:
        """No update is in doubt, since none is seen."""

    def result_faults(self) -> Sequence[Fault]:
        return ()

    def undo(self) -> None:
        gradients = self._writable()
        if not self._scaled or are_finite(gradients):
            for each in gradients:
                (_internals.sparse_values(each) if each.is_sparse else each.data).zero_()
        restore_others()

    def _writable(self) -> list[torch.Tensor]:
        """What `autograd.grad` returns may be a view of one number, or shared."""
        if not self._in_place:
            self.gradients = [None if each is None else each.clone() for each in self.gradients]
        return [each for each in self.gradients if each is not None]
