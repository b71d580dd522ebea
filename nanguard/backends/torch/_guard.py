"""The guard for PyTorch."""

from __future__ import annotations

import functools
import inspect
import logging
import os
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch

from nanguard.backends._guard import BaseGuard
from nanguard.backends.torch import _intake, _internals, _ranks, _replay, _scaler
from nanguard.backends.torch._attempt import Attempt
from nanguard.backends.torch._buffers import take_up_edits
from nanguard.backends.torch._gate import Gate, gate_of, guarded_step
from nanguard.backends.torch._inquest import Inquest
from nanguard.backends.torch._parameters import unwrapped
from nanguard.backends.torch._replay import Call, Routine
from nanguard.backends.torch._tracing import tracer
from nanguard.core.incident import Diagnosis, Incident, NonFiniteError
from nanguard.core.monitor import Case
from nanguard.core.policy import Policy
from nanguard.diagnosis.investigator import Replay
from nanguard.diagnosis.trace import Trace
from nanguard.guard.sandbox import replaying

Optimizer = TypeVar("Optimizer")
Loss = TypeVar("Loss")

_MOST_LOSSES = 1024
_NOTHING_PROTECTED = (
    "nanguard: this guard watches a step but protects no optimizer; "
    "call guard.protect(optimizer, model)"
)


class _Thread(threading.local):
    # Inside a watched step: the incidents that wait for it to return.
    waiting: list[tuple[Guard, Inquest]] | None = None


_thread = _Thread()


