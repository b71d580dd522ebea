"""A collection's weights and gradients: in place, or by DyNet's public API where that fails."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import _dynet
import numpy as np

from nanguard.backends.dynet._internals import library, storage
from nanguard.core.scan import scan_arrays
from nanguard.core.stats import ScanResult
from nanguard.reporting.console import say

Weights = dict[str, tuple[np.ndarray, float]]  # with the weight decay that they had undergone


class Parameters(ABC):
    """Frozen parameters are among them: DyNet computes their gradients, and clips by those too."""

    writable: bool  # whether single elements of a gradient can be changed

    def __init__(self, handles: Sequence[Any]) -> None:
        self.handles = list(handles)
        self.names = [each.name().strip("/").replace("/", ".") for each in handles]
        # What identifies a parameter, whichever Python object stands for it.
        self.keys: list[Hashable] = [(each.name(), each.shape()) for each in handles]

    @abstractmethod
    def norms(self) -> list[float] | None:
        """Each gradient's norm in float32 arithmetic; None where that is too slow to find."""

    @abstractmethod
    def gradients(self) -> list[np.ndarray]: ...

    @abstractmethod
    def values(self) -> list[np.ndarray]: ...

    @abstractmethod
    def discard_gradients(self, model: Any) -> None:
        """Leaves them as an update would, without updating anything."""

    @abstractmethod
    def _decay(self, index: int) -> float: ...

    @abstractmethod
    def _assign(self, index: int, values: np.ndarray) -> None: ...

    def scan_gradients(self) -> ScanResult:
        return scan_arrays(self.names, self.gradients())

    def scan_weights(self) -> ScanResult:
        return scan_arrays(self.names, self.values())

    def bad_rows(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of a lookup table's non-finite rows, and their values as a graph sees them.

        Any other parameter has none.
        """
        handle = self.handles[index]
        if not isinstance(handle, _dynet.LookupParameters):
            return np.zeros(0, int), np.zeros((0, 0))
        table = self.values()[index].reshape(handle.shape()[0], -1)
        numbers = np.flatnonzero(~np.isfinite(table).all(axis=1))
        return numbers, table[numbers] * np.float32(self._decay(index))

    def scale_gradients(self, factor: float) -> None:
        # The factor itself may be too small for float32.
        for part in (factor,) if factor > 1e-30 else (math.sqrt(factor),) * 2:
            for handle in self.handles:
                handle.scale_gradient(part)

    def copy_weights(self) -> Weights:
        return {
            name: (values.copy(), self._decay(index))
            for index, (name, values) in enumerate(zip(self.names, self.values(), strict=True))
        }

    def load_weights(self, saved: Weights) -> None:
        """Parameters added since the copy stay as they are."""
        for index, name in enumerate(self.names):
            if name in saved:
                values, decay = saved[name]
                self._assign(index, values * np.float32(decay / self._decay(index)))


class _InPlace(Parameters):
    writable = True

    def __init__(self, handles: Sequence[Any]) -> None:
        super().__init__(handles)
        self._storages = [storage.Storage(each) for each in handles]
        self._read_norms = storage.norm_reader(self._storages)
        self.keys = [each.address for each in self._storages]

    def norms(self) -> list[float]:
        return self._read_norms()

    def gradients(self) -> list[np.ndarray]:
        return [each.gradient for each in self._storages]

    def values(self) -> list[np.ndarray]:
        return [each.values for each in self._storages]

    def discard_gradients(self, model: Any) -> None:
        for each in self._storages:
            each.clear_gradient()

    def _decay(self, index: int) -> float:
        return self._storages[index].decay()

    def _assign(self, index: int, values: np.ndarray) -> None:
        self._storages[index].values[:] = values


class _Portable(Parameters):
    writable = False

    def norms(self) -> None:
        return None

    def gradients(self) -> list[np.ndarray]:
        return [each.grad_as_array().astype(np.float32) for each in self.handles]

    def values(self) -> list[np.ndarray]:
        return [each.as_array().astype(np.float32) for each in self.handles]

    def discard_gradients(self, model: Any) -> None:
        """Only an update clears gradients: so a scratch trainer makes one, which is undone."""
        weights, decay = self.copy_weights(), model.get_weight_decay()
        frozen = [each for each in self.handles if not each.is_updated()]
        scratch = storage.plain_sgd(model)
        model.set_weight_decay(0.0)
        try:
            for each in frozen:
                each.set_updated(True)
            scratch.update()
        finally:
            for each in frozen:
                each.set_updated(False)
            model.set_weight_decay(decay)
            self.load_weights(weights)

    def _decay(self, index: int) -> float:
        return 1.0

    def _assign(self, index: int, values: np.ndarray) -> None:
        handle = self.handles[index]
        if isinstance(handle, _dynet.Parameters):
            handle.set_value(values)
            return
        for row, contents in enumerate(values):
            handle.init_row(row, contents.ravel(order="F"))


def access(handles: Sequence[Any]) -> Parameters:
    # DyNet may not be initialised yet, but it is once there is a parameter.
    return _InPlace(handles) if not handles or in_place() else _Portable(handles)


def handles_of(model: Any) -> list[Any]:
    return [*model.parameters_list(), *model.lookup_parameters_list()]


@functools.cache
def in_place() -> bool:
    try:
        storage.layout()
    except library.LayoutError as error:
        say(
            f"in this build of DyNet, {error}; the guard uses DyNet's public API instead, "
            "which protects the run but sees less"
        )
        return False
    return True
