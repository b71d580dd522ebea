"""Copies many tensors beside their originals, in one launch for each device and dtype."""

from __future__ import annotations

import torch

from nanguard.backends.torch import _internals


class Copier:
    """A result of `copy` holds its values once `finish` has been called."""

    def __init__(self, device: str | None) -> None:
        self._device = device
        self._groups: dict[object, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if self._device or tensor.is_cpu or not is_plain or tensor.is_quantized:
            return tensor.to(self._device, copy=True)
        copies, sources = self._groups.setdefault((tensor.device, tensor.dtype), ([], []))
        copies.append(torch.empty_like(tensor))
        sources.append(tensor)
        return copies[-1]

    def finish(self) -> None:
        while self._groups:
            _internals.copy_all(*self._groups.popitem()[1])
