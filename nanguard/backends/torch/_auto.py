"""What `nanguard.install` does once PyTorch is imported: it guards every optimizer."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch

from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._moments import INSTALL, OPTIMIZER_CLASS, probe_untested_release
from nanguard.backends.torch._protect.models import models_of, register
from nanguard.backends.torch._protect.optimizer import protected_of
from nanguard.backends.torch._protect.step import wrap_step
from nanguard.backends.torch._supervisor import TorchSupervisor
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.run import RunSettings


def install(settings: RunSettings) -> None:
    probe_untested_release()
    INSTALL.apply(settings)
    # In a notebook, models and optimizers may be there already.
    if any(map(_is_unguarded, _instances(torch.optim.Optimizer))):
        gc.collect()  # so that none is guarded that the script has discarded
    for module in _instances(torch.nn.Module):
        register(module)
    for optimizer in filter(_is_unguarded, _instances(torch.optim.Optimizer)):
        _protect(optimizer)
        if "step" in vars(optimizer):  # A scheduler's wrapper calls the class's former `step`.
            wrap_step(optimizer)


def on_new_module(original: Callable[..., None], module: Any, /, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if not versions.is_compiling():
        register(module)


def on_new_optimizer(
    original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    original(optimizer, *args, **kwargs)
    if not versions.is_compiling() and _is_unguarded(optimizer):
        _protect(optimizer)


def _instances(kind: type) -> list[Any]:
    # Not `isinstance`, which would wake every lazy proxy in the process.
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _is_unguarded(optimizer: torch.optim.Optimizer) -> bool:
    """False also for a trainer's stand-in, which has no parameters of its own."""
    return protected_of(optimizer) is None and "param_groups" in vars(optimizer)


def _protect(optimizer: torch.optim.Optimizer) -> None:
    supervisor = automatic_supervisor(TorchSupervisor)
    # On the class, as PyTorch does for its hooks. A wrapper on the instance would make a cycle,
    # and keep the state of a discarded optimizer until the garbage collector came by.
    OPTIMIZER_CLASS.apply(supervisor, owner=type(optimizer))
    supervisor.adopt(optimizer, models_of(optimizer))
