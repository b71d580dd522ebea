"""What the callbacks for PyTorch's trainers do alike: guard a run and its checkpoints."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch import Guard, _trainers
from nanguard.core.incident import Incident, printable
from nanguard.core.policy import Policy
from nanguard.core.stats import Stats
from nanguard.guard.base import new_automatic_guard, supervisor_of
from nanguard.guard.supervisor import Supervisor
from nanguard.patching import patches
from nanguard.reporting.console import say


class TrainerGuard:
    """A guard, with the model and the optimizers that a trainer has at present.

    It also holds the patches that its callback needs.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
        automatic: bool = False,
    ) -> None:
        self.guard = self._own = Guard(policy, out=out, on_incident=on_incident)
        self._automatic = False
        self._remove_callback: Callable[[], object] = lambda: None
        self._settings = policy, out, on_incident
        self._model: torch.nn.Module | None = None
        self._given: list[Any] = []
        self._optimizers: list[torch.optim.Optimizer] = []  # inside the trainer's stand-ins
        self._buffers_at_start: dict[str, Stats] = {}
        self._resumed: dict[str, Any] | None = None
        if automatic:
            self.make_automatic(self._remove_callback)

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer is pickled to start its workers. The copy guards nothing until it trains."""
        return TrainerGuard, (*self._settings, self._automatic), self.guard.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.guard.load_state_dict(state)

    @property
    def supervisor(self) -> Supervisor:
        return supervisor_of(self.guard)

    def make_automatic(self, remove_callback: Callable[[], object]) -> None:
        """For a callback that `nanguard.install` has added. It is slow to stop a run, it gives way
        to a guard of the script's own, and `nanguard.uninstall` takes it away again."""
        self.guard = self._own = new_automatic_guard(Guard)
        self._automatic, self._remove_callback = True, remove_callback
        _trainers.dismiss_on_uninstall(self)

    def dismiss(self) -> None:
        self._remove_callback()
        own = supervisor_of(self._own)
        own.close()
        own.dismiss()
        patches.release(own)
        patches.release(self)

    def follow(self, optimizers: Sequence[Any], model: torch.nn.Module, scaler: Any) -> None:
        """Call before each step: a trainer may replace its optimizers at any time."""
        if model is not self._model or list(map(id, optimizers)) != list(map(id, self._given)):
            self._protect(optimizers, model, scaler)
        if self._resumed is not None:
            state, self._resumed = self._resumed, None
            self._load(state)

    def resume(self, state: dict[str, Any]) -> None:
        """The state is loaded once more at the next step, when the optimizers are known."""
        self._resumed = state if self._load(state) else None

    def may_save(self, otherwise: str, confer: bool = True) -> bool:
        """False, on all ranks, if the run is poisoned. `otherwise` ends the warning."""
        if not self._optimizers:
            return True
        names: list[str] = []
        with self.supervisor.warn_on_error("the check of the checkpoint"):
            names = self._poisoned()
        if confer:
            names = _trainers.from_all_ranks(self._optimizers[0], names[:1])
        if names and not self.supervisor.rank():
            say(printable(f"{names[0]} is not finite, so {otherwise}"))
        return not names

    def _protect(self, optimizers: Sequence[Any], model: torch.nn.Module, scaler: Any) -> None:
        scaler = scaler if isinstance(scaler, _trainers.GradScaler) else None
        protected = {}
        for optimizer in optimizers:
            if not optimizer.param_groups:  # Lightning's stand-in for no optimizer
                continue
            inner = _trainers.inner_optimizer(optimizer)[0]
            if self._automatic and (other := _trainers.scripts_guard(inner)):
                self.guard = other
            else:
                self.guard.protect(optimizer, model, scaler)
            protected[id(inner)] = inner
        # A former optimizer's state must not go into checkpoints, for its successor to resume.
        for former in self._optimizers:
            if id(former) not in protected:
                _trainers.release(self._own, former)
        self._optimizers, self._given = list(protected.values()), list(optimizers)
        self._model = model
        self._buffers_at_start = dict(_trainers.scan_buffers(model).items())

    def _load(self, state: dict[str, Any]) -> bool:
        with self.supervisor.warn_on_error("resuming from the checkpoint"):
            self.guard.load_state_dict(state)
            return True
        return False

    def _poisoned(self) -> list[str]:
        names = [name for each in self._optimizers for name in _trainers.dead_weights(each)]
        # Masks are often cached in buffers as they are first needed, so -inf proves nothing.
        for name, now in _trainers.scan_buffers(self._model).items():
            before = self._buffers_at_start.get(name, now._replace(nan=0))
            if now.nan > before.nan or now.posinf > before.posinf:
                names.append(name)
        return names


def restore_callback(callback: object, state: dict[str, Any]) -> None:
    """A callback's `__setstate__`. Earlier releases stored the `TrainerGuard` as `_escort`."""
    renamed = {"_escort": "_trainer_guard"}
    vars(callback).update({renamed.get(name, name): value for name, value in state.items()})
