"""Finds the model of an optimizer that nobody has introduced, for `nanguard.install`."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._protect.parameters import unwrapped
from nanguard.backends.torch._protect.side_state import statistics

# Each module and the thread that made it. By id, since a module may define `==`.
_modules: dict[int, tuple[weakref.ref[nn.Module], int]] = {}


def register(module: nn.Module) -> None:
    key, forget = id(module), _modules.pop
    _modules[key] = weakref.ref(module, lambda _: forget(key, None)), threading.get_ident()
    statistics.register(module)


def models_of(optimizer: torch.optim.Optimizer) -> list[nn.Module]:
    return models_around(each for group in optimizer.param_groups for each in group["params"])


def models_around(parameters: Iterable[torch.Tensor]) -> list[nn.Module]:
    """The outermost modules that hold the parameters, and those that no optimizer could train.

    The second kind, such as a frozen backbone, may still have buffers that a batch can spoil.
    Other threads may be building modules meanwhile, so each table is copied before it is read.
    """
    ours, here = set(map(id, parameters)), threading.get_ident()
    modules = [(reference(), maker) for reference, maker in _modules.copy().values()]
    built = [
        (each, maker) for each, maker in modules if each is not None and _internals.is_built(each)
    ]
    inner = {id(child) for each, _ in built for child in _internals.own_parts(each)[1]}
    roots = {id(unwrapped(m)): (unwrapped(m), maker) for m, maker in built if id(m) not in inner}
    owners, bystanders = [], []
    for root, maker in roots.values():
        held, has_buffers = _contents(root)
        if not ours.isdisjoint(map(id, held)):
            owners.append(root)
        elif has_buffers and maker == here and not any(each.requires_grad for each in held):
            bystanders.append(root)
    return owners + bystanders


def _contents(root: nn.Module) -> tuple[list[torch.Tensor], bool]:
    """All its parameters, and whether it has buffers."""
    found, has_buffers, waiting, seen = [], False, [root], set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen and _internals.is_built(module):
            seen.add(id(module))
            parameters, children = _internals.own_parts(module)
            found += [each for each in parameters if each is not None]
            has_buffers = has_buffers or bool(_internals.own_buffers(module))
            waiting += children
    return found, has_buffers
