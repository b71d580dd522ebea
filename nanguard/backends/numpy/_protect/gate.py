"""Judges one in-place step by what it did to the parameters, and undoes it if need be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from nanguard.backends.numpy._protect.snapshot import Snapshot, assign, is_on_device, is_writable
from nanguard.core import rules
from nanguard.core.measurements import Fault, Measurements
from nanguard.core.pending import PendingIncident
from nanguard.core.scan import scan_arrays, to_numpy
from nanguard.core.tree import flatten
from nanguard.guard.interfaces import Gate, SavedWeights
from nanguard.guard.supervisor import Supervisor


class ProtectedParams:
    """The tree of arrays that one protected step changes."""

    def __init__(self, params: Any, supervisor: Supervisor) -> None:
        _, arrays = flatten(params)
        if not any(is_writable(array) for array in arrays):
            raise TypeError(
                "params must be a writable float array, or a dict, list or dataclass of them; "
                f"this {type(params).__name__} holds none (for an object, pass vars(model))"
            )
        dtypes = [np.dtype(getattr(each, "dtype", float)) for each in arrays]
        self.params = params
        self.limit = rules.norm_limit(all(each.char in "dgDG" for each in dtypes))
        self.on_host = not any(is_on_device(each) for each in arrays)
        self.supervisor = supervisor
        self.tracker = supervisor.track(self)
        self.baseline = self.tracker.baseline

    def capture(self) -> Snapshot | None:
        dead = self.baseline.dead_weights(scan_arrays(*flatten(self.params)))
        return None if dead else Snapshot(self.params, on_host=True)

    def restore(self, snapshot: object) -> None:
        cast(Snapshot, snapshot).restore()

    def save(self, stem: Path, snapshot: object | None) -> SavedWeights | None:
        names, arrays = flatten(self.params)
        if self.baseline.dead_weights(scan_arrays(names, arrays)):
            if snapshot is None:
                return None
            arrays = [cast(Snapshot, snapshot).values[name] for name in names]
        path = Path(f"{stem}.npz")
        named = {name or "params": to_numpy(each) for name, each in zip(names, arrays, strict=True)}
        np.savez(path, **cast(Any, named))
        return SavedWeights(path, f"np.load({str(path)!r})")


class NumpyGate(Gate):
    """Made before the step runs. The step shows no gradients, so the change stands in for them."""

    def __init__(self, protected: ProtectedParams) -> None:
        protected.tracker.snapshot_if_due(protected.capture)
        self.params, self.on_host = protected.params, protected.on_host
        self.supervisor = protected.supervisor
        self._protected = protected
        self._before = Snapshot(self.params)
        self._mended = False

    def settle(self, loss: float | None) -> PendingIncident | None:
        """Call after the step: keeps its change, a part of it, or none."""
        tracker, self._loss = self._protected.tracker, loss
        attempt = tracker.admit(self)
        if attempt.applies and tracker.state.lr_scale != 1.0:
            self.scale_gradients(tracker.state.lr_scale)
        if self._mended:
            for array, old, change in zip(self._arrays, self._old, self._changes, strict=True):
                if is_writable(array):
                    assign(array, (to_numpy(old) if type(change) is np.ndarray else old) + change)
        return tracker.finish(attempt)

    def measure(self, verify_weights: bool) -> Measurements:
        self._names, self._arrays = names, arrays = flatten(self.params)
        self._old = old = list(map(self._before.values.get, names, arrays))
        with np.errstate(all="ignore"):
            self._changes = [new - before for new, before in zip(arrays, old, strict=True)]
        scanned = scan_arrays(names, self._changes)
        if not scanned.finite:
            self._changes = list(map(_true_change, self._changes, arrays, old))
            scanned = scan_arrays(names, self._changes)
        dead = self.dead_weights() if verify_weights else ()
        return Measurements(self._loss, scanned, dead, self._protected.limit, measured="update")

    def dead_weights(self) -> Sequence[Fault]:
        return self._protected.baseline.dead_weights(scan_arrays(self._names, self._old))

    def sanitize(self, limit: float) -> None:
        changes = list(map(to_numpy, self._changes))
        bound = rules.sanitize_bound(limit, sum(math.prod(each.shape) for each in changes))
        self._changes = [np.where(np.abs(each) <= np.float64(bound), each, 0) for each in changes]
        self._mended = True

    def scale_gradients(self, factor: float) -> None:
        self._changes = [each * factor for each in self._changes]
        self._mended = True

    def prepare_undo(self) -> None:
        """The copy was made before the step."""

    def result_faults(self) -> Sequence[Fault]:
        """None: what `measure` has seen is the result."""
        return ()

    def undo(self) -> None:
        self._before.restore()


def _true_change(change: Any, new: Any, old: Any) -> Any:
    """A deliberate Inf that stays is no change, though Inf - Inf is NaN."""
    if scan_arrays([""], [old]).finite:
        return change
    return np.where(to_numpy(new) == to_numpy(old), 0, to_numpy(change))
