"""Orbax checkpoints, through TensorStore, the library that Orbax keeps its arrays with.

Orbax's own restore wants the devices and the classes of the run that saved, and reads all at once.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError, require
from nanguard.checkpoints.readers import flax
from nanguard.checkpoints.tensors import Tensor, slabs

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")
_UNFINISHED = ".orbax-checkpoint-tmp"


def is_checkpoint(folder: Path) -> bool:
    return (
        _UNFINISHED in folder.name or (folder / "_CHECKPOINT_METADATA").exists() or _is_tree(folder)
    )


def _is_tree(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("_METADATA", "manifest.ocdbt", "_sharding"))


def read(folder: Path) -> Iterator[Tensor]:
    if _UNFINISHED in folder.absolute().name:
        raise UnreadableError("unfinished: Orbax was stopped while it saved this checkpoint")
    tensorstore = require("tensorstore", "Orbax checkpoints")
    if _is_tree(folder):
        yield from _read_tree(tensorstore, folder, "")
        return
    trees = [item for item in sorted(folder.iterdir()) if _is_tree(item)]
    if not trees:
        raise UnreadableError("an Orbax checkpoint without arrays")
    for tree in trees:
        yield from _read_tree(tensorstore, tree, f"{tree.name}/" if len(trees) > 1 else "")
    for item, handler in _load(folder / "_CHECKPOINT_METADATA").get("item_handlers", {}).items():
        holds_arrays = any(word in handler for word in ("Standard", "PyTree", "Array"))
        if holds_arrays and folder / item not in trees:
            raise UnreadableError(f"its item {item} is missing, or not a tree of arrays")


def _read_tree(tensorstore: ModuleType, folder: Path, prefix: str) -> Iterator[Tensor]:
    metadata = _load(folder / "_METADATA")
    store: dict[str, Any] = {"driver": "file", "path": f"{folder.absolute().as_posix()}/"}
    if (folder / "manifest.ocdbt").exists():
        store = {"driver": "ocdbt", "base": store}
    found = set()
    try:
        opened = tensorstore.KvStore.open(store).result()
        for key in sorted(opened.list().result()):
            name, _, last = key.decode().rpartition("/")
            if last in _DRIVERS:
                found.add(name)
                spec = {
                    "driver": _DRIVERS[last],
                    "kvstore": (opened / f"{name}/").spec().to_json(),
                    # Older releases leave out chunks of zeros; otherwise a chunk was lost.
                    "fill_missing_data_reads": not metadata.get(
                        "store_array_data_equal_to_fill_value"
                    ),
                }
                yield from _read_array(tensorstore.open(spec, read=True).result(), prefix + name)
    except ValueError as error:
        # TensorStore appends its whole specification and source locations in brackets.
        raise UnreadableError(f"truncated or damaged: {str(error).split(' [')[0]}") from error
    if missing := sorted(_promised_arrays(metadata) - found):
        raise UnreadableError(f"the values of {prefix}{missing[0]} are missing")
    if (folder / "checkpoint").is_file():
        yield from flax.read(folder / "checkpoint")  # Where older releases put small arrays.
    elif not found:
        raise UnreadableError("an Orbax checkpoint without arrays")


def _read_array(array: Any, name: str) -> Iterator[Tensor]:
    element = Element.named(array.dtype.name)
    if element.floating:
        grain = array.chunk_layout.read_chunk.shape[0] if array.shape else 1
        pieces = (array[at].read().result() for at in slabs(array.shape, element.size, grain))
        stats = combine(element.measure(np.asarray(piece).view(element.dtype)) for piece in pieces)
        yield Tensor(name, tuple(array.shape), stats)


def _promised_arrays(metadata: dict[str, Any]) -> set[str]:
    return {
        ".".join(str(key["key"]) for key in leaf["key_metadata"])
        for leaf in metadata.get("tree_metadata", {}).values()
        if leaf["value_metadata"]["value_type"] in _ARRAY_TYPES
        and not leaf["value_metadata"].get("skip_deserialize")
    }


def _load(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UnreadableError(f"truncated or damaged: {path.name}: {error}") from error
