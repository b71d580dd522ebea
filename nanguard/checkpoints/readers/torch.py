"""PyTorch's zip and legacy files: a pickle that gives the structure, and raw storages beside it.

`torch.load` is not used. With `weights_only` it refuses most real training checkpoints (a config
object is enough), without it it runs the file's code, and it holds a legacy file in memory whole.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from nanguard.checkpoints.archives import open_archive, open_member, open_window
from nanguard.checkpoints.elements import ByteOrder, Element
from nanguard.checkpoints.errors import UnreadableError, truncated
from nanguard.checkpoints.readers.inert import Pickle, Reference, StandIn, children
from nanguard.checkpoints.readers.pickled_numpy import is_array, read_array
from nanguard.checkpoints.tensors import Tensor, measure_stream
from nanguard.core.stats import Stats

_MOST_OVERLAP = 4096  # Windows over one storage, as `unfold` makes, share its elements.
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


class _Storages(NamedTuple):
    open: Callable[[str], IO[bytes]]
    byteorder: ByteOrder


class _View(NamedTuple):
    storage: Reference
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_zip(path: Path) -> Iterator[Tensor]:
    with open_archive(path) as archive:
        names = set(archive.namelist())
        root = min((name for name in names if name.endswith("/data.pkl")), key=len)[:-8]
        if f"{root}constants.pkl" in names:
            raise UnreadableError("a TorchScript program; save its state_dict() to scan that")
        big = f"{root}byteorder" in names and archive.read(f"{root}byteorder") == b"big"
        with open_member(archive, f"{root}data.pkl") as file:
            pickle = Pickle(file)
        for storage in _storages_of(pickle).values():
            if f"{root}data/{storage.args[2]}" not in names:
                raise UnreadableError(f"damaged: storage {storage.args[2]} is missing")

        def open_storage(key: str) -> IO[bytes]:
            return open_member(archive, f"{root}data/{key}")

        yield from _read_tensors(pickle, _Storages(open_storage, ">" if big else "<"))


def read_legacy(path: Path) -> Iterator[Tensor]:
    places = {}
    with path.open("rb") as file:
        _magic, _protocol, _system, pickle, keys = (Pickle(file) for _ in range(5))
        storages = _storages_of(pickle)
        for key in keys.root:  # Each storage is its length in elements, then the elements.
            start = file.tell() + 8
            size = int.from_bytes(file.read(8), "little") * _element_of(storages[key]).size
            if (missing := start + size - path.stat().st_size) > 0:
                raise truncated(f"storage {key}", missing)
            places[key] = (start, size)
            file.seek(start + size)
        surplus = path.stat().st_size - file.tell()
    yield from _read_tensors(pickle, _Storages(lambda k: open_window(path, *places[k], k), "<"))
    if surplus:
        raise UnreadableError(f"{surplus:,} bytes follow the end of the checkpoint")


def _storages_of(pickle: Pickle) -> dict[str, Reference]:
    """A storage's id is ("storage", class, key, device, length)."""
    return {each.args[2]: each for each in pickle.references if each.args[0] == "storage"}


def _element_of(storage: Reference) -> Element:
    name = storage.args[1].maker.rpartition(".")[2].removesuffix("Storage")
    return Element.named(_STORAGE_TYPES.get(name, name))


def _read_tensors(pickle: Pickle, storages: _Storages) -> Iterator[Tensor]:
    # The second pass finds tensors that have no name, such as the keys of a dict.
    unnamed = [call for call in pickle.calls if _is_leaf(call)]
    for name, leaf in _leaves([("", pickle.root), ("(unnamed)", unnamed)]):
        if is_array(leaf):
            yield from read_array(leaf, name)
        else:
            yield from _read_view(_view_of(leaf), name, storages)
    if code := pickle.code():
        raise UnreadableError(
            f"loading it would run {', '.join(code[:3])}; nothing was run, so what that would "
            "return is unchecked"
        )


def _leaves(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, StandIn]]:
    """Every tensor, array and bare storage, once, under the first name that leads to it."""
    stack, seen = roots[::-1], {}
    while stack:
        name, node = stack.pop()
        if id(node) in seen or isinstance(node, str | int | float | None):
            continue
        seen[id(node)] = node
        if _is_leaf(node):
            yield name or "tensor", node
        else:
            below = [(".".join(filter(None, (name, key))), item) for key, item in _children(node)]
            stack += reversed(below)


def _is_leaf(node: Any) -> bool:
    if isinstance(node, Reference):
        return node.args[0] == "storage"
    return isinstance(node, StandIn) and (node.maker in _VIEW_MAKERS or is_array(node))


def _children(node: Any) -> Iterator[tuple[str | None, Any]]:
    maker = node.maker if isinstance(node, StandIn) else ""
    if maker.startswith("torch._tensor._rebuild_from_type"):  # A subclass: (maker, class, args, ..)
        inner, _, args, *state = node.args
        yield None, inner(*args)
        yield from ((None, part) for part in state)
    elif maker == "torch._utils._rebuild_sparse_tensor":
        yield from ((None, part) for part in node.args[1])
    elif maker.startswith("torch._utils._rebuild_"):  # A parameter, or another wrapper.
        yield from ((None, part) for part in node.args)
    else:
        yield from children(node)


def _view_of(leaf: StandIn) -> _View:
    if isinstance(leaf, Reference):
        return _View(leaf, _element_of(leaf).name, 0, (leaf.args[4],), (1,))
    storage, offset, shape, strides = leaf.args[:4]
    dtype = _element_of(storage).name
    if leaf.maker.endswith("_v3"):  # Newer dtypes lie in untyped storage.
        dtype = leaf.args[6].maker.removeprefix("torch.")
    if len(storage.args) > 5 and storage.args[5]:  # Before 0.4 a storage could be part of another.
        offset += storage.args[5][1]
    return _View(storage, dtype, offset, tuple(shape), tuple(strides))


def _read_view(view: _View, name: str, storages: _Storages) -> Iterator[Tensor]:
    """Only the tensor's own elements count: the rest of its storage may be uninitialised."""
    element = Element.named(view.dtype, storages.byteorder)
    if not element.floating or 0 in view.shape:
        return
    if min((view.offset, *view.shape, *view.strides)) < 0:
        raise UnreadableError(f"damaged: {name} has a negative size, stride or offset")
    # An expanded axis repeats the same memory, which is read once.
    axes = sorted((s, n) for s, n in zip(view.strides, view.shape, strict=True) if s and n > 1)
    span = 1 + sum(stride * (size - 1) for stride, size in axes)
    sizes = [size for _, size in axes]
    with storages.open(view.storage.args[2]) as file:
        if (missing := (view.offset + span) * element.size - file.seek(0, 2)) > 0:
            raise truncated(name, missing)
        if math.prod(sizes) > span * _MOST_OVERLAP:
            raise UnreadableError(f"the header claims far more values for {name} than it stores")
        file.seek(view.offset * element.size)
        if _leaves_no_gap(axes):
            stats = measure_stream(file, element, span, name)
        else:
            strides = [stride * element.size for stride, _ in axes]
            memory = file.read(span * element.size)
            stats = element.measure(np.ndarray(sizes, element.dtype, memory, strides=strides))
    yield Tensor(name, view.shape, _repeated(stats, math.prod(view.shape) // math.prod(sizes)))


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
