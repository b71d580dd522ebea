"""What the readers of all formats share: the measured tensor, and the ways to arrive at one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import truncated
from nanguard.core.stats import Stats

PIECE_BYTES = 16 << 20


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    stats: Stats


def read_pieces(file: IO[bytes], size: int, itemsize: int, name: str) -> Iterator[bytes]:
    """The next `size` bytes, in whole items. A size that is a lie allocates nothing."""
    most = max(PIECE_BYTES // itemsize, 1) * itemsize
    while size > 0:
        piece = file.read(min(size, most))
        if len(piece) < min(size, most):
            raise truncated(name, size - len(piece))
        size -= len(piece)
        yield piece


def measure_stream(file: IO[bytes], element: Element, count: int, name: str) -> Stats:
    """The figures of the next `count` elements of a file."""
    pieces = read_pieces(file, count * element.size, element.size, name)
    return combine(element.measure(np.frombuffer(piece, element.dtype)) for piece in pieces)


def slabs(shape: Sequence[int], itemsize: int, grain: int = 1) -> Iterator[tuple[slice, ...]]:
    """Indices that cover an array in pieces of modest size, each a multiple of `grain` rows."""
    if not shape:
        yield ()
        return
    rows = PIECE_BYTES // max(math.prod(shape[1:]) * itemsize, 1)
    rows = max(rows // grain, 1) * grain
    for start in range(0, shape[0], rows):
        yield (slice(start, min(start + rows, shape[0])),)
