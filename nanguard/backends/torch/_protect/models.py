"""Finds the model of an optimizer that nobody has introduced, for `nanguard.install`."""

from __future__ import annotations

import weakref

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._protect.parameters import unwrapped

# By id, since a module may define `==`. Nothing else leads from an optimizer to its model.
_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def register(module: nn.Module) -> None:
    _modules[id(module)] = module


def models_of(optimizer: torch.optim.Optimizer) -> list[nn.Module]:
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
