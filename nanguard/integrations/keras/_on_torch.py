"""Joins Keras to the torch adapter."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import torch

from nanguard.backends.torch import Guard, _trainers
from nanguard.core.rules import scale_can_fall
from nanguard.core.scan import scan
from nanguard.guard.step import replaying
from nanguard.integrations.keras._link import rebuilt_train_function
from nanguard.integrations.keras._metrics import Tallies, withheld_steps
from nanguard.integrations.keras._optimizers import build, core_of, loss_scale, optimizers_of
from nanguard.integrations.keras._torch_bridge import ModuleView, OptimizerView
from nanguard.patching.patches import shadowed

__all__ = ["Guard", "Training", "guard_of"]


def guard_of(optimizer: Any) -> None:
    """Only a callback guards a Keras optimizer on this backend."""


class Training:
    def __init__(self, guard: Guard, model: keras.Model) -> None:
        self._guard, self._model = guard, model
        self._hooks = [_ApplyHook(guard, each) for each in optimizers_of(model)]
        self._buffers: object = None  # a copy, from before the first batch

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
            module = ModuleView(self._model)
            self._buffers = _trainers.copy_buffers(module)
            for hook in self._hooks:
                hook.use(module)
        with contextlib.ExitStack() as stack:
            for hook in self._hooks:
                stack.enter_context(hook.intercepting())
            yield


class _ApplyHook:
    """Takes one Keras optimizer's calls to the guard."""

    def __init__(self, guard: Guard, optimizer: Any) -> None:
        self._guard, self._optimizer = guard, optimizer
        self._module: ModuleView | None = None
        self._view: OptimizerView | None = (
            None  # made at the first update, which builds the optimizer
        )
        self._loss: Any = None  # before any scaling
        self._methods = {
            name: torch.compiler.disable(functools.partial(method, getattr(optimizer, name)))
            for name, method in (("apply", self._apply), ("scale_loss", self._scale_loss))
        }

    def use(self, module: ModuleView) -> None:
        self._module = module
        if self._view is None and self._optimizer.built:  # so that the first pass is logged too
            self._view = OptimizerView(self._optimizer, self._optimizer.apply)
        if self._view is not None:
            self._protect()

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, method in self._methods.items():
                stack.enter_context(shadowed(self._optimizer, name, method))
            try:
                yield
            finally:
                if self._view is not None:
                    self._view.take_back_state()

    def _scale_loss(self, original: Any, loss: Any) -> Any:
        self._loss = self._guard.observe(loss).detach()
        return original(loss)

    def _apply(self, original: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        variables = build(self._optimizer, trainable_variables)
        if self._view is None:
            self._view = OptimizerView(self._optimizer, original)
            self._protect()
        self._view.load(grads, variables)
        if not replaying() and self._is_ordinary_overflow(grads):
            scale = float(loss_scale(self._optimizer))
            original(grads, variables)  # which only lowers the scale
            _trainers.count_overflow(self._view, scale)
        else:
            self._view.step()

    def _protect(self) -> None:
        self._guard.protect(self._view, self._module)
        if loss_scale(self._optimizer) is not None:
            _trainers.ignore_backward(self._view)  # autograd delivers the gradients scaled

    def _is_ordinary_overflow(self, grads: Sequence[Any]) -> bool:
        if core_of(self._optimizer) is self._optimizer or self._loss is None:
            return False
        can_fall = scale_can_fall(float(loss_scale(self._optimizer)))
        return can_fall and not scan(list(grads)).finite and math.isfinite(self._loss.sum())
