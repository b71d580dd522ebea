"""Clipping that neither overflows nor spreads a NaN, and the guard's own edits of gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.parameters import local
from nanguard.backends.torch._protect.ranks import ranks_sharing
from nanguard.backends.torch._thread import Clipping, thread
from nanguard.core.rules import check_max_norm
from nanguard.core.stats import ScanResult
from nanguard.core.tree import flatten
from nanguard.guard.step import replaying

# Down to here, a factor keeps its full precision in the float32 that kernels multiply by.
_SMALLEST_FACTOR = 1e-30
_MOST_KEPT = 8
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_CPU = torch.device("cpu")


def clip_by_global_norm(grads: Any, max_norm: float) -> tuple[Any, torch.Tensor]:
    """Scales gradients in place, so that their joint L2 norm is at most `max_norm`.

    `grads` is a tensor or a tree of them. A parameter, or a model, stands for its gradients.
    Returns `grads` and the norm from before, as a float64 tensor. The norm covers the finite
    elements and cannot overflow; a NaN or Inf stays where it is, for the guard to find.
    """
    check_max_norm(max_norm)
    grads = list(grads) if isinstance(grads, Iterator) else grads
    return grads, explain.call_paused(_clip, _gradients_in(grads), max_norm)


def _clip(found: dict[int, torch.Tensor], max_norm: float) -> torch.Tensor:
    tensors = list(found.values())
    scan = scan_later([""] * len(tensors), tensors)
    if not replaying():
        thread.clips += 1
        thread.recent_clips = [*thread.recent_clips[1 - _MOST_KEPT :], Clipping(list(found), scan)]
    ranks = None if _PLAIN.issuperset(map(type, tensors)) else ranks_sharing(tensors)
    if ranks is not None:
        own = collect([scan])[0][0].norm
        total = ranks.total_norm([row[0] for row in ranks.gather([own])])
    elif isinstance(scan, ScanResult):
        total = scan.norm
    else:
        norm = scan.norm
        _multiply_on_device(tensors, (max_norm / norm).clamp(max=1.0))
        return norm
    if total > max_norm:
        multiply(tensors, float(max_norm) / total)
    return torch.scalar_tensor(total, dtype=torch.float64, device=_CPU)


def multiply(tensors: Sequence[torch.Tensor], factor: float) -> None:
    """Even a tiny factor must not round to 0, which would turn an Inf into NaN."""
    values = [each if _is_simple(each) else _stored(each) for each in tensors]
    while 0 < factor < _SMALLEST_FACTOR:
        multiply(values, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    # Converting the factor takes longer than a small product. It must not be rounded to 16 bits.
    single = torch.scalar_tensor(factor, dtype=torch.float32, device=_CPU)
    for each in values:
        each.mul_(single if each.dtype is torch.float32 else factor)


def zero_bad_elements(tensors: Sequence[torch.Tensor], limit: float) -> None:
    for tensor in tensors:
        if tensor.is_sparse:
            tensor.copy_(tensor.coalesce())  # Duplicates may overflow only in their sum.
        values = _stored(tensor)
        largest = min(limit, torch.finfo(values.dtype).max)
        values.masked_fill_(~(values.abs() <= largest), 0)


def _multiply_on_device(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for values in map(_stored, tensors):
        groups.setdefault((values.device, values.dtype), []).append(values)
    for (device, dtype), group in groups.items():
        if dtype == torch.float16:  # The factor is rounded to the gradients' dtype.
            root = factor.sqrt().to(device)
            _internals.multiply_all(group, root)
            _internals.multiply_all(group, root)
        else:
            _internals.multiply_all(group, factor.to(device))


def _gradients_in(tree: Any) -> dict[int, torch.Tensor]:
    """By id, so that a tied weight counts once."""
    if type(tree) is list and _PLAIN.issuperset(map(type, tree)):
        leaves = tree
    else:
        leaves = list(tree.parameters()) if isinstance(tree, torch.nn.Module) else flatten(tree)[1]
    found = {}
    for leaf in leaves:
        gradient = leaf.grad if type(leaf) is torch.nn.Parameter else _gradient_of(leaf)
        if gradient is not None:
            found[id(gradient)] = gradient
    return found


def _gradient_of(leaf: Any) -> torch.Tensor | None:
    if not isinstance(leaf, torch.Tensor):
        raise TypeError(f"grads must hold torch tensors, not {type(leaf).__name__}")
    is_weight = (leaf.requires_grad and leaf.is_leaf) or isinstance(leaf, torch.nn.Parameter)
    return leaf.grad if is_weight else leaf


def _is_simple(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and not tensor.requires_grad and not tensor.is_sparse


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    values = local(tensor)
    if values.is_sparse:
        return _internals.sparse_values(values)
    return values if values.layout == torch.strided else values.values()
