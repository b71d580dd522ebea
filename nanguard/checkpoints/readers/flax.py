"""Flax's msgpack files. Each array is measured as it is decoded, and then let go."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from nanguard.checkpoints.elements import Element, combine
from nanguard.checkpoints.errors import UnreadableError, require
from nanguard.checkpoints.tensors import Tensor

# From flax.serialization: the codes of its extension types, and its mark on a split array.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def read(path: Path) -> Iterator[Tensor]:
    msgpack = require("msgpack", "Flax msgpack files")
    size = path.stat().st_size
    with path.open("rb") as file:
        unpacker = msgpack.Unpacker(
            file, ext_hook=partial(_measure, msgpack), max_buffer_size=size, strict_map_key=False
        )
        try:
            tree = unpacker.unpack()
        except (msgpack.UnpackException, ValueError) as error:
            detail = str(error) or type(error).__name__
            raise UnreadableError(f"truncated or damaged msgpack: {detail}") from error
    yield from _name_tensors(tree, ())
    if unpacker.tell() < size:
        raise UnreadableError(f"{size - unpacker.tell():,} bytes follow the end of the msgpack")


def _measure(msgpack: ModuleType, code: int, data: bytes) -> Tensor | None:
    if code == _COMPLEX:
        return None
    if code not in (_ARRAY, _SCALAR):
        raise UnreadableError(f"msgpack with extension type {code}, which Flax does not write")
    # The data is [shape, dtype, values]. Decoding only its start saves a copy of the values.
    start = msgpack.Unpacker()
    start.feed(data[:1024])
    start.read_array_header()
    shape, element = tuple(start.unpack()), Element.named(start.unpack())
    if not element.floating:
        return None
    offset = len(data) - math.prod(shape) * element.size
    if offset - start.tell() not in (2, 3, 5):  # The sizes of msgpack's headers for bytes.
        raise UnreadableError(f"damaged: the shape {shape} does not fit the values that follow it")
    return Tensor("", shape, element.measure(np.frombuffer(data, element.dtype, offset=offset)))


def _name_tensors(node: Any, path: tuple[str, ...]) -> Iterator[Tensor]:
    name = ".".join(path) or "array"
    if isinstance(node, Tensor):
        yield node._replace(name=name)
    elif isinstance(node, dict) and _CHUNKED in node:
        if chunks := list(_name_tensors(node["chunks"], path)):
            shape = tuple(node["shape"].values())
            yield Tensor(name, shape, combine(chunk.stats for chunk in chunks))
    elif isinstance(node, bytes):
        raise UnreadableError(f"{name} holds raw bytes, which is not how Flax encodes an array")
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _name_tensors(child, (*path, str(key)))
