"""Judges one in-place step by what it did to the parameters, and undoes it if need be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nanguard.backends.numpy._snapshot import Snapshot, assign, is_on_device, is_writable
from nanguard.core.decision import FLOAT32_LIMIT, FLOAT64_LIMIT
from nanguard.core.evidence import Evidence, Fault, dead_weights
from nanguard.core.monitor import Monitor, Ruling
from nanguard.core.scan import scan_arrays, to_numpy
from nanguard.core.stats import ScanResult
from nanguard.core.tree import flatten


class Gate:
    """A step shows no gradients, so the change of the parameters stands in for them."""

    def __init__(self, params: Any, new_monitor: Callable[..., Monitor]) -> None:
        self.params = params
        _, arrays = flatten(params)
        if not any(is_writable(array) for array in arrays):
            raise TypeError(
                "params must be a writable float array, or a dict, list or dataclass of them; "
                f"this {type(params).__name__} holds none (for an object, pass vars(model))"
            )
        wide = all(np.dtype(getattr(each, "dtype", float)).char in "dgDG" for each in arrays)
        self._limit = FLOAT64_LIMIT if wide else FLOAT32_LIMIT
        self.on_host = not any(is_on_device(each) for each in arrays)
        self._at_start: ScanResult | None = None
        self.monitor = new_monitor(Snapshot.restore)

    def begin(self) -> None:
        self.monitor.snapshot_if_due(self._capture)
        self.before = Snapshot(self.params)

    def finish(self, loss: float | None) -> tuple[Evidence, Ruling]:
        names, arrays = flatten(self.params)
        old = [self.before.values.get(name, each) for name, each in zip(names, arrays, strict=True)]
        with np.errstate(all="ignore"):
            changes = [new - before for new, before in zip(arrays, old, strict=True)]
        scanned, dead = scan_arrays(names, changes), []
        if self._at_start is None or not scanned.finite:
            dead = self._verify(scan_arrays(names, old))
            changes = [_true_change(*each) for each in zip(changes, arrays, old, strict=True)]
            scanned = scan_arrays(names, changes)
        evidence = Evidence(loss, scanned, dead, self._limit, measured="update")
        ruling = self.monitor.judge(evidence.reading())
        verdict = ruling.verdict
        scale = verdict.scale * self.monitor.state.lr_scale
        if not verdict.apply:
            self.before.restore()
        elif verdict.sanitize or scale != 1.0:
            for array, before, change in zip(arrays, old, changes, strict=True):
                if is_writable(array):
                    kept = self._sanitized(change, scanned) if verdict.sanitize else change
                    assign(array, _add(before, kept, scale))
        return evidence, ruling

    def _verify(self, weights: ScanResult) -> list[Fault]:
        if self._at_start is None:
            self._at_start = weights
        return dead_weights(weights, self._at_start)

    def _sanitized(self, change: Any, scanned: ScanResult) -> np.ndarray:
        values = to_numpy(change)
        return np.where(np.isfinite(values) & (scanned.norm <= self._limit), values, 0)

    def _capture(self) -> Snapshot | None:
        dead = self._verify(scan_arrays(*flatten(self.params)))
        return None if dead else Snapshot(self.params, on_host=True)


def _true_change(change: Any, new: Any, old: Any) -> Any:
    """A deliberate Inf that stays is no change, though Inf - Inf is NaN."""
    if scan_arrays([""], [old]).finite:
        return change
    return np.where(to_numpy(new) == to_numpy(old), 0, to_numpy(change))


def _add(before: Any, change: Any, scale: float) -> Any:
    start = to_numpy(before) if isinstance(change, np.ndarray) else before
    return start + change * scale
