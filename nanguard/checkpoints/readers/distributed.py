"""Folders of `torch.distributed.checkpoint`.

Each rank writes the results of `torch.save`, one for each of its chunks, in a row into a `.distcp`
file. A pickle, `.metadata`, is written last, and says where each chunk of each tensor lies.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanguard.checkpoints.archives import open_window
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import combine
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import pickles, safetensors
from nanguard.checkpoints.readers.inert import Pickle
from nanguard.checkpoints.readers.nodes import as_dict, as_sizes, as_text
from nanguard.checkpoints.signatures import HEAD_BYTES, signature_of
from nanguard.checkpoints.tensors import Tensor

_METADATA = re.compile(r"(__\d+)?\.metadata")  # Ranks that save on their own write one each.
_STEPS_FOR_A_RECORD = 4
_STEPS_FOR_AN_ITEM = 200  # The plain cost of a chunk. The metadata has paid for their number.


class _Item(NamedTuple):
    """A chunk of a tensor, or an object that is no tensor."""

    file: str
    start: int
    size: int
    name: str
    corner: tuple[int, ...]


def is_part(path: Path) -> bool:
    if _METADATA.fullmatch(path.name) and path.is_file():
        with path.open("rb") as file:
            return b"torch.distributed" in file.read(HEAD_BYTES) or any(
                path.parent.glob("*.distcp")
            )
    return path.suffix == ".distcp"


def read(folder: Path) -> Iterator[Tensor]:
    files = {path.name: path for path in folder.iterdir() if path.is_file()}
    budget = Budget(sum(path.stat().st_size for path in files.values()))
    layout = _Layout(budget)
    for name in sorted(filter(_METADATA.fullmatch, files)):
        layout.add(files[name])
    if not layout.items:
        raise UnreadableError(".metadata is missing or lists nothing: the save did not finish")
    by_file = defaultdict(list)
    for item in sorted(layout.items):
        by_file[item.file].append(item)
    if absent := sorted(by_file.keys() - files.keys()):
        raise UnreadableError(f"missing: {absent[0]}, of {len(by_file)} files of values")
    chunks: dict[str, dict[tuple[int, ...], Tensor]] = defaultdict(dict)
    for name, items in by_file.items():
        for item, tensor in _read_file(files[name], items, budget):
            if item.name not in layout.shapes:
                yield tensor
            elif item.corner not in chunks[item.name] or not tensor.stats.finite:
                chunks[item.name][item.corner] = tensor  # Of a chunk's copies, a bad one counts.
    for name, shape in layout.shapes.items():
        if name in chunks:
            yield Tensor(name, shape, combine(chunk.stats for chunk in chunks[name].values()))
    layout.check_whole()


def _read_file(path: Path, items: list[_Item], budget: Budget) -> Iterator[tuple[_Item, Tensor]]:
    with path.open("rb") as file:
        if signature_of(file.read(HEAD_BYTES)) == "safetensors":
            named = {item.name: item for item in items}
            yield from ((named[tensor.name], tensor) for tensor in safetensors.read(path))
            return
        end = 0
        for item in items:
            if item.start < end:
                raise UnreadableError(f"damaged: items overlap in {path.name}")
            end = item.start + item.size
            budget.allow_steps(_STEPS_FOR_AN_ITEM)
            with open_window(file, item.start, item.size, f"{item.name} in {path.name}") as part:
                tensors = pickles.Reader(budget).read(part, item.name)
                yield from ((item, tensor) for tensor in tensors)


class _Layout:
    """What the metadata says: the `items` that are stored, and the `shapes` of the tensors."""

    def __init__(self, budget: Budget) -> None:
        self.items: set[_Item] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
        self._budget = budget

    def add(self, path: Path) -> None:
        with path.open("rb") as file:
            metadata = self._fields(Pickle(file, self._budget).root)
        for name, entry in self._fields(metadata["state_dict_metadata"]).items():
            if entry.maker.endswith(".TensorStorageMetadata"):
                tensor = self._fields(entry)
                self.shapes[name] = as_sizes(tensor["size"])
                for chunk in map(self._fields, tensor["chunks"]):
                    count = math.prod(as_sizes(chunk["sizes"]))
                    self._chunks[name][as_sizes(chunk["offsets"])] = count
        stored = metadata["storage_data"]
        for key, value in zip(stored[::2], stored[1::2], strict=True):
            index, place = self._fields(key), self._fields(value)
            if place.get("transform_descriptors"):
                raise UnreadableError("it was saved through an extension, which is not read")
            start, size = as_sizes((place["offset"], place["length"]))
            name, corner = as_text(index["fqn"]), as_sizes(index.get("offset") or ())
            self.items.add(_Item(as_text(place["relative_path"]), start, size, name, corner))

    def _fields(self, node: object) -> dict:
        fields = as_dict(node)
        self._budget.spend_steps(_STEPS_FOR_A_RECORD + len(fields))
        return fields

    def check_whole(self) -> None:
        stored = {(item.name, item.corner) for item in self.items}
        for name, shape in self.shapes.items():
            held = sum(n for corner, n in self._chunks[name].items() if (name, corner) in stored)
            if held < math.prod(shape):
                raise UnreadableError(
                    f"missing: it holds {held:,} of the {math.prod(shape):,} values of {name}"
                )
