"""Remembers the buffers that hold Inf by design. Counting it at each step would take a sync."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import Pending, Scan, scan_later
from nanguard.backends.torch._arrays.device import Detail
from nanguard.core.stats import ScanResult, Stats

_Stamp = tuple[int, int, torch.Size]
_NONE = ScanResult([], [])


class _Mask(NamedTuple):
    stats: Stats
    stamp: _Stamp
    rebuilt: bool  # it has been seen to change and to keep its counts


class BufferScan(NamedTuple):
    ordinary: Scan
    masks: Scan  # in which only a NaN is news
    stamps: dict[str, _Stamp]


class Masks:
    """Those of one model."""

    def __init__(self) -> None:
        self._known: dict[str, _Mask] = {}

    def scan(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> BufferScan:
        if not tensors or tensors[0].is_cpu:
            return BufferScan(scan_later(names, tensors), _NONE, {})
        others = dict(zip(names, tensors, strict=True))
        stamps = {name: (id(t), _internals.version(t), t.shape) for name, t in others.items()}
        masks = {
            name: others.pop(name)
            for name, known in self._known.items()
            if name in stamps and _is_as_known(stamps[name], known)
        }
        ordinary = scan_later(list(others), list(others.values()), Detail.NORM)
        masked = scan_later(list(masks), list(masks.values()), Detail.NORM) if masks else _NONE
        if isinstance(masked, Pending):
            masked.masks = {name: self._known[name].stats for name in masks}
        return BufferScan(ordinary, masked, stamps)

    def learn(self, scan: BufferScan, result: ScanResult) -> None:
        """Takes a scan in which no buffer was at fault."""
        before, self._known = self._known, {}
        for name, stats in () if result.finite or not scan.stamps else result.items():
            if not (stats.finite or stats.nan):
                old, stamp = before.get(name), scan.stamps[name]
                rebuilt = old and old.stats[:3] == stats[:3] and (old.rebuilt or old.stamp != stamp)
                self._known[name] = _Mask(stats, stamp, bool(rebuilt))


def merged(ordinary: ScanResult, masks: ScanResult) -> ScanResult:
    if masks is _NONE:
        return ordinary
    items = [*ordinary.items(), *masks.items()]
    return ScanResult([name for name, _ in items], [stats for _, stats in items])


def _is_as_known(stamp: _Stamp, known: _Mask) -> bool:
    return stamp == known.stamp or (known.rebuilt and stamp[2] == known.stamp[2])
