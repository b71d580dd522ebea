"""Runs a bad step again under the recorder, and leaves no mark on the run."""

from __future__ import annotations

import contextlib
import copy
import threading
import types
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._parameters import Parameters
from nanguard.backends.torch._scene import Scene
from nanguard.backends.torch._snapshot import Pairs, load
from nanguard.backends.torch._tracing import new_recorder, tracer
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.losses import find_loss
from nanguard.guard.reachable import ReachableNames
from nanguard.guard.sandbox import ReplayEnd, StepInfo, replay_sandbox
from nanguard.reporting.failures import WarnOnError

_AFTER_UPDATES = "which came after the step's other updates"


class _Thread(threading.local):
    call: Call | None = None  # that is running, or that a trainer is about to run
    updates_to_pass = 0  # before the replay ends


thread = _Thread()


class Routine:
    """What is known of a step function from its code."""

    def __init__(self, step: Callable[..., Any], owner: Any = None) -> None:
        """`owner` is the `self` of a method that was decorated in its class."""
        self.owner = owner
        step = step if owner is None else types.MethodType(step, owner)
        self.habits = StepInfo(step)
        self.generators = [
            each for each in ReachableNames(step).values() if type(each) is torch.Generator
        ]
        # If the step names no generator of Python's or NumPy's, one empty state serves all calls.
        state = self.habits.random_state((), {})
        self.fixed_state = None if state.generators else state


class Call:
    """One call of a step function, with what it takes to make the same call again."""

    def __init__(
        self,
        step: Callable[..., Any],
        routine: Routine,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.updates = 0  # attempted during the call
        self.leaves_backward = False  # to its caller, to whom it returns the loss
        self._step = step
        self._routine = routine
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._generators += routine.generators
        self._args = tuple(map(self._take, args)) if args else ()
        self._kwargs = {key: self._take(value) for key, value in kwargs.items()} if kwargs else {}
        self._torch_state = list(map(torch.Generator.get_state, self._generators))
        only_tensors = len(self._versions) == len(args) + len(kwargs)
        fixed = routine.fixed_state if only_tensors else None
        self._other_state = fixed or routine.habits.random_state(args, kwargs)
        self._autocast = _autocast_state() if _internals.any_autocast() else []

    def _take(self, argument: Any) -> Any:
        if type(argument) is torch.Tensor:
            self._versions.append((argument, _internals.version(argument)))
        elif type(argument) is torch.Generator:
            self._generators.append(argument)
        else:
            return _shallow(argument)
        return argument

    @property
    def batch(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._args, self._kwargs

    @property
    def replayable(self) -> bool:
        return not self._routine.habits.draws_data(*self.batch)

    @property
    def inexact(self) -> str | None:
        if any(_internals.version(tensor) != version for tensor, version in self._versions):
            return "whose batch the step had already changed in place"
        return _AFTER_UPDATES if self.updates > 1 else None

    def repeat(self, announce: Callable[..., None]) -> None:
        args, kwargs = _private_copy(self.batch)
        announce(args, kwargs)
        with contextlib.ExitStack() as stack:
            for generator, state in zip(self._generators, self._torch_state, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for kind, dtype in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype))
            with replay_sandbox(self._other_state), torch.enable_grad():
                result = self._step(*args, **kwargs)
                if self.leaves_backward and (loss := open_loss(result)) is not None:
                    loss.sum().backward()


def open_loss(result: Any) -> torch.Tensor | None:
    """The loss in what a step returned, if it can be differentiated."""
    loss = find_loss(result)
    return loss if isinstance(loss, torch.Tensor) and loss.requires_grad else None


def _autocast_state() -> list[tuple[str, torch.dtype]]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]


def reach_update(closure: Callable[[], Any] | None) -> Any:
    """Takes the place of a protected update during a replay."""
    loss = None if closure is None else closure()
    thread.updates_to_pass -= 1
    if thread.updates_to_pass < 0:
        raise ReplayEnd
    return loss


def replay(
    calls: Sequence[Call], update: int, parameters: Parameters, stage: Pairs, shield: WarnOnError
) -> Trace | None:
    """Traces `calls`, as far as the last one's update number `update`.

    `stage` holds what tensors held during the bad step, where they have changed since.
    """
    tracer.stop()
    recorder = new_recorder(parameters.models, shield)
    scene = Scene(parameters)
    with scene.preserved():
        load(stage)
        with recorder or contextlib.nullcontext():
            for call in calls:
                thread.updates_to_pass = update if call is calls[-1] else call.updates
                call.repeat(recorder.inputs if recorder else lambda *_: None)
        if recorder is None:
            return None
        if all(value.marks is None for _, value in recorder.trace.targets):
            for gradient in parameters.gradients()[1]:  # The step may spoil them after `backward`.
                recorder.target(Role.GRADIENT, gradient)
        for buffer in scene.buffers():
            recorder.target(Role.BUFFER, buffer)
    doubts = [recorder.trace.inexact, *(call.inexact for call in calls)]
    doubts.append(_AFTER_UPDATES if scene.saw_update else None)
    recorder.trace.inexact = next(filter(None, doubts), None)
    return recorder.trace


def _shallow(argument: Any) -> Any:
    """Steps often take their labels out of the batch, with `pop`."""
    return copy.copy(argument) if isinstance(argument, dict | list | UserDict) else argument


def _private_copy(node: Any) -> Any:
    """The step may change its arguments in place, or differentiate through them."""
    if type(node) is torch.Tensor:
        return node.detach().clone().requires_grad_(node.requires_grad)
    if type(node) in (list, tuple):
        return type(node)(map(_private_copy, node))
    if isinstance(node, tuple) and hasattr(node, "_make"):
        return node._make(map(_private_copy, node))
    if type(node) is dict:
        return {key: _private_copy(value) for key, value in node.items()}
    return _shallow(node)
