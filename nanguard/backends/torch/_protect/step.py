"""Takes each call of `optimizer.step` or `scaler.step` through a gate."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._device.graphs import gate_for
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.buffers import keep_others
from nanguard.backends.torch._protect.gate import TorchGate
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer, protected_of
from nanguard.backends.torch._protect.plain import admit_plainly
from nanguard.backends.torch._thread import thread
from nanguard.guard.side_state.review import Review
from nanguard.guard.step import replaying

_LEARNING = 3  # updates, in which an optimizer shows whether it moves weights before its closure


class _Withheld(BaseException):
    """Leaves the optimizer's `step` from inside its closure."""


def _guarded_step(
    update: Callable[..., Any], optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any
) -> Any:
    """The hook on `step`, which is `update`."""
    protected = protected_of(optimizer)
    if protected is None or thread.updating or protected.aside:
        return update(optimizer, *args, **kwargs)
    closure = args[0] if args else kwargs.get("closure")
    closure = closure if callable(closure) else None
    if replaying():
        return explain.reach_update(closure)
    protected.reached = True
    if closure is None and admit_plainly(protected, optimizer):
        thread.updating = True
        try:
            result = update(optimizer, *args, **kwargs)
        finally:
            thread.updating = False
        keep_others()
        protected.explainer.after_update()
        return result
    if not protected.tracker.step and _has_no_values(optimizer):
        return update(optimizer, *args, **kwargs)
    gate, result = gate_for(protected, optimizer), None
    if closure is not None and protected.calls_closure:
        result = _update_with_closure(gate, closure, update, args, kwargs)
    elif explain.call_paused(gate.admit):
        result = _update(gate, update, args, kwargs)
    finish(gate)
    return result


guarded_step = functools.partial(explain.unlogged, _guarded_step)


def _has_no_values(optimizer: torch.optim.Optimizer) -> bool:
    """A dry run on the meta device or on fake tensors, as for estimating memory."""
    weights = (each for group in optimizer.param_groups for each in group["params"])
    return any(_internals.is_stand_in(each.grad) for each in weights if each.grad is not None)


def scaled_step(
    protected: ProtectedOptimizer,
    step: Callable[[], Any],
    optimizer: torch.optim.Optimizer,
    scaler: torch.amp.GradScaler,
) -> Any:
    """Runs `scaler.step`, which on an overflow may never call the optimizer."""
    if replaying():
        return explain.reach_update(None)
    protected.scaler = protected.last_scaler = scaler
    protected.reached = False
    try:
        result = explain.unlogged(step)
        if not protected.reached:
            judge_skipped(TorchGate(protected, optimizer))
        return result
    finally:
        protected.scaler = None


def judge_skipped(gate: TorchGate) -> None:
    """Counts an update that a loss scaler has skipped, and reports it if more was wrong."""
    explain.call_paused(gate.admit)
    finish(gate)


def wrap_step(optimizer: torch.optim.Optimizer) -> bool:
    """Puts `guarded_step` on this one optimizer. False if it was there already."""
    step = optimizer.step
    if is_wrapped(optimizer):
        return False
    if getattr(step, "__self__", None) is optimizer:
        function = step.__func__
    else:  # A scheduler made earlier has left a plain function.
        function = functools.wraps(step)(lambda _, /, *args, **kwargs: step(*args, **kwargs))
    guarded = _internals.intercept(function, guarded_step)
    vars(guarded)["_nanguard"] = guarded.__code__, vars(optimizer).get("step")
    # A bound method, since a scheduler made later takes its `__func__`.
    optimizer.step = types.MethodType(guarded, optimizer)
    return True


def unwrap_step(optimizer: torch.optim.Optimizer) -> None:
    """Undoes `wrap_step`. Beneath a scheduler's wrapper ours stays, and passes calls on."""
    step = optimizer.step
    code, before = getattr(step, "_nanguard", (None, None))
    if code is not None and code is getattr(step, "__code__", None) and "step" in vars(optimizer):
        del optimizer.step
        if before is not None:
            optimizer.step = before


def is_wrapped(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_nanguard")


def finish(gate: TorchGate) -> None:
    """Counts the attempt. Its incident is reported."""
    protected = gate.protected
    pending = explain.call_paused(gate.finish)
    if pending is None:
        gate.after_no_incident()
        return
    source = protected.explainer.after_incident(pending, gate.bad_update())
    source.review = Review(pending.step, protected.surroundings)
    protected.supervisor.report(pending, source)


def _update(
    gate: TorchGate, update: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A rollback's factor is applied for the update alone, where no scheduler can see it."""
    factor = gate.protected.tracker.state.lr_scale
    rates = () if factor == 1.0 else _scale_rates(gate.optimizer, factor)
    thread.updating = True
    try:
        return update(gate.optimizer, *args, **kwargs)
    finally:
        thread.updating = False
        gate.close()
        for group, rate in rates:
            group["lr"] = rate


def _update_with_closure(
    gate: TorchGate,
    closure: Callable[[], Any],
    update: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """The gradients do not exist yet, so the step is judged from inside the closure."""
    protected = gate.protected
    losses: list[Any] = []

    # A copy that is held through the closure adds to the peak of memory, so few get one.
    learning = protected.foreign and not protected.explores and protected.tracker.step < _LEARNING
    start = explain.call_paused(gate.point) if learning else None

    def evaluate() -> Any:
        if losses or (learning and start != explain.call_paused(gate.point)):
            protected.explores = True
        thread.updating = False
        try:
            loss = explain.logged(closure)
        finally:
            thread.updating = True
        losses.append(loss)
        if len(losses) > 1:
            explain.call_paused(gate.reconsider, loss)
        elif not explain.call_paused(gate.admit, loss):
            raise _Withheld
        return loss

    if protected.explores or (
        learning and protected.parameters.gradients()[1] and not protected.tracker.step
    ):
        explain.call_paused(gate.prepare_undo)
    if args:
        args = (evaluate, *args[1:])
    else:
        kwargs = {**kwargs, "closure": evaluate}
    try:
        result = _update(gate, update, args, kwargs)
    except _Withheld:
        return losses[0]
    except (ArithmeticError, IndexError, RuntimeError):
        if gate.abandon():  # A line search can trip over a NaN that it has met.
            return losses[0]
        raise
    if not losses:  # From now on, its steps are judged beforehand.
        protected.calls_closure = False
        explain.call_paused(gate.admit)
    return result


def _scale_rates(optimizer: torch.optim.Optimizer, factor: float) -> list[tuple[Any, Any]]:
    """Returns each group with its rate from before."""
    rates = [(each, each["lr"]) for each in optimizer.param_groups if each.get("lr") is not None]
    for group, rate in rates:
        group["lr"] = rate * factor
    return rates
