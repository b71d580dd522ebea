"""The guard for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._protect.parameters import inner_optimizer, unwrapped
from nanguard.backends.torch._supervisor import TorchSupervisor
from nanguard.guard.base import BaseGuard, require_function

Optimizer = TypeVar("Optimizer")
Loss = TypeVar("Loss")


class Guard(BaseGuard[TorchSupervisor]):
    """Keeps bad steps from reaching a model's weights, optimizer state and buffers.

    Args:
        policy: what to do about a bad step; by default, skip it.
        out: a folder for the incident log and the offending batches.
        on_incident: called with each `Incident`.
    """

    _supervisor_type = TorchSupervisor

    def protect(
        self,
        optimizer: Optimizer,
        model: torch.nn.Module | Iterable[torch.nn.Module] | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> Optimizer:
        """Guards `optimizer.step` in place, and returns the optimizer.

        `model`, a module or several, has the buffers to restore and gives the tensors their names.
        A copy of the optimizer, by pickle or deepcopy, is not protected.
        """
        inner, wrappers = inner_optimizer(optimizer)
        if not (scaler is None or isinstance(scaler, versions.GradScaler)):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        self._supervisor.protect(inner, wrappers, _as_models(model), scaler)
        return optimizer

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside `torch.compile`, so that a bad one is explained.

        The step is then run a second time, as far as its update, to trace it. Pass the batch as
        an argument. `Policy(replay=False)` turns that off.
        """
        require_function(step)
        return self._supervisor.watch(step)

    def observe(self, loss: Loss) -> Loss:
        """Shows the guard the loss of the coming update, and returns it.

        The guard sees by itself what `backward` is called on. This is for other losses, as when
        gradients come from `torch.autograd.grad`.
        """
        if isinstance(loss, torch.Tensor):
            self._supervisor.observe(loss)
        elif hasattr(loss, "__float__"):
            self._supervisor.observe(float(loss))
        else:
            raise TypeError(f"the loss must be a tensor or a number, not {type(loss).__name__}")
        return loss


def _as_models(model: Any) -> list[torch.nn.Module]:
    if model is None:
        return []
    models = list(model) if isinstance(model, list | tuple) else [model]
    for each in models:
        if not isinstance(each, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(each).__name__}")
    return [unwrapped(each) for each in models]
