"""Stands before one optimizer, and lets an update through only as the policy allows."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch import _internals, _replay
from nanguard.backends.torch._attempt import Attempt
from nanguard.backends.torch._buffers import Buffers
from nanguard.backends.torch._gauge import Gauge
from nanguard.backends.torch._intake import Intake
from nanguard.backends.torch._parameters import Parameters
from nanguard.backends.torch._ranks import Ranks
from nanguard.backends.torch._snapshot import Snapshot
from nanguard.backends.torch._tracing import tracer
from nanguard.guard.sandbox import replaying

if TYPE_CHECKING:
    from nanguard.backends.torch._guard import Guard

_ATTRIBUTE = "_nanguard_gate"


class _Thread(threading.local):
    # Set during an update, so that `super().step()` and a wrapper's inner optimizer pass freely.
    updating = False


thread = _Thread()


class _Withheld(BaseException):
    """Leaves the optimizer's `step` from inside its closure."""


class _Ticket:
    """Stands for a snapshot in the monitor, which may outlive the model."""


class Gate:
    """The optimizer owns its gate, and the gate does not keep the optimizer alive."""

    def __init__(
        self, guard: Guard, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]
    ) -> None:
        self.guard = guard
        self.shield = guard._shield
        self.monitor = guard._new_monitor(_weakly(self._roll_back))
        self.scaler: torch.amp.GradScaler | None = None  # while its `step` is running
        self._optimizer = weakref.ref(optimizer)
        self._last_scaler: torch.amp.GradScaler | None = None
        self._snapshots: weakref.WeakKeyDictionary[_Ticket, Any] = weakref.WeakKeyDictionary()
        self._reached = False
        self._calls_closure = True
        # Whether the optimizer moves the weights before its closure has had its last say.
        self._explores = isinstance(optimizer, torch.optim.LBFGS)
        self.attach(optimizer, models)
        vars(optimizer)[_ATTRIBUTE] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for optimizers that pickle all their attributes

    def attach(self, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]) -> None:
        with tracer.paused():
            self.parameters = Parameters(models)
            self.parameters.follow(optimizer)
            self._all_buffers = [Buffers.of(model) for model in models]
            self.find_buffers()
        self.gauge = Gauge(self.parameters)
        self.intake = Intake(self.parameters)

    def find_buffers(self) -> None:
        """Walks the models, which takes too long for every step."""
        self.buffers = [each for each in self._all_buffers if each.index()]

    def close(self, optimizer: torch.optim.Optimizer) -> None:
        self.intake.close()
        tracer.dismiss(self)
        del vars(optimizer)[_ATTRIBUTE]

    @property
    def ranks(self) -> Ranks | None:
        ranks = self.intake.ranks
        return ranks if ranks is not None and ranks.reachable else None

    def step(
        self,
        update: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        closure = args[0] if args else kwargs.get("closure")
        closure = closure if callable(closure) else None
        if replaying():
            return _replay.reach_update(closure)
        self._reached = True
        attempt = self._begin(optimizer)
        if closure is not None and self._calls_closure:
            result = self._step_with_closure(attempt, closure, update, args, kwargs)
        else:
            result = self._update(update, optimizer, args, kwargs) if attempt.admit() else None
        self.guard._finish(self, attempt)
        return result

    def scaled_step(
        self, step: Callable[[], Any], optimizer: torch.optim.Optimizer, scaler: Any
    ) -> Any:
        """Runs `scaler.step`, which on an overflow may never call the optimizer."""
        if replaying():
            return _replay.reach_update(None)
        self.scaler = self._last_scaler = scaler
        self._reached = False
        try:
            result = step()
            if not self._reached:
                attempt = self._begin(optimizer)
                attempt.admit()
                self.guard._finish(self, attempt)
            return result
        finally:
            self.scaler = None

    def _begin(self, optimizer: torch.optim.Optimizer) -> Attempt:
        self.parameters.follow(optimizer)
        if self.monitor.policy.rollbacks:
            with tracer.paused():
                self.monitor.snapshot_if_due(lambda: self._capture(optimizer))
        return Attempt(self, optimizer)

    def _update(
        self,
        update: Callable[..., Any],
        optimizer: torch.optim.Optimizer,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """A rollback's factor is applied for the update alone, where no scheduler can see it."""
        factor = self.monitor.state.lr_scale
        rates = () if factor == 1.0 else _scale_rates(optimizer, factor)
        thread.updating = True
        try:
            return update(optimizer, *args, **kwargs)
        finally:
            thread.updating = False
            for group, rate in rates:
                group["lr"] = rate

    def _step_with_closure(
        self,
        attempt: Attempt,
        closure: Callable[[], Any],
        update: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The gradients do not exist yet, so the step is judged from inside the closure."""
        losses: list[Any] = []
        learning = not self._explores and self.monitor.step == 0
        versions = list(map(_internals.version, self.parameters.tensors)) if learning else []

        def evaluate() -> Any:
            now = map(_internals.version, self.parameters.tensors)
            if losses or (learning and versions != list(now)):
                self._explores = True
            attempt.expect(self.guard._call_of(closure))
            thread.updating = False
            try:
                loss = closure()
            finally:
                thread.updating = True
            losses.append(loss)
            if len(losses) > 1:
                attempt.reconsider(loss)
            elif not attempt.admit(loss):
                raise _Withheld
            return loss

        if self._explores:
            attempt.prepare_undo()
        if args:
            args = (evaluate, *args[1:])
        else:
            kwargs = {**kwargs, "closure": evaluate}
        try:
            result = self._update(update, attempt.optimizer, args, kwargs)
        except _Withheld:
            return losses[0]
        except (ArithmeticError, IndexError, RuntimeError):
            if attempt.abandon():  # A line search can trip over a NaN that it has met.
                return losses[0]
            raise
        if not losses:  # From now on, its steps are judged beforehand.
            self._calls_closure = False
            attempt.admit()
        return result

    def _capture(self, optimizer: torch.optim.Optimizer) -> Any:
        dead, ranks = bool(self.gauge.dead_weights(optimizer)), self.ranks
        if ranks.any(dead) if ranks else dead:
            return None
        scaler = self._last_scaler
        ticket = _Ticket()
        self._snapshots[ticket] = (
            Snapshot(optimizer, self.parameters, "cpu"),
            [(each, each.saved()) for each in self.buffers],
            scaler and scaler.state_dict(),
        )
        return ticket

    def _roll_back(self, ticket: _Ticket) -> None:
        snapshot, buffers, scaling = self._snapshots[ticket]
        with tracer.paused():
            snapshot.restore(self._optimizer())
            for each, saved in buffers:
                each.load(saved)
            if scaling and self._last_scaler is not None:
                self._last_scaler.load_state_dict(scaling)


def gate_of(optimizer: Any) -> Gate | None:
    return vars(optimizer).get(_ATTRIBUTE)


def guarded_step(
    step: Callable[..., Any], optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    gate = gate_of(optimizer)
    if gate is None or thread.updating:
        return step(optimizer, *args, **kwargs)
    return gate.step(step, optimizer, args, kwargs)


def _scale_rates(optimizer: torch.optim.Optimizer, factor: float) -> list[tuple[Any, Any]]:
    """Returns each group with its rate from before."""
    rates = [(each, each["lr"]) for each in optimizer.param_groups if each.get("lr") is not None]
    for group, rate in rates:
        group["lr"] = rate * factor
    return rates


def _weakly(method: Callable[[Any], None]) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)
    return lambda contents: (reference() or (lambda _: None))(contents)
