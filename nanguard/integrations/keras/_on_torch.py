"""Joins Keras to the torch adapter."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from nanguard.backends.torch._buffers import Buffers
from nanguard.backends.torch._gate import Gate, gate_of
from nanguard.backends.torch._guard import Guard
from nanguard.core.decision import COLLAPSED_SCALE
from nanguard.core.measurements import Measurements
from nanguard.core.scan import scan
from nanguard.guard.sandbox import replaying
from nanguard.integrations._hooks import overridden
from nanguard.integrations.keras._link import rebuilt_train_function
from nanguard.integrations.keras._metrics import Tallies, withheld_steps
from nanguard.integrations.keras._optimizers import build, core_of, loss_scale, optimizers_of
from nanguard.integrations.keras._torch_bridge import Bridge, Facade

__all__ = ["Guard", "Training", "guard_of"]


def guard_of(optimizer: Any) -> None:
    """Only a callback guards a Keras optimizer on this backend."""


class Training:
    def __init__(self, guard: Guard, model: keras.Model) -> None:
        self._guard, self._model = guard, model
        self._junctions = [_Junction(guard, each) for each in optimizers_of(model)]
        self._buffers: Buffers | None = None

    def train_function(self) -> Callable[..., Any]:
        self._buffers = None  # `compile` may have frozen other layers
        inner = rebuilt_train_function(self._model, self._model.train_step)

        @self._guard.watch
        def step(batch: Any) -> Any:
            tallies, withheld = Tallies(self._model), withheld_steps(self._guard)
            try:
                logs = inner([batch])
            finally:
                if replaying():
                    tallies.restore(None)
            return logs if withheld == withheld_steps(self._guard) else tallies.restore(logs)

        def train_function(batches: Sequence[Any]) -> Any:
            logs = {}
            with self._intercepting():
                for batch in batches:
                    logs = step(batch)
            return logs

        return train_function

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        if self._buffers is None:  # the model is built by now, and no batch has touched it
            facade = Facade(self._model)
            self._buffers = Buffers.of(facade)
            for junction in self._junctions:
                junction.serve(facade)
        with contextlib.ExitStack() as stack:
            for junction in self._junctions:
                stack.enter_context(junction.intercepting())
            yield


class _Junction:
    """Takes one Keras optimizer's calls to the guard."""

    def __init__(self, guard: Guard, optimizer: Any) -> None:
        self._guard, self._optimizer = guard, optimizer
        self._facade: Facade | None = None
        self._bridge: Bridge | None = None  # made at the first update, which builds the optimizer
        self._loss: Any = None  # before any scaling
        self._methods = {
            name: torch.compiler.disable(functools.partial(method, getattr(optimizer, name)))
            for name, method in (("apply", self._apply), ("scale_loss", self._scale_loss))
        }

    def serve(self, facade: Facade) -> None:
        self._facade = facade
        if self._bridge is not None:
            self._protect()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, method in self._methods.items():
                stack.enter_context(overridden(self._optimizer, name, method))
            try:
                yield
            finally:
                if self._bridge is not None:
                    self._bridge.take_back_state()

    def _scale_loss(self, original: Any, loss: Any) -> Any:
        self._loss = self._guard.observe(loss).detach()
        return original(loss)

    def _apply(self, original: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        variables = build(self._optimizer, trainable_variables)
        if self._bridge is None:
            self._bridge = Bridge(self._optimizer, original)
            self._protect()
        self._bridge.load(grads, variables)
        if not replaying() and self._is_ordinary_overflow(grads):
            original(grads, variables)  # which only lowers the scale
            self._excuse()
        else:
            self._bridge.step()

    def _protect(self) -> None:
        self._guard.protect(self._bridge, self._facade)
        if loss_scale(self._optimizer) is not None:
            self._gate().intake.close()  # autograd delivers the gradients scaled

    def _is_ordinary_overflow(self, grads: Sequence[Any]) -> bool:
        if core_of(self._optimizer) is self._optimizer or self._loss is None:
            return False
        can_fall = float(loss_scale(self._optimizer)) > COLLAPSED_SCALE
        return can_fall and not scan(list(grads)).finite and math.isfinite(self._loss.sum())

    def _excuse(self) -> None:
        gate, evidence = self._gate(), Measurements(excused=True)
        self._guard._observed.take(gate)
        self._guard._conclude(gate.monitor, evidence, gate.monitor.judge(evidence.reading()))

    def _gate(self) -> Gate:
        gate = gate_of(self._bridge)
        assert gate is not None
        return gate
