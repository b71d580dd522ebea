"""Keeps the replay of a trainer's step from leaving a mark on what the guard does not know of."""

from __future__ import annotations

import contextlib
import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nanguard.backends.torch._internals import unrecorded
from nanguard.backends.torch._parameters import holds_data

# A larger tensor is a table or a data set, and no metric's state.
_LARGEST_COPY = 2**20
_MODULES_OWN = frozenset(vars(torch.nn.Module()))


class Rerun:
    """Calls `run`. The guard reads `written`, the user's method, to tell what a step draws on."""

    def __init__(self, run: Callable[..., Any], written: Callable[..., Any]) -> None:
        self._run = run
        self.__wrapped__ = getattr(written, "__func__", written)
        self.__self__ = getattr(written, "__self__", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


@contextlib.contextmanager
def attributes_kept(model: torch.nn.Module, *others: Any) -> Iterator[None]:
    """Undoes what a step does to Python attributes: counters, lists of outputs, metrics."""
    with contextlib.ExitStack() as undo:
        with unrecorded():
            for owner in (*model.modules(), *others):
                _keep(owner, undo)
        for parameter in model.parameters():  # Lightning toggles these for each optimizer
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        yield


def _keep(owner: Any, undo: contextlib.ExitStack) -> None:
    attributes = vars(owner)
    undo.callback(_refill, attributes, dict(attributes))
    for name, value in attributes.items():
        if name in _MODULES_OWN:
            continue
        for each in (value, *(value.values() if isinstance(value, dict) else ())):
            if isinstance(each, list | dict | deque):
                undo.callback(_refill, each, copy.copy(each))
            elif type(each) is torch.Tensor and _is_small_state(each):
                undo.callback(_reload, each, each.clone(), each._version)


def _is_small_state(tensor: torch.Tensor) -> bool:
    plain = holds_data(tensor) and not (tensor.requires_grad or tensor.is_inference())
    return plain and tensor.numel() <= _LARGEST_COPY


def _refill(container: Any, contents: Iterable[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, _items(contents))):
        return  # Some containers are read-only, and other threads may be reading this one.
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)


def _items(container: Any) -> Iterable[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else container


def _reload(tensor: torch.Tensor, values: torch.Tensor, version: int) -> None:
    if tensor._version != version:
        with unrecorded():
            tensor.copy_(values)


@contextlib.contextmanager
def on_this_rank(wrapper: Any) -> Iterator[None]:
    """Keeps DDP from talking to other ranks, which may be replaying other micro-batches."""
    if not isinstance(wrapper, DistributedDataParallel):
        yield
        return
    broadcasting, wrapper.require_forward_param_sync = wrapper.require_forward_param_sync, False
    try:
        with wrapper.no_sync():
            yield
    finally:
        wrapper.require_forward_param_sync = broadcasting


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a logging method."""
