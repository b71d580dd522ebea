"""Keeps what it takes to call a step function again, with the same batch and random state."""

from __future__ import annotations

import contextlib
import copy
import types
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.guard.losses import find_loss
from nanguard.guard.replay.sandbox import StepInfo, replay_sandbox
from nanguard.guard.step import StepCall

AFTER_UPDATES = "which came after the step's other updates"


class StepFunction:
    """What is known of a step function from its code."""

    def __init__(self, step: Callable[..., Any], owner: Any = None) -> None:
        """`owner` is the `self` of a method that was decorated in its class."""
        self.owner = owner
        step = step if owner is None else types.MethodType(step, owner)
        self.info = StepInfo(step)
        self.generators = [
            each for each in self.info.reachable.values() if type(each) is torch.Generator
        ]
        # If the step names no generator of Python's or NumPy's, one empty state serves all calls.
        state = self.info.random_state((), {})
        self.fixed_state = None if state.generators else state


class LastStepFunction:
    """Reads a function's code once, though a closure is often made anew for each step."""

    def __init__(self) -> None:
        self._code: object = None
        self._function: StepFunction | None = None

    def read(self, step: Callable[..., Any]) -> StepFunction:
        code = getattr(step, "__code__", type(step))
        if self._function is None or self._code is not code:
            self._code, self._function = code, StepFunction(step)
        return self._function


class TorchCall(StepCall):
    """One call of a step function, with what it takes to make the same call again."""

    def __init__(
        self,
        step: Callable[..., Any],
        known: StepFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.is_running = False  # as a watched step, whose incidents wait for its end
        self.updates = 0  # attempted during the call
        self.leaves_backward = False  # to its caller, to whom it returns the loss
        super().__init__(step, args, kwargs)
        self._known = known
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._generators += known.generators
        self.args = tuple(map(self._take, args)) if args else ()
        self.kwargs = {key: self._take(value) for key, value in kwargs.items()} if kwargs else {}
        self._torch_state = list(map(torch.Generator.get_state, self._generators))
        only_tensors = len(self._versions) == len(args) + len(kwargs)
        fixed = known.fixed_state if only_tensors else None
        self._other_state = fixed or known.info.random_state(args, kwargs)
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
        return self.args, self.kwargs

    @property
    def replayable(self) -> bool:
        return not self._known.info.draws_data(*self.batch)

    @property
    def inexact(self) -> str | None:
        if any(_internals.version(tensor) != version for tensor, version in self._versions):
            return "whose batch the step had already changed in place"
        return AFTER_UPDATES if self.updates > 1 else None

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
                result = self.function(*args, **kwargs)
                if self.leaves_backward and (loss := open_loss(result)) is not None:
                    loss.sum().backward()


def open_loss(result: Any) -> torch.Tensor | None:
    """The loss in what a step returned, if it can be differentiated."""
    loss = find_loss(result)
    return loss if isinstance(loss, torch.Tensor) and loss.requires_grad else None


def _autocast_state() -> list[tuple[str, torch.dtype]]:
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]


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
