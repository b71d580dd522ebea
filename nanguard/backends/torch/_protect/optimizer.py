"""What is kept for one protected optimizer from step to step."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _moments
from nanguard.backends.torch._device.unread import Unread
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.backward import BackwardObserver
from nanguard.backends.torch._protect.buffers import Buffers, keep_others, restore_others
from nanguard.backends.torch._protect.measure import StepMeter
from nanguard.backends.torch._protect.parameters import Parameters
from nanguard.backends.torch._protect.ranks import Ranks, rank
from nanguard.backends.torch._protect.saving import save_weights
from nanguard.backends.torch._protect.side_state import averages
from nanguard.backends.torch._protect.side_state.review import Surroundings
from nanguard.backends.torch._protect.snapshot import Pairs, Snapshot, copies_of, is_foreign
from nanguard.core.stats import ScanResult
from nanguard.guard.interfaces import SavedWeights
from nanguard.guard.supervisor import Supervisor

_ATTRIBUTE = "_nanguard_protected"

_serial = itertools.count(1)
_adoptions = [0]
_all: dict[int, weakref.ref[ProtectedOptimizer]] = {}


class _SnapshotKey:
    """Stands for a snapshot in the tracker, which must not keep the model alive."""


class _Saved(NamedTuple):
    weights_and_state: Snapshot
    buffers: list[tuple[Buffers, dict[str, torch.Tensor]]]
    scaler: dict[str, Any] | None
    averages: averages.Saved


class Rescue:
    """The weights as they were when a bad gradient appeared.

    An unknown optimizer may use that gradient outside its `step`, as SAM's `first_step` does.
    """

    weights: Pairs = ()

    def after_pass(self, parameters: Parameters, scan: object) -> None:
        if not isinstance(scan, ScanResult) or scan.finite:
            self.weights = ()
        elif not self.weights:
            with contextlib.suppress(MemoryError, RuntimeError):  # There is no room.
                self.weights = copies_of(parameters.tensors)


class ProtectedOptimizer:
    """The optimizer owns this object, which does not keep the optimizer alive.

    `peers` are all that the supervisor protects. This one adds itself.
    """

    dead_on_some_rank = False  # at the last incident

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
        self.foreign = is_foreign(optimizer)  # Each update is then verified against a copy.
        self.plain = False  # whether its steps are tried without a gate
        self.can_copy = True  # until a copy for undoing an update has failed
        self.rescue = Rescue()
        self.unread = Unread()
        self.surroundings = Surroundings(supervisor.warn_on_error)
        self._snapshots: weakref.WeakKeyDictionary[object, _Saved] = weakref.WeakKeyDictionary()
        self.parameters = Parameters(())
        self.explainer = explain.Explainer(supervisor, self.tracker, self.parameters)
        self.attach(optimizer, models)
        vars(optimizer)[_ATTRIBUTE] = self
        peers.add(self)
        key = next(_serial)
        _all[key] = weakref.ref(self, lambda _: _all.pop(key, None))
        _adoptions[0] = key
        self.explainer.start()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for optimizers that pickle all their attributes

    def attach(self, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]) -> None:
        with explain.paused():
            self.parameters = self.explainer.parameters = Parameters(models)
            self.parameters.follow(optimizer)
            if self.parameters.gradients()[1]:  # Made after a pass, as Pyro's are.
                restore_others()
            self._all_buffers = [Buffers.of(model) for model in models]
            self.find_buffers()
            keep_others()
        self.backward = BackwardObserver(self.parameters)
        if self.foreign:
            self.backward.on_scan = functools.partial(self.rescue.after_pass, self.parameters)
        self._averages = None
        if self.tracker.policy.rollbacks:
            _moments.ROLLBACKS.apply(self.supervisor)
            self._averages = averages.Averages(self.parameters, self.supervisor.warn_on_error)
        self.tracker.baseline.forget(start_too=True)
        self.meter = StepMeter(self.parameters, self.tracker.baseline, self.backward.schedule)

    def find_buffers(self) -> None:
        """Walks the models, which takes too long for every step."""
        self.buffers = [each for each in self._all_buffers if each.index()]
        if self.buffers and self.tracker.policy.action != "warn":
            _moments.BUFFERS.apply(self.supervisor)
            for each in self.buffers:
                each.say_once = self.supervisor.say_once

    def close(self) -> None:
        """Lets the optimizer's updates pass from now on."""
        self.backward.close()
        self.explainer.stop()
        self.peers.discard(self)
        for each in self.buffers:
            each.say_once = None
        self.buffers = self._all_buffers = []
        if (optimizer := self.optimizer()) is not None:
            del vars(optimizer)[_ATTRIBUTE]

    @property
    def ranks(self) -> Ranks | None:
        ranks = self.backward.ranks
        return ranks if ranks is not None and ranks.reachable else None

    def capture(self) -> object:
        """A snapshot for `restore`, or None if the weights of any rank are dead."""
        if self.aside:
            return None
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
            self._averages.capture() if self._averages else {},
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
            with self.supervisor.warn_on_error("restoring the model's averages"):
                self._restore_averages(saved.averages)

    @property
    def is_shard(self) -> bool:
        return self.backward.ranks is not None and self.backward.ranks.sharded

    def save(self, stem: Path, snapshot: object | None) -> SavedWeights | None:
        optimizer, shard = self.optimizer(), rank() if self.is_shard else None
        if self.is_shard and not any(hasattr(it, "to_local") for it in self.parameters.tensors):
            return None  # The `state_dict` of FSDP1 and of DeepSpeed takes all ranks.
        if self.is_shard:  # Each rank has a name of its own for the run.
            stem = stem.with_name(f"step{self.tracker.step}")
        with explain.paused():
            dead = self.is_shard and self.dead_on_some_rank
            if not (dead or (optimizer is not None and self.meter.dead_weights(optimizer))):
                return save_weights(stem, self.parameters, shard=shard)
            if dead and not snapshot:
                return None
            earlier = self._snapshots[snapshot].weights_and_state.weights if snapshot else ()
            return save_weights(stem, self.parameters, earlier, shard)

    def _restore_averages(self, saved: averages.Saved) -> None:
        if self._averages is not None:
            self._averages.restore(saved)
        if self.is_shard:
            return
        for kind in averages.spoiled_copies(self.parameters):
            self.supervisor.say_once(
                ("copy", kind),
                f"another {kind} is far from the weights that the rollback restores. If it is "
                "their moving average, reset it: average.load_state_dict(model.state_dict())",
            )


def everyone() -> list[ProtectedOptimizer]:
    """Those of all guards and threads."""
    return [each for reference in _all.copy().values() if (each := reference()) is not None]


def adoptions() -> int:
    """Changes whenever an optimizer is protected."""
    return _adoptions[0]


def protected_of(optimizer: torch.optim.Optimizer) -> ProtectedOptimizer | None:
    return vars(optimizer).get(_ATTRIBUTE)
