"""NumPy's `.npy` and `.npz`, and files of several `.npy` in a row, as Equinox writes them."""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from nanguard.checkpoints.archives import open_archive, unpack
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import pickles
from nanguard.checkpoints.tensors import Tensor, read_pieces

_LONGEST_HEADER = 1 << 16


def read_npy(path: Path) -> Iterator[Tensor]:
    size = path.stat().st_size
    budget = Budget(size)

    def read_objects(file: IO[bytes], name: str) -> Iterator[Tensor]:
        return pickles.Reader(budget).read_pickle(file, path.stem)

    with path.open("rb") as file:
        for index in itertools.count():
            name = f"array {index}"
            for tensor in _read_array(file, name, read_objects):
                alone = tensor.name == name and index == 0 and file.tell() == size
                yield tensor._replace(name=path.stem) if alone else tensor
            if file.tell() == size:
                return


def read_npz(path: Path) -> Iterator[Tensor]:
    refusals, budget = [], Budget(path.stat().st_size)

    def read_objects(member: IO[bytes], name: str) -> Iterator[Tensor]:
        with unpack(member, budget) as file:
            yield from pickles.Reader(budget).read_pickle(file, name)

    with open_archive(path) as archive:
        for member in archive.infolist():
            if member.is_dir():
                continue
            try:
                with archive.open(member) as file:
                    yield from _read_array(file, member.filename.removesuffix(".npy"), read_objects)
            except UnreadableError as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]


def _read_array(
    file: IO[bytes], name: str, read_objects: Callable[[IO[bytes], str], Iterator[Tensor]]
) -> Iterator[Tensor]:
    try:
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        length = file.read(2 if major == 1 else 4)  # NumPy would allocate whatever this claims.
        header = file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
        shape, _, dtype = read_header(io.BytesIO(length + header))
    except ValueError as error:
        raise UnreadableError(f"truncated or damaged: the header of {name}: {error}") from error
    if dtype.hasobject:
        yield from read_objects(file, name)  # A pickle, as `np.save` writes for a dict.
        return
    if min(shape, default=0) < 0:
        raise UnreadableError(f"damaged: {name} has the shape {shape}")
    element = Element.of(dtype)
    pieces = read_pieces(file, math.prod(shape) * dtype.itemsize, dtype.itemsize or 1, name)
    # Integers are read too: that is how the end of a stream is checked and reached.
    stats = combine(element.measure(np.frombuffer(piece, element.dtype)) for piece in pieces)
    if element.floating:
        yield Tensor(name, shape, stats)
