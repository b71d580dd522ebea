"""What is kept for one protected optimizer from step to step."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.backward import BackwardObserver
from nanguard.backends.torch._protect.buffers import Buffers
from nanguard.backends.torch._protect.measure import StepMeter
from nanguard.backends.torch._protect.parameters import Parameters
from nanguard.backends.torch._protect.ranks import Ranks
from nanguard.backends.torch._protect.snapshot import Snapshot
from nanguard.guard.supervisor import Supervisor

_ATTRIBUTE = "_nanguard_protected"


class _SnapshotKey:
    """Stands for a snapshot in the tracker, which must not keep the model alive."""


class _Saved(NamedTuple):
    weights_and_state: Snapshot
    buffers: list[tuple[Buffers, dict[str, torch.Tensor]]]
    scaler: dict[str, Any] | None


class ProtectedOptimizer:
    """The optimizer owns this object, which does not keep the optimizer alive.

    `peers` are all that the supervisor protects. This one adds itself.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        peers: weakref.WeakSet[ProtectedOptimizer],
        optimizer: torch.optim.Optimizer,
        models: Sequence[torch.nn.Module],
    ) -> None:
        self.supervisor = supervisor
        self.peers = peers
        self.optimizer = weakref.ref(optimizer)
        first = next((each for group in optimizer.param_groups for each in group["params"]), None)
        self.tracker = supervisor.track(self, first, type(optimizer).__name__)
        self.scaler: torch.amp.GradScaler | None = None  # while its `step` is running
        self.last_scaler: torch.amp.GradScaler | None = None
        self.reached = False  # whether the scaler's `step` has called the optimizer's
        self.calls_closure = True
        self.aside = False  # an engine holds it, and its `step` is left alone
        # Whether the optimizer moves the weights before it has called its closure the last time.
        self.explores = isinstance(optimizer, torch.optim.LBFGS)
        self._snapshots: weakref.WeakKeyDictionary[object, _Saved] = weakref.WeakKeyDictionary()
        self.parameters = Parameters(())
        self.explainer = explain.Explainer(supervisor, self.tracker, self.parameters)
        self.attach(optimizer, models)
        vars(optimizer)[_ATTRIBUTE] = self
        peers.add(self)
        self.explainer.start()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for optimizers that pickle all their attributes

    def attach(self, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]) -> None:
        with explain.paused():
            self.parameters = self.explainer.parameters = Parameters(models)
            self.parameters.follow(optimizer)
            self._all_buffers = [Buffers.of(model) for model in models]
            self.find_buffers()
        self.backward = BackwardObserver(self.parameters)
        self.tracker.baseline.forget(start_too=True)
        self.meter = StepMeter(self.parameters, self.tracker.baseline, self.backward.schedule)

    def find_buffers(self) -> None:
        """Walks the models, which takes too long for every step."""
        self.buffers = [each for each in self._all_buffers if each.index()]

    def close(self) -> None:
        """Lets the optimizer's updates pass from now on."""
        self.backward.close()
        self.explainer.stop()
        self.peers.discard(self)
        self.buffers = self._all_buffers = []
        if (optimizer := self.optimizer()) is not None:
            del vars(optimizer)[_ATTRIBUTE]

    @property
    def ranks(self) -> Ranks | None:
        ranks = self.backward.ranks
        return ranks if ranks is not None and ranks.reachable else None

    def capture(self) -> object:
        """A snapshot for `restore`, or None if the weights of any rank are dead."""
        optimizer = self.optimizer()
        dead, ranks = bool(self.meter.dead_weights(optimizer)), self.ranks
        # Replicas are dead together, and may be at different steps.
        if ranks.any(dead) if ranks and ranks.sharded else dead:
            return None
        key = _SnapshotKey()
        self._snapshots[key] = _Saved(
            Snapshot(optimizer, self.parameters, "cpu"),
            [(each, each.saved()) for each in self.buffers],
            self.last_scaler and self.last_scaler.state_dict(),
        )
        return key

    def restore(self, snapshot: object) -> None:
        saved = self._snapshots[snapshot]
        with explain.paused():
            saved.weights_and_state.restore(self.optimizer())
            for each, values in saved.buffers:
                each.load(values)
            if saved.scaler and self.last_scaler is not None:
                self.last_scaler.load_state_dict(saved.scaler)


def protected_of(optimizer: torch.optim.Optimizer) -> ProtectedOptimizer | None:
    return vars(optimizer).get(_ATTRIBUTE)
