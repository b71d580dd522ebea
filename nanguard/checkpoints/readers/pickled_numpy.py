"""NumPy and JAX arrays that lie inside a pickle, read from their stand-ins."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from nanguard.checkpoints.archives import size_of
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.elements import Element
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers.nodes import Global, StandIn, as_sizes, as_text, open_bytes
from nanguard.checkpoints.tensors import Tensor, measure_stream

_JAX = "jax._src.array._reconstruct_array"


def is_array(node: StandIn) -> bool:
    """Whether it is an array of numbers. One of objects is a container like any other."""
    if node.maker.startswith("numpy.") and node.maker.endswith("._reconstruct"):
        return not isinstance(_parts(node)[2], list)
    return node.maker == _JAX or (node.maker.startswith("numpy.") and "._frombuffer" in node.maker)


def objects_in(node: StandIn) -> Any:
    """The items of an array of objects, or its one item; None for anything else."""
    if not (node.maker.startswith("numpy.") and node.maker.endswith("._reconstruct")):
        return None
    shape, _, items = _parts(node)
    return items[0] if len(items) == 1 and not shape else items


def read_array(array: StandIn, name: str, budget: Budget) -> Iterator[Tensor]:
    shape, dtype, data = _parts(array)
    element, shape = _element_of(dtype, name), as_sizes(shape)
    if element.floating:
        count = math.prod(shape)
        with open_bytes(data, budget) as file:
            if size_of(file) != count * element.size:
                raise UnreadableError(f"damaged: the values of {name} do not fit its shape")
            budget.spend_bytes(count * element.size)
            yield Tensor(name, shape, measure_stream(file, element, count, name))


def _element_of(dtype: Any, name: str) -> Element:
    kind, (_, byteorder, _, fields) = dtype.args[0], dtype.states[-1][:4]
    if fields:
        raise UnreadableError(f"{name} is a pickled array of records, which is not read")
    # ml_dtypes gives a class where NumPy gives a code such as "f4".
    kind = kind.name.rpartition(".")[2] if isinstance(kind, Global) else as_text(kind)
    if not kind.isidentifier() or byteorder not in ("<", ">", "=", "|"):
        raise UnreadableError(f"damaged: {name} has no valid type")
    return Element.named(kind, byteorder)


def _parts(array: StandIn) -> tuple[Any, Any, Any]:
    if array.maker.endswith("._frombuffer"):
        data, dtype, shape = array.args[:3]
    elif array.maker == _JAX or array.states:
        _, shape, dtype, _, data = (array.states[-1] if array.states else array.args[2])[:5]
    else:
        raise UnreadableError("damaged: an array in its pickle has no values")
    return shape, dtype, data
