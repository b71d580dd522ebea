"""Puts back whatever a replay changes in models and optimizers."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanguard.backends.torch import _internals
from nanguard.backends.torch._moments import REPLAY
from nanguard.backends.torch._protect.parameters import Parameters, holds_data, unwrapped
from nanguard.backends.torch._protect.snapshot import Pairs, Snapshot, copies_of, load

_MODULES_OWN = frozenset(vars(nn.Module()))
_LARGEST_STATE = 2**20  # A larger attribute is a table or a data set, and no metric's state.


class ReplaySandbox:
    """It covers the optimizer's models, and any other module or optimizer that the step calls."""

    def __init__(self, parameters: Parameters) -> None:
        self.saw_update = False  # of an optimizer that no guard protects
        self._parameters = parameters
        self._undo = contextlib.ExitStack()
        self._seen: set[int] = set()
        self._modules: list[nn.Module] = []
        self._sound_buffers: list[tuple[nn.Module, str]] = []

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        with self._undo as undo:
            undo.enter_context(REPLAY.applied())
            undo.callback(register_optimizer_step_pre_hook(self._meet_optimizer).remove)
            undo.callback(_internals.set_forward_hook, "replay", None)
            _internals.allow_forward_hook()
            _internals.set_forward_hook("replay", self._meet)
            self._hold(self._parameters.tensors)
            for model in self._parameters.models:
                self._meet(model)
            try:
                yield
            except Exception:
                self._reset_sharding()
                raise

    def buffers(self) -> Iterator[torch.Tensor]:
        """Those that were finite when the replay began."""
        for module, key in self._sound_buffers:
            if (tensor := _internals.own_buffers(module).get(key)) is not None:
                yield tensor

    def _meet(self, root: nn.Module, args: Any = None) -> None:
        if id(root) in self._seen:
            return
        self._seen.add(id(root))
        known = set(map(id, self._modules))
        with _internals.unrecorded():
            # A wrapper's attributes are its own affair: DDP's follow the state of its reducer.
            for module in root.modules():
                if id(module) not in known and unwrapped(module) is module:
                    self._keep(module)

    def _keep(self, module: nn.Module) -> None:
        self._seen.add(id(module))
        self._modules.append(module)
        keep_attributes(module, self._undo)
        if isinstance(module, torch.jit.ScriptModule):
            buffers = dict(module.named_buffers(recurse=False))
        else:
            buffers = dict(_internals.own_buffers(module))
            self._undo.callback(_refill, _internals.own_buffers(module), buffers)
        self._hold([*module.parameters(recurse=False), *buffers.values()])
        for key, tensor in buffers.items():
            if tensor is not None and _is_writable(tensor) and tensor.isfinite().all():
                self._sound_buffers.append((module, key))

    def _meet_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self.saw_update = True
        parameters = Parameters(())
        parameters.follow(optimizer)
        with _internals.unrecorded():
            self._undo.callback(Snapshot(optimizer, parameters, "cpu").restore, optimizer)

    def _hold(self, tensors: Iterable[torch.Tensor | None]) -> None:
        values: list[Any] = []
        for tensor in tensors:
            if tensor is None or id(tensor) in self._seen or not holds_data(tensor):
                continue
            self._seen.add(id(tensor))
            if _is_writable(tensor):
                values += copies_of([tensor], "cpu")
            if tensor.is_leaf and not tensor.is_inference():
                self._undo.callback(tensor.requires_grad_, tensor.requires_grad)
                self._undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
        self._undo.callback(load, values)

    def _reset_sharding(self) -> None:
        """FSDP cannot go on from a pass that was cut short. Only its root takes the call."""
        for module in self._modules:
            if hasattr(type(module), "reset_iter_state"):
                with contextlib.suppress(RuntimeError):
                    module.reset_iter_state()


def keep_attributes(owner: Any, undo: contextlib.ExitStack) -> None:
    """Has `undo` put back an object's Python attributes: counters, lists of outputs, metrics."""
    attributes = vars(owner)
    undo.callback(_refill, attributes, dict(attributes))
    for name, value in attributes.items():
        if name in _MODULES_OWN:
            continue
        for each in (value, *(value.values() if isinstance(value, dict) else ())):
            if isinstance(each, list | dict | deque):
                undo.callback(_refill, each, copy.copy(each))
            elif type(each) is torch.Tensor and _is_small_state(each):
                with _internals.unrecorded():
                    undo.callback(_reload, copies_of([each]), _internals.version(each))


def _refill(container: Any, contents: Any) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(contents))):
        return  # Some containers are read-only, and other threads may be reading this one.
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _reload(pairs: Pairs, version: int) -> None:
    if _internals.version(pairs[0][0]) != version:
        with _internals.unrecorded():
            load(pairs)


def _is_small_state(tensor: torch.Tensor) -> bool:
    return _is_writable(tensor) and not tensor.requires_grad and tensor.numel() <= _LARGEST_STATE


def _is_writable(tensor: torch.Tensor) -> bool:
    if not holds_data(tensor) or tensor.layout != torch.strided or tensor.is_inference():
        return False
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return not any(size > 1 and step == 0 for size, step in steps)  # as in an expanded view