class Guard(BaseGuard):
    """Keeps bad steps from reaching a model's weights, optimizer state and buffers.

    Args:
        policy: what to do about a bad step; by default, skip it.
        out: a folder for the incident log and the offending batches.
        on_incident: called with each `Incident`.
    """

    _framework = "torch"
    _rank = staticmethod(_ranks.rank)
    _distributed = staticmethod(_ranks.in_process_group)

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(policy, out=out, on_incident=on_incident)
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._observed = _Observed()
        self._routine: tuple[Any, Routine] | None = None
        self._inquest: Inquest | None = None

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
        inner, wrappers = _unwrap(optimizer)
        if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
            raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}")
        self._adopt(inner, _as_models(model))
        if scaler is not None:
            _scaler.install(type(scaler))
        if not getattr(inner.step, "_nanguard", False):
            inner.step = _guarded(inner)
            for wrapper in wrappers:
                _internals.rebind_step(wrapper, inner)
        return optimizer

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside `torch.compile`, so that a bad one is explained.

        The step is then run a second time, as far as its update, to trace it. Pass the batch as
        an argument. `Policy(replay=False)` turns that off.
        """
        if not callable(step):
            raise TypeError(f"watch needs a function to wrap, not {type(step).__name__}")
        routine: Routine | None = None
        is_method = inspect.isfunction(step) and step.__code__.co_varnames[:1] == ("self",)

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal routine
            if _thread.waiting is not None or replaying():
                return step(*args, **kwargs)
            owner = args[0] if is_method and args else None
            if routine is None or routine.owner is not owner:
                routine = Routine(step, owner)  # Only now are all the names bound that it uses.
                if not (self._monitors or self._session):
                    logging.getLogger("nanguard").warning(_NOTHING_PROTECTED)
            take_up_edits()
            return _run_watched(Call(step, routine, args, kwargs), step, args, kwargs)

        return watched

    def observe(self, loss: Loss) -> Loss:
        """Shows the guard the loss of the coming update, and returns it.

        The guard sees by itself what `backward` is called on. This is for other losses, as when
        gradients come from `torch.autograd.grad`.
        """
        if isinstance(loss, torch.Tensor):
            with tracer.paused():
                value = _intake.scalar(loss if loss.is_floating_point() else loss.float())
        elif hasattr(loss, "__float__"):
            value = float(loss)
        else:
            raise TypeError(f"the loss must be a tensor or a number, not {type(loss).__name__}")
        if not replaying():
            self._observed.add(value)
        return loss

    def _adopt(self, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]) -> None:
        """Gives the optimizer a gate, in place of any other guard's."""
        _intake.install()
        _scaler.install(torch.amp.GradScaler)
        gate = gate_of(optimizer)
        if gate is not None and gate.guard is self:
            if models and list(map(id, models)) != list(map(id, gate.parameters.models)):
                gate.attach(optimizer, models)
            return
        if gate is not None:
            gate.close(optimizer)
            models = models or gate.parameters.models
        if self._session is None:
            tracer.reset()  # What an earlier run left armed is not for this one.
        gate = Gate(self, optimizer, models)
        self._gates.add(gate)
        if self._tracing(gate.monitor.step):
            tracer.enrol(gate)

    def _release(self, optimizer: torch.optim.Optimizer) -> None:
        """Stops guarding the optimizer, and leaves it out of `state_dict`."""
        gate = gate_of(optimizer)
        if gate is not None and gate.guard is self:
            gate.close(optimizer)
            self._drop_monitor(gate.monitor)

    def _offer(
        self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """For trainers: the coming forward and backward pass can be replayed by this call."""
        if not replaying():
            take_up_edits()
            _replay.thread.call = Call(step, self._routine_of(step), args, kwargs)

    def _call_of(self, closure: Callable[[], Any]) -> Call | None:
        return Call(closure, self._routine_of(closure), (), {}) if self._policy.replay else None

    def _routine_of(self, step: Callable[..., Any]) -> Routine:
        code = getattr(step, "__code__", type(step))  # A closure is often made anew for each step.
        if self._routine is None or self._routine[0] is not code:
            self._routine = code, Routine(step)
        return self._routine[1]

    def _finish(self, gate: Gate, attempt: Attempt) -> None:
        """Counts the attempt. Its incident is reported now, or once a watched step has returned."""
        attempt.conclude()
        self._conclude(gate.monitor, attempt.measurement.evidence, attempt.ruling)
        inquest = Inquest(gate, attempt, self._cases.pop()) if self._cases else None
        call = _replay.thread.call
        if _thread.waiting is None:
            _replay.thread.call = None
        elif call is not None:
            call.updates += 1
        if inquest is None:
            tracer.after_update(gate, self._tracing(gate.monitor.step))
        elif _thread.waiting is None:
            self._report(inquest)
        else:
            _thread.waiting.append((self, inquest))

    def _report(self, inquest: Inquest) -> None:
        self._cases.append(inquest.case)
        self._inquest = inquest
        try:
            with tracer.paused():
                inquest.attend()
                self._settle(trace=inquest.trace, replay=inquest.replay, batch=inquest.batch)
        except NonFiniteError:
            tracer.dismiss(inquest.gate)
            inquest.adjourn()
            raise
        finally:
            self._inquest = None
        tracer.after_update(inquest.gate, self._tracing(inquest.gate.monitor.step))

    def _explain(self, case: Case, trace: Trace | None, replay: Replay | None) -> Diagnosis | None:
        try:
            return super()._explain(case, trace, replay)
        finally:
            if self._inquest is not None:
                self._inquest.release_ranks()


class _Observed:
    """Losses for the coming update, and for any other that the same backward pass feeds."""

    def __init__(self) -> None:
        self._losses: deque[_intake.Scalar] = deque(maxlen=_MOST_LOSSES)
        self._takers: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._taken_at = 0

    def add(self, loss: _intake.Scalar) -> None:
        if self._takers:
            self._clear()
        self._losses.append(loss)

    def take(self, gate: Gate) -> list[_intake.Scalar]:
        if not self._losses:
            return []
        if self._takers and (gate in self._takers or self._taken_at != _intake.thread.passes):
            self._clear()
            return []
        self._takers.add(gate)
        self._taken_at = _intake.thread.passes
        return list(self._losses)

    def _clear(self) -> None:
        self._losses.clear()
        self._takers.clear()


def _run_watched(
    call: Call, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    waiting: list[tuple[Guard, Inquest]] = []
    _thread.waiting, _replay.thread.call = waiting, call
    passes = _intake.thread.passes
    try:
        result = step(*args, **kwargs)
    finally:
        _thread.waiting = _replay.thread.call = None
        if waiting:
            _report_all(waiting)
    if passes == _intake.thread.passes and _replay.open_loss(result) is not None:
        call.leaves_backward = True
        _replay.thread.call = call
    return result


def _report_all(waiting: Sequence[tuple[Guard, Inquest]]) -> None:
    errors = []
    for guard, inquest in waiting:
        try:
            guard._report(inquest)
        except NonFiniteError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _guarded(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """A bound method, since a scheduler made later takes its `__func__`."""
    step = optimizer.step
    if getattr(step, "__self__", None) is optimizer:
        function = step.__func__
    else:  # A scheduler made earlier has left a plain function.
        function = functools.wraps(step)(lambda _, /, *args, **kwargs: step(*args, **kwargs))
    guarded = _internals.intercept(function, guarded_step)
    vars(guarded)["_nanguard"] = True
    return types.MethodType(guarded, optimizer)


def _unwrap(optimizer: Any) -> tuple[torch.optim.Optimizer, list[Any]]:
    """accelerate and Lightning hand out stand-ins, which have no parameters of their own."""
    wrappers = []
    while "param_groups" not in getattr(optimizer, "__dict__", ()) and hasattr(
        optimizer, "optimizer"
    ):
        wrappers.append(optimizer)
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"protect needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer, wrappers


def _as_models(model: Any) -> list[torch.nn.Module]:
    if model is None:
        return []
    models = list(model) if isinstance(model, list | tuple) else [model]
    for each in models:
        if not isinstance(each, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(each).__name__}")
    return [unwrapped(each) for each in models]
