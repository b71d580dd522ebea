"""Puts back what a replay changes in models and optimizers, beside the contents of tensors."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.replay.screen import Screen
from nanguard.backends.torch._internals import tracing as internals
from nanguard.backends.torch._internals.flight import hooks_of
from nanguard.backends.torch._moments import REPLAY
from nanguard.backends.torch._protect.parameters import (
    Parameters,
    holds_data,
    holds_floats,
    unwrapped,
)
from nanguard.backends.torch._protect.snapshot import Snapshot
from nanguard.core.scan import measure
from nanguard.guard.replay.effects import StepEffects
from nanguard.guard.replay.sandbox import RandomState, generators_below
from nanguard.guard.step import replaying

_MODULES_OWN = frozenset(vars(nn.Module()))
_LARGEST_ARRAY = 1 << 20  # bytes of a NumPy array that may hold counters or statistics


class ReplaySandbox:
    """`together`: the model is sharded, and its engine's own state must be left as it goes."""

    def __init__(self, screen: Screen, together: bool) -> None:
        self._together = together
        self.saw_update = False  # of an optimizer that no guard protects
        self._screen = screen
        self._undo = contextlib.ExitStack()
        self._seen: set[int] = set()
        self._modules: list[nn.Module] = []
        self._sound_buffers: list[tuple[nn.Module, str]] = []

    @contextlib.contextmanager
    def preserved(self, modules: Sequence[nn.Module], functions: Sequence[Any]) -> Iterator[None]:
        """`functions` are the script's own, and may call other modules and optimizers."""
        with self._undo as undo:
            undo.callback(self._screen.undo)
            for module in modules:
                self._meet(module)
            hooks = [hook for module in self._modules for hook in hooks_of(module)]
            for hook in () if self._together else hooks:
                self._keep_object(getattr(getattr(hook, "func", hook), "__self__", None))
            weights = (it for module in self._modules for it in module.parameters(recurse=False))
            hooks += [hook for weight in weights for hook in internals.gradient_hooks(weight)]
            effects = StepEffects(len, [*functions, *self._modules, *hooks])
            undo.enter_context(effects.preserved())
            named = effects.values()
            undo.callback(RandomState(generators_below(named, torch.Generator)).restore)
            for each in named:
                if type(each) is np.ndarray and each.nbytes <= _LARGEST_ARRAY:
                    undo.callback(_refill_array, each, each.copy())
            if functions:
                key = f"replay.{threading.get_ident()}"
                undo.enter_context(REPLAY.applied())
                undo.callback(register_optimizer_step_pre_hook(self._meet_optimizer).remove)
                undo.callback(_internals.set_forward_hook, key, None)
                _internals.allow_forward_hook()
                _internals.set_forward_hook(key, self._before_forward)
            try:
                yield
            except BaseException:
                self._reset_sharding()
                raise

    def buffers(self) -> Iterator[torch.Tensor]:
        """Those that were finite when the replay began."""
        for module, key in self._sound_buffers:
            if (tensor := dict(_internals.own_buffers(module).items()).get(key)) is not None:
                yield tensor

    def hold(self, tensors: Iterable[torch.Tensor]) -> None:
        """Sets their gradients aside."""
        for tensor in tensors:
            if id(tensor) in self._seen or not holds_data(tensor):
                continue
            self._seen.add(id(tensor))
            if tensor.is_leaf and not tensor.is_inference():
                flag, gradient = tensor.requires_grad, tensor.grad
                self._undo.callback(_put_back, tensor, tensor.data, flag, gradient)
                tensor.grad = None
                if not self._together:  # Hooks keep per-sample gradients and counters there.
                    keep_attributes(vars(tensor), self._undo)

    def _keep_object(self, owner: Any) -> None:
        """An installed package's object that collects what passes through a module."""
        if id(owner) not in self._seen and type(getattr(owner, "__dict__", None)) is dict:
            self._seen.add(id(owner))
            keep_attributes(vars(owner), self._undo)

    def _before_forward(self, module: nn.Module, args: Any) -> None:
        # Within a transform, a module holds stand-ins for its weights and buffers.
        is_plain = not (_internals.versions.is_compiling() or _internals.inside_transform())
        if is_plain and replaying():
            self._meet(module)

    def _meet(self, root: nn.Module) -> None:
        if id(root) in self._seen:
            return
        with _internals.unrecorded():
            # A wrapper's attributes are its own affair: DDP's follow the state of its reducer.
            for module in root.modules():
                if id(module) not in self._seen and unwrapped(module) is module:
                    self._keep(module)

    def _keep(self, module: nn.Module) -> None:
        self._seen.add(id(module))
        self._modules.append(module)
        keep_attributes(vars(module), self._undo)
        if not (self._together or (package := _package_of(module)) in ("torch", "__main__")):
            for value in vars(module).values():
                if _package_of(value) == package and not isinstance(value, nn.Module):
                    self._keep_object(value)
        if isinstance(module, torch.jit.ScriptModule):
            buffers = dict(module.named_buffers(recurse=False))
        else:
            buffers = dict(_internals.own_buffers(module))
            self._undo.callback(_refill, _internals.own_buffers(module), buffers)
            for table in () if self._together else internals.tables_of_parts(module):
                self._undo.callback(_refill, table, dict(table))
        self.hold(module.parameters(recurse=False))
        for key, tensor in buffers.items():
            if tensor is not None and holds_data(tensor):
                self.hold([tensor])
                self._screen.protect(tensor)
                if holds_floats(tensor) and measure(tensor).finite:
                    self._sound_buffers.append((module, key))

    def _meet_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if replaying():
            self.saw_update = True
            parameters = Parameters(())
            parameters.follow(optimizer)
            with _internals.unrecorded():
                self._undo.callback(Snapshot(optimizer, parameters, "cpu").restore, optimizer)

    def _reset_sharding(self) -> None:
        """FSDP cannot go on from a pass that was cut short. Only its root takes the call."""
        for module in self._modules:
            if hasattr(type(module), "reset_iter_state"):
                with contextlib.suppress(RuntimeError):
                    module.reset_iter_state()


def keep_attributes(
    attributes: dict[str, Any], undo: contextlib.ExitStack, contents: bool = True
) -> None:
    """Has `undo` put back an object's counters, lists of outputs and their like."""
    undo.callback(_refill, attributes, dict(attributes))
    for name, value in attributes.items() if contents else ():
        inner = value.values() if isinstance(value, dict) else ()
        for each in () if name in _MODULES_OWN else (value, *inner):
            if isinstance(each, list | dict | deque):
                undo.callback(_refill, each, copy.copy(each))


def _package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _put_back(tensor: torch.Tensor, data: torch.Tensor, tracked: bool, gradient: Any) -> None:
    """A module may have assigned to `.data`. Sharding engines do so too, and keep their own."""
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.shape == data.shape
    if is_plain and internals.storage_id(tensor) != internals.storage_id(data):
        tensor.data = data
    tensor.requires_grad_(tracked)
    tensor.grad = gradient


def _refill(container: Any, contents: Any) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(contents))):
        return  # Some containers are read-only, and other threads may be reading this one.
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _refill_array(array: np.ndarray, values: np.ndarray) -> None:
    if array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container
