"""PyTorch tensors that a pickle describes, read from the raw storages that they view."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from nanguard.checkpoints.archives import open_window, size_of
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import ByteOrder, Element
from nanguard.checkpoints.errors import UnreadableError, truncated
from nanguard.checkpoints.readers.inert import Pickle
from nanguard.checkpoints.readers.nodes import (
    REFERENCE,
    Children,
    StandIn,
    as_sizes,
    as_text,
    open_bytes,
)
from nanguard.checkpoints.tensors import Tensor, measure_stream
from nanguard.core.stats import Stats

# Outside torch.save, a storage is pickled as the bytes of a legacy file that holds it alone.
_INLINE_STORAGE = "torch.storage._load_from_bytes"
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    **dict.fromkeys(("Int", "QInt32"), "int32"),
    "Short": "int16",
    **dict.fromkeys(("Char", "Byte", "Bool", "Untyped", "QInt8", "QUInt8"), "uint8"),
    **dict.fromkeys(("QUInt4x2", "QUInt2x4"), "uint8"),
}
_VIEW_MAKERS = tuple(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))


class Storages(NamedTuple):
    """Opens a storage by its key."""

    open: Callable[[str], IO[bytes]]
    byteorder: ByteOrder = "<"


class _View(NamedTuple):
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def is_tensor(node: StandIn) -> bool:
    """Whether it is a tensor or a bare storage."""
    return node.maker in _VIEW_MAKERS or node.maker == _INLINE_STORAGE or _is_storage(node)


def _is_storage(node: StandIn) -> bool:
    """A storage's id is ("storage", class, key, device, length)."""
    return node.maker == REFERENCE and node.args[0] == "storage"


def storages_in(pickle: Pickle) -> dict[str, StandIn]:
    return {as_text(call.args[2]): call for call in pickle.calls if _is_storage(call)}


def unwrap(node: StandIn) -> Children | None:
    """What a parameter, a subclass or a sparse tensor holds; None for any other object."""
    if node.maker.startswith("torch._tensor._rebuild_from_type"):
        inner, _, args, state = node.args
        return iter([(None, StandIn(inner.name, args)), (None, state)])
    if node.maker == "torch._utils._rebuild_sparse_tensor":
        return ((None, part) for part in node.args[1][:8])
    if node.maker.startswith("torch._utils._rebuild_") and len(node.args) <= 16:
        return ((None, part) for part in node.args)
    return None


def open_legacy(file: IO[bytes], budget: Budget) -> tuple[Pickle, Storages]:
    """The pickle and the storages of a file in the format before the zip. It is left at its end."""
    _magic, _protocol, _system, pickle, keys = (Pickle(file, budget) for _ in range(5))
    storages, places, end = storages_in(pickle), {}, size_of(file)
    for key in map(as_text, keys.root):  # Each is its length in elements, then the elements.
        budget.spend_steps(16)
        start = file.tell() + 8
        size = int.from_bytes(file.read(8), "little") * _element_of(storages[key]).size
        if start + size > end:
            raise truncated(f"storage {key}", start + size - end)
        places[key] = (start, size)
        file.seek(start + size)
    return pickle, Storages(lambda key: open_window(file, *places[key], key))


class TensorReader:
    """Measures the tensors of one pickle. Tied weights are read once."""

    def __init__(self, storages: Storages, budget: Budget) -> None:
        self._storages, self._budget = storages, budget
        self._measured: dict[tuple[str | int, _View], Stats] = {}
        self._inline: tuple[StandIn, StandIn, Storages] | None = None

    def read(self, leaf: StandIn, name: str) -> Iterator[Tensor]:
        storage = leaf.args[0] if leaf.maker in _VIEW_MAKERS else leaf
        inline = id(storage) if storage.maker == _INLINE_STORAGE else None
        storage, storages = self._open_inline(storage) if inline else (storage, self._storages)
        view, key = _view_of(leaf, storage), as_text(storage.args[2])
        element = Element.named(view.dtype, storages.byteorder)
        if not element.floating or 0 in view.shape:
            return
        if (inline or key, view) not in self._measured:
            stats = _measure(storages.open(key), view, element, name, self._budget)
            self._measured[inline or key, view] = stats
        yield Tensor(name, view.shape, self._measured[inline or key, view])

    def _open_inline(self, call: StandIn) -> tuple[StandIn, Storages]:
        if not self._inline or self._inline[0] is not call:
            pickle, storages = open_legacy(open_bytes(call.args[0], self._budget), self._budget)
            self._inline = (call, pickle.root, storages)
        return self._inline[1:]


def _element_of(storage: StandIn) -> Element:
    name = storage.args[1].name.rpartition(".")[2].removesuffix("Storage")
    return Element.named(_STORAGE_TYPES.get(name, name))


def _view_of(leaf: StandIn, storage: StandIn) -> _View:
    dtype = _element_of(storage).name
    if leaf.maker not in _VIEW_MAKERS:
        return _View(dtype, 0, as_sizes([storage.args[4]]), (1,))
    if leaf.maker.endswith("_v3"):  # Newer dtypes lie in untyped storage.
        dtype = leaf.args[6].name.removeprefix("torch.")
    offsets: list[Any] = [leaf.args[1]]
    if len(storage.args) > 5 and storage.args[5]:  # Before 0.4 a storage could be part of another.
        offsets.append(storage.args[5][1])
    return _View(dtype, sum(as_sizes(offsets)), as_sizes(leaf.args[2]), as_sizes(leaf.args[3]))


def _measure(file: IO[bytes], view: _View, element: Element, name: str, budget: Budget) -> Stats:
    """Only the tensor's own elements count: the rest of its storage may be uninitialised."""
    if math.prod(view.shape) >> 63:
        raise UnreadableError(f"damaged: the header claims more values for {name} than can exist")
    # An expanded axis repeats the same memory, which is read once.
    axes = sorted((s, n) for s, n in zip(view.strides, view.shape, strict=True) if s and n > 1)
    span = 1 + sum(stride * (size - 1) for stride, size in axes)
    sizes = [size for _, size in axes]
    if (missing := (view.offset + span) * element.size - file.seek(0, 2)) > 0:
        raise truncated(name, missing)
    budget.spend_bytes(max(span, math.prod(sizes)) * element.size)
    file.seek(view.offset * element.size)
    if _leaves_no_gap(axes):
        stats = measure_stream(file, element, span, name)
    else:
        strides = [stride * element.size for stride, _ in axes]
        memory = file.read(span * element.size)
        stats = element.measure(np.ndarray(sizes, element.dtype, memory, strides=strides))
    return _repeated(stats, math.prod(view.shape) // math.prod(sizes))


def _repeated(stats: Stats, times: int) -> Stats:
    nan, posinf, neginf, absmax, norm = stats
    return Stats(nan * times, posinf * times, neginf * times, absmax, norm * math.sqrt(times))


def _leaves_no_gap(axes: list[tuple[int, int]]) -> bool:
    dense = 1
    for stride, size in axes:
        if stride != dense:
            return False
        dense *= size
    return True
