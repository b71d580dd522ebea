"""NumPy arrays that lie inside a PyTorch checkpoint's pickle, read from their stand-ins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nanguard.checkpoints.elements import Element
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers.inert import StandIn
from nanguard.checkpoints.tensors import Tensor


def is_array(node: StandIn) -> bool:
    """Whether it is an array of numbers. One of objects is a container like any other."""
    if not node.maker.startswith("numpy."):
        return False
    if node.maker.endswith("._reconstruct"):
        return not isinstance(_parts(node)[2], list)
    return node.maker.endswith("._frombuffer")


def read_array(array: StandIn, name: str) -> Iterator[Tensor]:
    shape, dtype, data = _parts(array)
    kind, (_, byteorder, _, fields, *_) = dtype.args[0], dtype.states[0]
    if fields:
        raise UnreadableError(f"{name} is a pickled array of records, which is not read")
    # ml_dtypes gives a class where NumPy gives a code such as "f4".
    kind = kind if isinstance(kind, str) else kind.maker.rpartition(".")[2]
    element = Element.named(kind, byteorder)
    if element.floating:
        values = np.frombuffer(_as_bytes(data), element.dtype)
        yield Tensor(name, tuple(shape), element.measure(values))


def _parts(array: StandIn) -> tuple[Any, Any, Any]:
    if array.maker.endswith("._frombuffer"):
        data, dtype, shape = array.args[:3]
    else:
        _, shape, dtype, _, data = array.states[0]
    return shape, dtype, data


def _as_bytes(data: Any) -> bytes:
    """Protocol 2 has no bytes: Python 3 writes a call that encodes text, Python 2 the text."""
    if isinstance(data, StandIn):
        data = data.args[0] if data.args else b""
    return data.encode("latin1") if isinstance(data, str) else data
