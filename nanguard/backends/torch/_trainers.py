"""All that the integrations may use of this adapter, beside its public names."""

from __future__ import annotations

from typing import Any

import torch

from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._explain.interface import paused, unlogged
from nanguard.backends.torch._guard import Guard
from nanguard.backends.torch._internals.versions import GradScaler
from nanguard.backends.torch._protect.buffers import Buffers, take_up_edits
from nanguard.backends.torch._protect.gate import OverflowGate
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer, protected_of
from nanguard.backends.torch._protect.parameters import holds_floats, inner_optimizer, unwrapped
from nanguard.backends.torch._protect.step import is_wrapped, judge_skipped
from nanguard.backends.torch._supervisor import Dismissible, TorchSupervisor
from nanguard.backends.torch._thread import thread
from nanguard.core.scan import scan
from nanguard.core.stats import ScanResult
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.base import guard_around, supervisor_of

__all__ = ["GradScaler", "inner_optimizer", "unlogged"]


def note_batch(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Call when a step begins. Its arguments are saved, should it be bad."""
    if not thread.watching:
        take_up_edits()
        explain.note_arguments(args, kwargs)


def note_metric(guard: Guard, name: str, value: Any) -> None:
    """Shows the guard a loss or a metric of an evaluation."""
    explain.note_metric(supervisor_of(guard), name, value)


def scripts_guard(optimizer: torch.optim.Optimizer) -> Guard | None:
    """The guard whose `protect` was given this optimizer, if there is one."""
    protected = protected_of(optimizer)
    if protected is None or protected.supervisor.automatic or not is_wrapped(optimizer):
        return None
    return guard_around(Guard, protected.supervisor)


def release(guard: Guard, optimizer: torch.optim.Optimizer) -> None:
    """Ends this guard's protection of the optimizer, and leaves it out of `state_dict`."""
    supervisor_of(guard).release(optimizer)


def dismiss_on_uninstall(dependent: Dismissible) -> None:
    automatic_supervisor(TorchSupervisor).dependents.add(dependent)


def dead_weights(optimizer: torch.optim.Optimizer) -> list[str]:
    """The names of this rank's weights and optimizer state that have become non-finite."""
    protected = protected_of(optimizer)
    with paused():
        return [each.name for each in protected.meter.dead_weights(optimizer)] if protected else []


def scan_buffers(model: torch.nn.Module) -> ScanResult:
    with paused():
        named = unwrapped(model).named_buffers()
        return scan({name: each for name, each in named if holds_floats(each)})


def from_all_ranks(optimizer: torch.optim.Optimizer, names: list[str]) -> list[str]:
    """The names that any rank of this optimizer gives. All of those ranks must call it."""
    protected = protected_of(optimizer)
    ranks = protected.ranks if protected else None
    with paused():
        return [name for each in ranks.exchange(names) for name in each] if ranks else names


def copy_buffers(model: torch.nn.Module) -> object:
    """Copies the buffers now, for an optimizer that is protected later. Keep the result."""
    return Buffers.of(model)


def ignore_backward(optimizer: torch.optim.Optimizer) -> None:
    """Has a protected optimizer's gradients read at its `step` only."""
    _protected(optimizer).backward.close()


def count_overflow(optimizer: torch.optim.Optimizer, loss_scale: float) -> None:
    """Counts an update of a protected optimizer that the trainer's own loss scaler has skipped."""
    judge_skipped(OverflowGate(_protected(optimizer), optimizer, loss_scale))


def _protected(optimizer: torch.optim.Optimizer) -> ProtectedOptimizer:
    protected = protected_of(optimizer)
    assert protected is not None
    return protected
