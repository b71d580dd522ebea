"""Joins Keras to the torch adapter, to which Keras's model and optimizer look like torch's own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from nanguard.backends.torch._buffers import Buffers
from nanguard.backends.torch._gate import gate_of
from nanguard.backends.torch._gauge import _COLLAPSED_SCALE
from nanguard.backends.torch._guard import Guard
from nanguard.core.evidence import Evidence
from nanguard.core.scan import scan
from nanguard.diagnosis.replay import replaying
from nanguard.integrations.keras._hooks import overridden, rebuilt_train_function
from nanguard.integrations.keras._metrics import Tallies
from nanguard.integrations.keras._optimizers import (
    build,
    core_of,
    loss_scale,
    optimizers_of,
    state_of,
    using_rate,
)
from nanguard.integrations.keras._variables import by_name

__all__ = ["Guard", "Training", "guard_of"]


def guard_of(optimizer: Any) -> None:
    """Only a callback guards a Keras optimizer on this backend."""


class Training:
    def __init__(self, guard: Guard, model: keras.Model) -> None:
        self._guard, self._model = guard, model
        self._bridges: dict[int, _Bridge] = {}  # by the id of Keras's optimizer
        self._loss: Any = None  # before any scaling
        self._applied = True

    def train_function(self) -> Callable[..., Any]:
        self._buffers: Buffers | None = None  # `compile` may have frozen other layers
        train_function = rebuilt_train_function(self._model, self._model.train_step)

        @self._guard.watch
        def step(batch: Any) -> Any:
            tallies, self._applied = Tallies(self._model), True
            try:
                logs = train_function([batch])
            finally:
                if replaying():
                    tallies.restore(None)
            return logs if self._applied else tallies.restore(logs)

        def call(batches: Sequence[Any]) -> Any:
            logs = {}
            with self._intercepting():
                for batch in batches:
                    logs = step(batch)
            return logs

        return call

    @contextlib.contextmanager
    def _intercepting(self) -> Any:
        if self._buffers is None:  # the model is built by now, and no batch has touched it
            self._facade = _Facade(self._model)
            self._buffers = Buffers.of(self._facade)
            self._interceptors = [
                (optimizer, name, torch.compiler.disable(make(optimizer, getattr(optimizer, name))))
                for optimizer in optimizers_of(self._model)
                for name, make in (("apply", self._apply_of), ("scale_loss", self._scale_loss_of))
            ]
            for bridge in self._bridges.values():
                self._protect(bridge)
        with contextlib.ExitStack() as stack:
            for interceptor in self._interceptors:
                stack.enter_context(overridden(*interceptor))
            try:
                yield
            finally:
                for bridge in self._bridges.values():
                    bridge.take_back_state()

    def _scale_loss_of(self, optimizer: Any, original: Any) -> Callable[..., Any]:
        def scale_loss(loss: Any) -> Any:
            self._loss = self._guard.observe(loss).detach()
            return original(loss)

        return scale_loss

    def _apply_of(self, optimizer: Any, original: Any) -> Callable[..., Any]:
        def apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
            variables = build(optimizer, trainable_variables)
            if id(optimizer) not in self._bridges:
                self._bridges[id(optimizer)] = _Bridge(optimizer, original)
                self._protect(self._bridges[id(optimizer)])
            bridge = self._bridges[id(optimizer)]
            bridge.take_back_state()
            if not replaying() and self._is_ordinary_overflow(optimizer, grads):
                original(grads, variables)  # which only lowers the scale
                self._excuse(bridge)
            else:
                self._applied &= bridge.submit(grads, variables)

        return apply

    def _protect(self, bridge: _Bridge) -> None:
        self._guard.protect(bridge, self._facade)
        if loss_scale(bridge.inner) is not None:
            _gate(bridge).intake.close()  # autograd delivers the gradients scaled

    def _is_ordinary_overflow(self, optimizer: Any, grads: Sequence[Any]) -> bool:
        if core_of(optimizer) is optimizer or self._loss is None:
            return False
        can_fall = float(loss_scale(optimizer)) > _COLLAPSED_SCALE
        return can_fall and not scan(list(grads)).finite and math.isfinite(self._loss.sum())

    def _excuse(self, bridge: _Bridge) -> None:
        gate, evidence = _gate(bridge), Evidence(excused=True)
        self._guard._observed.take(gate)
        self._guard._conclude(gate.monitor, evidence, gate.monitor.judge(evidence.reading()))


class _Facade(torch.nn.Module):
    """Keras makes a parameter of every variable. Here those that nobody trains are buffers."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        tallies = set(map(id, model.metrics_variables))
        for name, variable in by_name(v for v in model.variables if id(v) not in tallies).items():
            if variable.trainable:
                self.register_parameter(name.replace(".", "_"), variable.value)
            else:
                self.register_buffer(name.replace(".", "_"), variable.value.detach())


class _Bridge(torch.optim.Optimizer):
    """A torch optimizer whose step is that of a Keras optimizer."""

    def __init__(self, optimizer: Any, apply: Callable[..., Any]) -> None:
        self.inner, self._apply = optimizer, apply
        self._tensors = {name: each.value.detach() for name, each in state_of(optimizer).items()}
        self._variables: Sequence[Any] = ()
        settings = {"lr": 0.0, "eps": getattr(core_of(optimizer), "epsilon", None)}
        super().__init__([each.value for each in build(optimizer)], settings)
        self.state["optimizer"] = dict(self._tensors)

    def submit(self, grads: Sequence[Any], variables: Sequence[Any]) -> bool:
        """Offers the guard an update. True if it has run."""
        scale = loss_scale(self.inner)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None
        for gradient, variable in zip(grads, variables, strict=True):
            if gradient is not None:
                variable.value.grad = gradient if scale is None else gradient / scale
        self.param_groups[0]["lr"] = self._rate = float(core_of(self.inner).learning_rate)
        self._variables = variables
        self.step()
        return replaying() or not _gate(self).monitor.skipped

    def step(self, closure: Any = None) -> None:
        scale, rate = loss_scale(self.inner), self.param_groups[0]["lr"]
        grads = [each.value.grad for each in self._variables]
        if scale is not None:
            grads = [None if each is None else each * scale for each in grads]
        # A rollback lowers the rate for the duration of this call.
        with contextlib.nullcontext() if rate == self._rate else using_rate(self.inner, rate):
            self._apply(grads, self._variables)

    def take_back_state(self) -> None:
        """An undo or a rollback puts copies into `state`, where Keras does not look."""
        held = self.state["optimizer"]
        for name, tensor in self._tensors.items():
            if held[name] is not tensor:
                held[name] = tensor.copy_(held[name])


def _gate(bridge: _Bridge) -> Any:
    return gate_of(bridge)
