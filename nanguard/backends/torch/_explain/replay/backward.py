"""A replay's backward pass, which reaches no hook of DDP's or of an optimizer's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.backends.torch._internals import tracing as internals
from nanguard.backends.torch._protect.parameters import nodes_of


def read_graph(roots: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], bool]:
    """The tensors that get gradients, and whether a checkpoint starts a pass of its own."""
    nodes = list(nodes_of(roots))
    leaves = [each for each in roots if each.is_leaf and each.requires_grad]
    leaves += [leaf for node in nodes if (leaf := internals.receiver(node)) is not None]
    return leaves, any("Checkpoint" in type(node).__name__ for node in nodes)


def differentiate(
    roots: Any,
    seeds: Any,
    options: dict[str, Any],
    leaves: Sequence[torch.Tensor],
    on_gradient: Callable[[torch.Tensor, torch.Tensor], None],
    keep: bool,
) -> None:
    """Unless it must `keep` them in `.grad`, each gradient is freed as soon as it has been seen."""
    if options.get("inputs") is not None:
        leaves = tensors_in(options["inputs"])
    if not leaves:
        return

    def hook_for(leaf: torch.Tensor) -> Callable[[Any], Any]:
        def hook(gradient: torch.Tensor | None) -> torch.Tensor | None:
            if gradient is None:
                return None
            on_gradient(leaf, gradient)
            if keep or gradient.layout is not torch.strided:
                return None
            with _internals.unrecorded():
                return gradient.new_zeros(()).expand_as(gradient)

        return hook

    passed = {name: options.get(name) for name in ("retain_graph", "create_graph")}
    with contextlib.ExitStack() as hooks:
        for leaf in leaves:
            hooks.callback(leaf.register_hook(hook_for(leaf)).remove)
        given = {name: value for name, value in passed.items() if value is not None}
        gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True, **given)
    with torch.no_grad():
        for leaf, gradient in zip(leaves, gradients, strict=True) if keep else ():
            if gradient is not None and leaf.is_leaf:
                leaf.grad = gradient.clone() if leaf.grad is None else leaf.grad + gradient
