"""The tensors that one optimizer trains, with the names that their model gives them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.values import FORMATS

Named = tuple[Sequence[str], Sequence[torch.Tensor]]


class Parameters:
    def __init__(self, models: Iterable[nn.Module]) -> None:
        self.models = list(models)
        self.tensors: list[torch.Tensor] = []
        self.names: list[str] = []
        self.excused: set[str] = set()  # They held NaN from the start, and it reached nothing.

    def follow(self, optimizer: torch.optim.Optimizer) -> None:
        """Takes up what the optimizer holds now."""
        tensors: list[torch.Tensor] = []
        for group in optimizer.param_groups:
            tensors += group["params"]
        if len(tensors) == len(self.tensors) and all(map(operator.is_, tensors, self.tensors)):
            return
        known = {id(each): name for name, each in self._of_models()}
        self.tensors = tensors
        self.names = [known.get(id(each), fallback) for fallback, each in _by_group(optimizer)]

    def gradients(self) -> Named:
        found = [grad for each in self.tensors if (grad := each.grad) is not None]
        if len(found) == len(self.names) or not found:
            return self.names if found else [], found
        named = zip(self.names, self.tensors, strict=True)
        return [name for name, each in named if each.grad is not None], found

    def weights(self) -> Named:
        """The optimizer's, and the rest of the model's: a frozen NaN can be just as deadly."""
        named = [*self._of_models(), *zip(self.names, self.tensors, strict=True)]
        unique = {id(each): (name, each) for name, each in named if holds_floats(each)}
        named = [(n, t) for n, t in unique.values() if n not in self.excused or _has_gradient(t)]
        return [name for name, _ in named], [each for _, each in named]

    def without_gradients(self) -> set[str]:
        return {name for name, each in zip(*self.weights(), strict=True) if not _has_gradient(each)}

    def _of_models(self) -> Iterator[tuple[str, torch.Tensor]]:
        for model in self.models:
            for name, parameter in model.named_parameters():
                yield plain_name(name), parameter


def _has_gradient(tensor: torch.Tensor) -> bool:
    return not tensor.is_leaf or tensor.grad is not None


def _by_group(optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for number, group in enumerate(optimizer.param_groups):
        names = group.get("param_names", ())
        for index, tensor in enumerate(group["params"]):
            yield names[index] if index < len(names) else f"group{number}.{index}", tensor


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_fsdp_wrapped_module.", "")


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, inside the wrappers for compiling and data parallelism."""
    inner = _internals.uncompiled(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) or _is_engine(
        inner
    ):
        inner = inner.module
    return model if inner is model else unwrapped(inner)


def _is_engine(model: nn.Module) -> bool:
    return any(each.__name__ == "DeepSpeedEngine" for each in type(model).__mro__)


def inner_optimizer(optimizer: Any) -> tuple[torch.optim.Optimizer, list[Any]]:
    """The real optimizer, and the stand-ins that accelerate or Lightning have put around it."""
    wrappers = []
    while "param_groups" not in getattr(optimizer, "__dict__", ()) and hasattr(
        optimizer, "optimizer"
    ):
        wrappers.append(optimizer)
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"protect needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
    return optimizer, wrappers


def holds_data(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_quantized:
        return False
    # Sharding engines free the storage of weights that they are not using.
    plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    if plain and tensor.is_nested:  # It has no shape, so it cannot be copied and compared.
        return False
    return not (plain and tensor.numel() and not tensor.untyped_storage().nbytes())


def holds_floats(tensor: torch.Tensor) -> bool:
    is_inexact = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    return is_inexact and holds_data(tensor) and is_readable(tensor)


def is_readable(tensor: torch.Tensor) -> bool:
    """False for packed floats, and for a wrapper that does not tell what it holds."""
    kind: Any = type(tensor)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return hasattr(kind, "__tensor_flatten__") or hasattr(kind, "to_local")
    return not tensor.dtype.is_floating_point or FORMATS[tensor.dtype] is not None


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of the tensor, to read and write behind autograd's back."""
    data = tensor.data
    return data.to_local() if hasattr(data, "to_local") else data


def nodes_of(roots: Iterable[torch.Tensor]) -> Iterator[Any]:
    """Those of autograd's graph that a backward pass from `roots` runs."""
    pending, seen = [root.grad_fn for root in roots], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            yield node


def leaves_of(roots: Iterable[torch.Tensor], kind: type = torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors of this class that a backward pass from `roots` will give gradients to."""
    leaves = (getattr(node, "variable", None) for node in nodes_of(roots))
    return (each for each in leaves if isinstance(each, kind))
