"""Flax's msgpack files. The library decodes all but the values of arrays, which it would copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from nanguard.checkpoints.archives import size_of
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError, require, truncated
from nanguard.checkpoints.tensors import Tensor, measure_stream

# From flax.serialization: the codes of its extension types, and its mark on a split array.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"

# msgpack's first bytes. An extension's size is either implied, or in the next few bytes.
_MAPS = (*range(0x80, 0x90), 0xDE, 0xDF)
_LISTS = (*range(0x90, 0xA0), 0xDC, 0xDD)
_IMPLIED_SIZES = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}
_SIZE_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}
_BYTES_HEADER_SIZES = (2, 3, 5)
_MOST_LEVELS = 200


def read(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        yield from read_file(file, "", Budget(size_of(file)))


def read_file(file: IO[bytes], name: str, budget: Budget) -> Iterator[Tensor]:
    size = size_of(file)
    yield from _Reader(file, size, budget).tensors((name,) if name else ())
    if surplus := size - file.tell():
        raise UnreadableError(f"{surplus:,} bytes follow the end of the msgpack")


class _Reader:
    def __init__(self, file: IO[bytes], size: int, budget: Budget) -> None:
        self._msgpack = require("msgpack", "Flax msgpack files")
        self._file, self._size, self._budget = file, size, budget

    def tensors(self, path: tuple[str, ...]) -> Iterator[Tensor]:
        """Those in the next object."""
        name, start = ".".join(path) or "array", self._file.tell()
        if len(path) > _MOST_LEVELS:
            raise UnreadableError(f"its msgpack is nested more than {_MOST_LEVELS} levels deep")
        first = int.from_bytes(self._file.read(1), "big")
        if first in _IMPLIED_SIZES or first in _SIZE_BYTES:
            size = _IMPLIED_SIZES.get(first) or self._integer(_SIZE_BYTES[first])
            yield from self._extension(name, self._integer(1), size)
            return
        self._file.seek(start)
        if first in _MAPS:
            yield from self._map(path)
        elif first in _LISTS:
            for index in range(self._decode(lambda each: each.read_array_header())):
                yield from self.tensors((*path, str(index)))
        elif isinstance(self._value(), bytes):
            raise UnreadableError(f"{name} holds raw bytes, which is not how Flax encodes an array")

    def _map(self, path: tuple[str, ...]) -> Iterator[Tensor]:
        is_chunked, shape = False, ()
        for _ in range(self._decode(lambda each: each.read_map_header())):
            key = str(self._value())
            is_chunked |= key == _CHUNKED
            if is_chunked and key == "shape":
                shape = tuple(self._value().values())
            elif not is_chunked:
                yield from self.tensors((*path, key))
            elif chunks := list(self.tensors(path)):
                yield Tensor(".".join(path) or "array", shape, combine(c.stats for c in chunks))

    def _extension(self, name: str, code: int, size: int) -> Iterator[Tensor]:
        """An array is [shape, dtype, values]."""
        end = self._file.tell() + size
        if end > self._size:
            raise truncated(name, end - self._size)
        self._budget.spend_steps(8)
        if code in (_ARRAY, _SCALAR):
            self._decode(lambda each: each.read_array_header())
            shape, element = tuple(self._value()), Element.named(self._value())
            if element.floating:
                start = end - math.prod(shape) * element.size
                if start - self._file.tell() not in _BYTES_HEADER_SIZES:
                    raise UnreadableError(f"damaged: the values of {name} do not fit its shape")
                self._file.seek(start)
                stats = measure_stream(self._file, element, math.prod(shape), name)
                yield Tensor(name, shape, stats)
        elif code != _COMPLEX:
            raise UnreadableError(f"{name} has extension type {code}, which Flax does not write")
        self._file.seek(end)

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._file.read(size), "big")

    def _value(self) -> Any:
        return self._decode(lambda each: each.unpack())

    def _decode(self, step: Callable[[Any], Any]) -> Any:
        """One step of an unpacker. It reads ahead, so the file is put back where the step ended."""
        self._budget.spend_steps(8)
        start = self._file.tell()
        limits = {"read_size": min(self._size, 256), "max_buffer_size": self._size}
        unpacker = self._msgpack.Unpacker(self._file, **limits)
        try:
            result = step(unpacker)
        except (self._msgpack.UnpackException, ValueError) as error:
            detail = str(error) or type(error).__name__
            raise UnreadableError(f"truncated or damaged msgpack: {detail}") from error
        self._file.seek(start + unpacker.tell())
        return result
