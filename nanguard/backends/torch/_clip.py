"""Clipping that neither overflows nor spreads a NaN, and the guard's own edits of gradients."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import Scan, scan_later
from nanguard.backends.torch._arrays.device import Detail
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.parameters import local
from nanguard.backends.torch._protect.ranks import (
    Ranks,
    in_process_group,
    ranks_sharing,
    ranks_sharing_flat,
)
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
    elements and cannot overflow; a NaN or Inf stays where it is, for the guard to find. On a
    device without nanguard's kernel, it leaves out the whole of a tensor that holds one.
    """
    check_max_norm(max_norm)
    grads = list(grads) if isinstance(grads, Iterator) else grads
    leaves = _leaves_of(grads)
    return grads, explain.call_paused(_clip, leaves, max_norm)


def _clip(leaves: list[Any], max_norm: float) -> torch.Tensor:
    tensors = _gradients_of(leaves)
    scan = scan_later([""] * len(tensors), tensors, Detail.NORM)
    if not replaying():
        thread.clips += 1
        clipping = Clipping(list(map(weakref.ref, tensors)), scan)
        thread.recent_clips = [*thread.recent_clips[1 - _MOST_KEPT :], clipping]
    ranks = (ranks_sharing(leaves) or ranks_sharing_flat(leaves)) if in_process_group() else None
    norm = scan.norm if ranks is None else _norm_of_all_shards(scan, ranks)
    if isinstance(norm, torch.Tensor):
        _multiply_on_device(tensors, torch.div(float(max_norm), norm).clamp(max=1.0))
        return norm
    if norm > max_norm:
        multiply(tensors, float(max_norm) / norm)
    return torch.scalar_tensor(norm, dtype=torch.float64, device=_CPU)


def _norm_of_all_shards(scan: Scan, ranks: Ranks) -> torch.Tensor | float:
    if isinstance(scan, ScanResult):
        return ranks.total_norm([row[0] for row in ranks.gather([scan.norm])])
    norms = ranks.gather_tensor(scan.norm.reshape(1))
    total = torch.linalg.vector_norm(norms)
    return total if ranks.replicas == 1 else total / ranks.replicas**0.5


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
        # Given a factor of another dtype, each tensor would get a kernel of its own. Rounded to
        # float16 it may be 0, and to bfloat16 up to 0.4% off, as it is in `clip_grad_norm_`.
        if dtype == torch.float16:
            root = factor.sqrt().to(device, dtype)
            _internals.multiply_all(group, root)
            _internals.multiply_all(group, root)
        else:
            _internals.multiply_all(group, factor.to(device, dtype))


def _leaves_of(tree: Any) -> list[Any]:
    if type(tree) is list and _PLAIN.issuperset(map(type, tree)):
        return tree
    return list(tree.parameters() if isinstance(tree, torch.nn.Module) else flatten(tree)[1])


def _gradients_of(leaves: list[Any]) -> list[torch.Tensor]:
    """A tied weight counts once."""
    found = {}
    for leaf in leaves:
        gradient = leaf.grad if type(leaf) is torch.nn.Parameter else _gradient_of(leaf)
        if gradient is not None:
            found[id(gradient)] = gradient
    return list(found.values())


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
