"""Which traced value a tensor holds. Views share memory, so this goes by storage, not by tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from nanguard.diagnosis.trace import Remap, Trace, Value

Kernel = Callable[[torch.Tensor], Value]

# A tensor that is filled slice by slice is merged this often, to keep the trace linear.
_MOST_WRITES = 64


class Window(NamedTuple):
    """The elements of a storage that a tensor shows."""

    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        spans = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + 1 + sum(spans) if all(self.shape) else self.offset

    def of(self, flat: np.ndarray, start: int) -> np.ndarray:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset - start :], self.shape, strides)


@dataclass(slots=True)
class _Contents:
    shown: dict[Window, Value] = field(default_factory=dict)  # since the last write
    writes: dict[Window, Value] = field(default_factory=dict)  # oldest first
    complete: bool = False  # whether the writes cover the storage
    kernel: Kernel | None = None  # that fills it unseen


def window_of(tensor: torch.Tensor) -> Window | None:
    """None for sparse and nested tensors."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    return Window(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


def through_storage(
    sources: Sequence[Window | None], targets: Sequence[Window | None]
) -> Remap | None:
    """The move that writes each of `sources` in turn, and then reads `targets`."""
    windows = [each for each in (*sources, *targets) if each is not None]
    if len(windows) < len(sources) + len(targets) or len({each.dtype for each in windows}) > 1:
        return None

    def remap(arrays: list[np.ndarray | None]) -> list[np.ndarray]:
        start = min(each.offset for each in windows)
        flat = np.zeros(max(each.end for each in windows) - start)
        for window, array in zip(windows, arrays, strict=False):
            window.of(flat, start)[...] = array
        return [window.of(flat, start).copy() for window in windows[len(sources) :]]

    return remap


class Memory:
    """Holds no tensor alive. `new_leaf` describes one whose contents are from before the trace."""

    def __init__(self, trace: Trace, new_leaf: Callable[[torch.Tensor], Value]) -> None:
        self._trace = trace
        self._new_leaf = new_leaf
        self._storages: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._unstrided = WeakIdKeyDictionary()

    def has_seen(self, tensor: torch.Tensor) -> bool:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor in self._unstrided
        return tensor.untyped_storage() in self._storages

    def expect(self, tensor: torch.Tensor, kernel: Kernel) -> None:
        """What the tensor holds when it is first read is the result of `kernel`."""
        self._storages[tensor.untyped_storage()] = _Contents(kernel=kernel)

    def is_unfinished(self, tensor: torch.Tensor, slicing: bool) -> bool:
        """Whether a view of it is better left until it is read.

        A kernel may have yet to fill it, and measuring a tensor anew for each slice that is
        written to it would take quadratic time.
        """
        window = window_of(tensor)
        contents = None if window is None else self._storages.get(tensor.untyped_storage())
        if contents is None or window in contents.shown:
            return False
        return bool(contents.kernel) or (slicing and len(contents.writes) > contents.complete)

    def read(self, tensor: torch.Tensor) -> Value:
        window = window_of(tensor)
        if window is None:
            if tensor not in self._unstrided:
                self._unstrided[tensor] = self._new_leaf(tensor)
            return self._unstrided[tensor]
        contents = self._contents(tensor)
        value = contents.shown.get(window)
        if value is None:
            if contents.writes:
                value = self._assemble(tensor, window, contents)
            elif contents.kernel:
                value = contents.kernel(tensor)
            else:
                return self.restart(tensor)
            contents.shown[window] = value
        return value

    def restart(self, tensor: torch.Tensor) -> Value:
        """Makes the tensor a leaf, whatever is known of its past."""
        value = self._new_leaf(tensor)
        if tensor.layout is torch.strided and not _is_whole(tensor):
            self.show(tensor, value)
        else:
            self.write(tensor, value)
        return value

    def show(self, tensor: torch.Tensor, value: Value) -> None:
        """Notes a view, which changes no contents."""
        window = window_of(tensor)
        if window is None:
            self._unstrided[tensor] = value
        else:
            self._contents(tensor).shown[window] = value

    def write(self, tensor: torch.Tensor, value: Value, *, fresh: bool = False) -> None:
        window = window_of(tensor)
        if window is None:
            self._unstrided[tensor] = value
        elif fresh or _is_whole(tensor):
            self._storages[tensor.untyped_storage()] = _Contents(
                {window: value}, {window: value}, True
            )
        else:
            contents = self._contents(tensor)
            contents.writes.pop(window, None)
            contents.writes[window] = value
            contents.shown = {window: value}
            if len(contents.writes) > _MOST_WRITES:
                size = tensor.untyped_storage().nbytes() // tensor.itemsize
                whole = tensor.detach().as_strided((size,), (1,), 0)
                self.write(whole, self.read(whole))

    def forget(self, tensor: torch.Tensor) -> None:
        if window_of(tensor) is None:
            self._unstrided.pop(tensor, None)
        else:
            self._storages.pop(tensor.untyped_storage(), None)

    def _contents(self, tensor: torch.Tensor) -> _Contents:
        storage = tensor.untyped_storage()
        contents = self._storages.get(storage)
        if contents is None:
            contents = self._storages[storage] = _Contents()
        return contents

    def _assemble(self, tensor: torch.Tensor, window: Window, contents: _Contents) -> Value:
        """Records the tensor as a move of what was written to its storage."""
        parts = [
            (each, value)
            for each, value in contents.writes.items()
            if each.dtype != window.dtype or (each.offset < window.end and window.offset < each.end)
        ]
        if not parts:
            return self._new_leaf(tensor)
        if not contents.complete:
            parts.insert(0, (window, self._new_leaf(tensor)))
        windows, values = zip(*parts, strict=True)
        writer = values[-1].producer
        record = self._trace.record(
            "move",
            values,
            [None] * len(values),
            [tensor],
            name="view",
            phase=writer.phase if writer else "forward",
            site=writer and writer.site,
            module=writer and writer.module,
            forward=writer and writer.forward,
            remap=through_storage(windows, [window]),
        )
        return record.outputs[0]


def _is_whole(tensor: torch.Tensor) -> bool:
    return not tensor.is_nested and tensor.nbytes == tensor.untyped_storage().nbytes()
