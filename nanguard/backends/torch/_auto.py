"""Guards every optimizer that an unmodified script makes, for `nanguard run`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._gate import gate_of, guarded_step
from nanguard.backends.torch._guard import Guard
from nanguard.backends.torch._parameters import unwrapped
from nanguard.core.monitor import Tracker

# By id, since a module may define `==`. Nothing else leads from an optimizer to its model.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_retired: list[Tracker] = []  # of optimizers that are gone


@functools.cache
def install() -> None:
    for name in ("__init__", "__setstate__"):  # The second makes copies and loads pickles.
        _after(nn.Module, name, _register)
        _after(torch.optim.Optimizer, name, _protect)


def _after(owner: type, name: str, action: Callable[[Any], None]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            action(self)

    setattr(owner, name, method)


def _register(module: nn.Module) -> None:
    _modules[id(module)] = module


@functools.cache
def _shared_guard() -> Guard:
    return Guard()


def _protect(optimizer: torch.optim.Optimizer) -> None:
    if gate_of(optimizer) is not None or "param_groups" not in vars(optimizer):
        return
    # On the class, as PyTorch does for its hooks. A wrapper on the instance would make a cycle,
    # and keep the state of a discarded optimizer until the garbage collector came by.
    kind = type(optimizer)
    if not getattr(vars(kind).get("step"), "_nanguard_auto", False):
        kind.step = _internals.intercept(kind.step, guarded_step)
        kind.step._nanguard_auto = True
    guard = _shared_guard()
    while _retired:
        guard._drop_monitor(_retired.pop())
    guard._adopt(optimizer, _models_of(optimizer))
    gate = gate_of(optimizer)
    assert gate is not None
    weakref.finalize(gate, _retired.append, gate.monitor).atexit = False


def _models_of(optimizer: torch.optim.Optimizer) -> list[nn.Module]:
    """The outermost modules that hold its parameters, and those that no optimizer could train.

    The second kind, such as a frozen backbone, may still have statistics that a batch can spoil.
    """
    ours = {id(each) for group in optimizer.param_groups for each in group["params"]}
    modules = [each for each in list(_modules.values()) if _internals.is_built(each)]
    children = {id(child) for module in modules for child in module.children()}
    roots = {id(m): m for m in (unwrapped(each) for each in modules if id(each) not in children)}
    owners, bystanders = [], []
    for root in roots.values():
        parameters = list(root.parameters())
        if not ours.isdisjoint(map(id, parameters)):
            owners.append(root)
        elif not any(each.requires_grad for each in parameters) and any(
            True for _ in root.buffers()
        ):
            bystanders.append(root)
    return owners + bystanders
