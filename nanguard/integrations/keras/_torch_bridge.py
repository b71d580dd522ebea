"""Keras's model and optimizer, in the shape of torch's own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch

from nanguard.integrations.keras._optimizers import build, core_of, loss_scale, state_of, using_rate
from nanguard.integrations.keras._variables import by_name


class ModuleView(torch.nn.Module):
    """Keras makes a parameter of every variable. Here those that nobody trains are buffers."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        tallies = set(map(id, model.metrics_variables))
        variables = [*model.variables, *_recurrent_states(model)]
        for name, variable in by_name(v for v in variables if id(v) not in tallies).items():
            if variable.trainable:
                self.register_parameter(name.replace(".", "_"), variable.value)
            else:
                self.register_buffer(name.replace(".", "_"), variable.value.detach())


def _recurrent_states(model: keras.Model) -> list[Any]:
    """Keras keeps those of stateful layers out of `variables`, and has no public walk of layers."""
    layers = [each for each in model._flatten_layers() if isinstance(each, keras.layers.RNN)]
    return [it for each in layers if each.stateful for it in keras.tree.flatten(each.states or [])]


class OptimizerView(torch.optim.Optimizer):
    """Its step calls `apply`, the method of a built Keras optimizer."""

    def __init__(self, optimizer: Any, apply: Callable[..., Any]) -> None:
        self.inner, self._apply = optimizer, apply
        self._tensors = {name: each.value.detach() for name, each in state_of(optimizer).items()}
        self._variables: Sequence[Any] = ()
        self._rate = 0.0
        settings = {"lr": self._rate, "eps": getattr(core_of(optimizer), "epsilon", None)}
        super().__init__([each.value for each in build(optimizer)], settings)
        self.state["optimizer"] = dict(self._tensors)

    def load(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Puts an update's unscaled gradients and its rate where a guard looks for them."""
        self.take_back_state()
        scale = loss_scale(self.inner)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None
        for gradient, variable in zip(grads, variables, strict=True):
            if gradient is not None:
                variable.value.grad = gradient if scale is None else gradient / scale
        self.param_groups[0]["lr"] = self._rate = float(core_of(self.inner).learning_rate)
        self._variables = variables

    def step(self, closure: Any = None) -> None:
        scale, rate = loss_scale(self.inner), self.param_groups[0]["lr"]
        grads = [each.value.grad for each in self._variables]
        if scale is not None:
            grads = [None if each is None else each * scale for each in grads]
        # After a rollback, the guard lowers the rate for the duration of this call.
        with contextlib.nullcontext() if rate == self._rate else using_rate(self.inner, rate):
            self._apply(grads, self._variables)

    def take_back_state(self) -> None:
        """An undo or a rollback puts copies into `state`, where Keras does not look."""
        held = self.state["optimizer"]
        for name, tensor in self._tensors.items():
            if held[name] is not tensor:
                held[name] = tensor.copy_(held[name])
