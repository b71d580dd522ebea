"""Tells weights that are being trained from other tensors that get gradients.

A saliency map, a Fisher matrix or an unused backbone also has gradients. Only a tensor whose
values change from one backward pass to another is being trained.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._internals import is_stand_in
from nanguard.backends.torch._protect.optimizer import everyone
from nanguard.backends.torch._protect.parameters import holds_floats
from nanguard.backends.torch._thread import thread
from nanguard.core.stats import Stats

_SAMPLE, _SIGMAS = 4096, 5


@dataclass(slots=True)
class _Candidate:
    tensor: weakref.ref[torch.Tensor]
    values: Stats
    first_pass: int
    last_pass: int
    beside_optimizer: bool  # the pass also fed one
    updates: int  # by optimizers, so far
    unfed_updates: int
    # Some of the values and gradients at its last pass, unless it is a `Parameter`.
    sample: tuple[torch.Tensor, torch.Tensor] | None = None


class Candidates:
    def __init__(self) -> None:
        self._seen: dict[int, _Candidate] = {}

    def __bool__(self) -> bool:
        return bool(self._seen)

    def clear(self) -> None:
        self._seen.clear()

    def add(
        self,
        tensors: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor],
        number: int,
        beside_optimizer: bool,
    ) -> None:
        """Takes the tensors that pass `number` has differentiated, and that nothing guards."""
        new = [each for each in tensors if self._of(each) is None]
        for tensor, values in zip(new, _values(new), strict=True):
            counts = thread.updates, thread.unfed_updates
            seen = _Candidate(
                weakref.ref(tensor), values, number, number, beside_optimizer, *counts
            )
            self._seen[id(tensor)] = seen
        for tensor, gradient in zip(tensors, gradients, strict=True):
            seen = self._seen[id(tensor)]
            seen.last_pass = number
            if not isinstance(tensor, nn.Parameter) and gradient.layout == torch.strided:
                seen.sample = sample(tensor), sample(gradient)

    def take_trained(self) -> tuple[list[torch.Tensor], int]:
        """Those that are being trained, and their first pass. Call it before a backward pass."""
        pairs = [(t, each) for each in self._seen.values() if (t := each.tensor()) is not None]
        # An optimizer that no pass feeds trains copies of them, as in mixed precision or ZeRO.
        pairs = [(t, each) for t, each in pairs if each.unfed_updates == thread.unfed_updates]
        self._seen = {id(tensor): each for tensor, each in pairs}
        pairs = [pair for pair in pairs if _may_be_trained(*pair)]
        now = _values([tensor for tensor, _ in pairs])
        changed = [
            pair for pair, values in zip(pairs, now, strict=True) if values != pair[1].values
        ]
        # Some of a model's weights have no gradient at first, as behind a layer of zeros.
        kinds = {_kind(*pair) for pair in changed if _follows_gradient(*pair)}
        trained = [tensor for tensor, each in pairs if _kind(tensor, each) in kinds]
        if not trained or not (trained := unowned(trained)):
            return [], 0
        return trained, min(self._seen.pop(id(each)).first_pass for each in trained)

    def are_new(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(self._of(each) is None for each in tensors)

    def _of(self, tensor: torch.Tensor) -> _Candidate | None:
        seen = self._seen.get(id(tensor))
        return seen if seen is not None and seen.tensor() is tensor else None


def unowned(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that no optimizer holds, and that can be guarded."""
    # Some scripts make an optimizer only for its `zero_grad`.
    used = (each for each in everyone() if each.tracker.step or not each.backward.has_discarded)
    optimizers = [each for peer in used if (each := peer.optimizer()) is not None]
    owned = {id(t) for each in optimizers for group in each.param_groups for t in group["params"]}
    found = [each for each in tensors if id(each) not in owned]
    if any(hasattr(each, "ds_id") for each in found):
        return []
    return [each for each in found if _is_ordinary(each)]


def has_unknown_optimizer() -> bool:
    """Whether an object exists that looks like an optimizer and is none of PyTorch's."""
    known = (torch.optim.Optimizer, nn.Module)
    for kind in set(map(type, gc.get_objects())):
        names = {name for base in kind.__mro__ for name in vars(base)}
        if names >= {"step", "zero_grad"} and not issubclass(kind, known):
            return True
    return False


def may_be_scaled(tensors: Iterable[torch.Tensor]) -> bool:
    """With float16 weights a script may scale its loss, and must see an overflow to back off."""
    return any(each.dtype is torch.float16 for each in tensors)


def are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return scan_tensors([""] * len(tensors), tensors).finite


def _is_ordinary(tensor: torch.Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or hasattr(tensor, "to_local"))
    return dense and holds_floats(tensor) and tensor.numel() > 0 and not is_stand_in(tensor)


def _may_be_trained(tensor: torch.Tensor, seen: _Candidate) -> bool:
    if seen.beside_optimizer and tensor.grad is not None and bool(tensor.grad.any()):
        return False  # An averaged teacher changes too, but nobody clears its gradients.
    if isinstance(tensor, nn.Parameter) or seen.updates != thread.updates:
        return True
    # An adversarial perturbation is optimised too, but lasts only for one batch.
    return not (seen.beside_optimizer or any(each.tracker.step for each in everyone()))


def _follows_gradient(tensor: torch.Tensor, seen: _Candidate) -> bool:
    """An input that is refilled for each saliency map changes too, but in no such direction."""
    if seen.sample is None:
        return True
    (before, gradient), now = seen.sample, sample(tensor)
    if not gradient.isfinite().all() and before.isfinite().all() and not now.isfinite().all():
        return True
    cosine = torch.cosine_similarity(
        *(each.nan_to_num(0, 0, 0) for each in (now - before, gradient)), 0, 1e-30
    )
    return abs(cosine.item()) > min(0.5, _SIGMAS / len(now) ** 0.5)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE + 1].cpu()
    return (
        torch.view_as_real(values.resolve_conj()).flatten() if values.is_complex() else values
    ).to(torch.float64, copy=True)


def _kind(tensor: torch.Tensor, seen: _Candidate) -> object:
    return seen.last_pass, isinstance(tensor, nn.Parameter)


def _values(tensors: Sequence[torch.Tensor]) -> list[Stats]:
    """Not their versions, which an update through `.data` leaves alone."""
    return [stats for _, stats in scan_tensors([""] * len(tensors), tensors).items()]
