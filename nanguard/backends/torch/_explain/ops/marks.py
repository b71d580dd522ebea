"""Finds a tensor's bad elements on its own device, so that little of it goes to the host."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from nanguard.core.stats import Stats
from nanguard.diagnosis.marks import NAN, NEGINF, POSINF, Marks
from nanguard.diagnosis.trace import Reader

MOST_BYTES = 32 << 20  # that one trace copies from devices
_NARROW = 64
_TESTS = ((NEGINF, torch.isneginf), (POSINF, torch.isposinf), (NAN, torch.isnan))


class DeviceReader(Reader):
    def __init__(self) -> None:
        self._left = MOST_BYTES

    def may_copy(self, size: int) -> bool:
        allowed = size <= self._left
        self._left -= size if allowed else 0
        return allowed

    def marks(self, array: Any, stats: Stats) -> Marks:
        if not _is_on_device(array) or (array.numel() <= 1024 and self.may_copy(array.nbytes)):
            return super().marks(array, stats)
        return _RowMarks(array.detach(), stats, self)

    def element(self, operand: Any, shape: tuple[int, ...], position: int) -> float:
        if _is_on_device(operand):
            index = tuple(map(int, np.unravel_index(position, shape)))
            operand, shape, position = operand.detach().expand(shape)[index], (), 0
        return super().element(operand, shape, position)


class _RowMarks(Marks):
    """Most rows along the last axis are all good or all bad. Only the others cost a bit each.

    Once the reader's allowance is spent, such a row counts as all bad, and at last the tensor does.
    """

    def __init__(self, tensor: torch.Tensor, stats: Stats, reader: DeviceReader) -> None:
        self._shape, size = tuple(tensor.shape), tensor.numel()
        if tensor.is_complex():
            tensor = torch.where(tensor.real.isfinite(), tensor.imag, tensor.real)
        self._width = width = tensor.shape[-1] if self._shape[-1:] >= (_NARROW,) else size
        self._parts: list[tuple[int, Any, Any, np.ndarray | None]] = []
        counts = {NAN: stats.nan, POSINF: stats.posinf, NEGINF: stats.neginf}
        for kind, test in (each for each in _TESTS if counts[each[0]]):
            if counts[kind] == size or not reader.may_copy(2 * size // width):
                self._parts.append((kind, slice(None), None, None))
                continue
            found = test(tensor).reshape(-1, width)
            flags = torch.stack([found.all(dim=1), found.any(dim=1)])
            whole, touched = flags.cpu().numpy()
            mixed = touched & ~whole
            if mixed.any() and reader.may_copy(int(mixed.sum()) * width // 8 + 1):
                self._parts.append((kind, whole, mixed, _packed(found[flags[1] & ~flags[0]])))
            else:
                self._parts.append((kind, touched, None, None))

    def kinds(self) -> np.ndarray:
        kinds = np.zeros((math.prod(self._shape) // self._width, self._width), np.int8)
        for kind, whole, mixed, bits in self._parts:
            kinds[whole] = kind
            if bits is not None:
                rows = kinds[mixed]
                found = np.unpackbits(bits, count=rows.size).view(bool).reshape(rows.shape)
                kinds[mixed] = np.where(found, kind, rows)
        return kinds.reshape(self._shape)


def _packed(found: torch.Tensor) -> np.ndarray:
    flat = found.reshape(-1).to(torch.uint8)
    eights = torch.cat([flat, flat.new_zeros(-len(flat) % 8)]).view(-1, 8)
    packed = eights[:, 0].clone()
    for column in range(1, 8):
        packed = packed * 2 + eights[:, column]
    return packed.cpu().numpy()


def _is_on_device(array: Any) -> bool:
    plain = type(array) in (torch.Tensor, torch.nn.Parameter)
    return plain and not array.is_cpu and array.layout is torch.strided
