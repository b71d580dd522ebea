"""Plain pickles, and PyTorch's zip and legacy files, which are a pickle with storages beside it.

`torch.load` is not used. With `weights_only` it refuses most real training checkpoints (a config
object is enough), without it it runs the file's code, and it holds a legacy file in memory whole.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO

from nanguard.checkpoints.archives import open_archive, open_member, size_of, unpack
from nanguard.checkpoints.budget import MOST_FILES_WITHIN, Budget, LimitError
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import flax
from nanguard.checkpoints.readers.inert import Pickle
from nanguard.checkpoints.readers.makers import refuse_code
from nanguard.checkpoints.readers.nodes import (
    REFERENCE,
    Blob,
    Children,
    StandIn,
    Walk,
    contents,
    open_bytes,
)
from nanguard.checkpoints.readers.pickled_numpy import is_array, objects_in, read_array
from nanguard.checkpoints.readers.pickled_torch import (
    Storages,
    TensorReader,
    is_tensor,
    open_legacy,
    storages_in,
    unwrap,
)
from nanguard.checkpoints.signatures import HEAD_BYTES, signature_of
from nanguard.checkpoints.tensors import Tensor

COMPRESSIONS = ("gzip", "bz2", "lzma")

_STEPS_FOR_A_TENSOR = 8
_SHORTEST_FILE = 48  # Fewer bytes hold no array, and may look like a format by chance.


def read(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        yield from Reader(Budget(path.stat().st_size)).read(file, "")


def open_compressed(file: IO[bytes], compression: str) -> IO[bytes]:
    return importlib.import_module(compression).open(file)  # Python can be built without some.


class Reader:
    """Reads a file, and the files that it holds as bytes, on one budget."""

    def __init__(self, budget: Budget, depth: int = 0) -> None:
        if depth > MOST_FILES_WITHIN:
            raise LimitError(f"it holds files within files more than {MOST_FILES_WITHIN} deep")
        self._budget, self._depth = budget, depth

    def read(self, file: IO[bytes], name: str) -> Iterator[Tensor]:
        """The tensors of a whole file, with `name` before their names."""
        kind = signature_of(file.read(HEAD_BYTES))
        file.seek(0)
        if kind == "zip":
            yield from self._read_zip(file, name)
        elif kind == "torch legacy":
            pickle, storages = open_legacy(file, self._budget)
            surplus = size_of(file) - file.tell()
            yield from self._read_tensors(pickle, storages, name)
            if surplus:
                raise UnreadableError(f"{surplus:,} bytes follow the end of the checkpoint")
        elif kind == "pickle":
            yield from self._read_pickles(file, name)
        elif kind == "flax":
            self._budget.spend_bytes(size_of(file))
            yield from flax.read_file(file, name, self._budget)
        elif kind in COMPRESSIONS:
            with open_compressed(file, kind) as stream, unpack(stream, self._budget) as unpacked:
                yield from Reader(self._budget, self._depth + 1).read(unpacked, name)
        else:
            raise _not_read(name, kind or "unknown")

    def read_pickle(self, file: IO[bytes], name: str) -> Iterator[Tensor]:
        """The tensors of the file's next pickle."""
        pickle, end = Pickle(file, self._budget), file.tell()
        yield from self._read_tensors(pickle, Storages(_no_storage), name)
        file.seek(end)

    def _read_pickles(self, file: IO[bytes], name: str) -> Iterator[Tensor]:
        """Each call of `pickle.dump` adds one to the file."""
        size = size_of(file)
        while file.tell() < size:
            self._budget.spend_steps(64)
            yield from self.read_pickle(file, name)

    def _read_zip(self, file: IO[bytes], name: str) -> Iterator[Tensor]:
        with open_archive(file) as archive, ExitStack() as opened:
            names = set(archive.namelist())
            self._budget.spend_steps(4 * len(names))
            pickles = [each for each in names if each.endswith("/data.pkl")]
            if not pickles:
                raise _not_read(name, "zip")
            root = min(pickles, key=len).removesuffix("data.pkl")
            if f"{root}constants.pkl" in names:
                raise UnreadableError("a TorchScript program; save its state_dict() to scan that")
            big = f"{root}byteorder" in names and archive.open(f"{root}byteorder").read(4) == b"big"
            member = opened.enter_context(open_member(archive, f"{root}data.pkl", self._budget))
            pickle = Pickle(member, self._budget)
            for key in storages_in(pickle):
                if f"{root}data/{key}" not in names:
                    raise UnreadableError(f"damaged: storage {key} is missing")
            last = opened.enter_context(ExitStack())

            @lru_cache(maxsize=1)  # Views of one flat buffer come in a row.
            def open_storage(key: str) -> IO[bytes]:
                last.close()
                return last.enter_context(open_member(archive, f"{root}data/{key}", self._budget))

            yield from self._read_tensors(pickle, Storages(open_storage, ">" if big else "<"), name)

    def _read_tensors(self, pickle: Pickle, storages: Storages, above: str) -> Iterator[Tensor]:
        # The walk comes first, so that a file past a limit is refused before any long reading.
        leaves = list(Walk(self._budget, _below).leaves(pickle.root, above))
        self._budget.spend_steps(_STEPS_FOR_A_TENSOR * len(leaves))
        tensors = TensorReader(storages, self._budget)
        for name, leaf in leaves:
            if not isinstance(leaf, StandIn):
                yield from self._read_bytes(leaf, name)
            elif is_tensor(leaf):
                yield from tensors.read(leaf, name or "tensor")
            elif is_array(leaf):
                yield from read_array(leaf, name or "array", self._budget)
            else:
                raise UnreadableError(f"{name or 'its content'} is kept outside the pickle")
        refuse_code(pickle.calls)

    def _read_bytes(self, data: Blob | bytes, name: str) -> Iterator[Tensor]:
        """Bytes may be a checkpoint of their own, such as the result of Flax's `to_bytes`."""
        if isinstance(data, Blob) and data.is_text:
            return
        head = data.head() if isinstance(data, Blob) else data
        kind = signature_of(head) if len(head) >= _SHORTEST_FILE else None
        if kind and (kind != "flax" or b"float" in head):  # Random bytes often start as msgpack.
            self._budget.spend_steps(256)
            with open_bytes(data, self._budget) as file:
                yield from Reader(self._budget, self._depth + 1).read(file, name)


def _below(node: StandIn) -> Children | None:
    if node.maker == REFERENCE or is_tensor(node) or is_array(node):
        return None
    if (objects := objects_in(node)) is not None:
        return iter([(None, objects)])
    return unwrap(node) or contents(node)


def _no_storage(key: str) -> IO[bytes]:
    raise UnreadableError(f"storage {key} is not in this file, which is part of a PyTorch archive")


def _not_read(name: str, kind: str) -> UnreadableError:
    return UnreadableError(f"{name or 'it'} holds a file of {kind} format, which is not read there")
