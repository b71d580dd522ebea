"""Keeps a bad step's NaN from reaching the next step through DyNet's memory pool.

On the CPU, `W * x` multiplies the memory of its result by 0 where it should clear it. So what one
graph leaves in the pool turns the next graph's products into NaN, and so on for ever.
"""

from __future__ import annotations

import _dynet
import numpy as np

from nanguard.backends.dynet._internals import graph, library

_BLIND_SPAN = 1 << 20  # floats


def clean_at_renewal() -> None:
    """Not sooner: the script may still read this graph's values, such as its loss."""
    try:
        library.expect(graph.readable(), "the graph")
        graph.on_renewal(graph.pool_cleaner())
    except library.LayoutError:
        graph.on_renewal(_cover_with_zeros)


def clean_products() -> None:
    """For a graph that is evaluated again and again, with new inputs, and never renewed."""
    if graph.readable():
        for index, node in enumerate(graph.nodes()):
            if node.kind == "MatrixMultiply":
                values = graph.value(index, node)
                values[~np.isfinite(values)] = 0.0


def _cover_with_zeros() -> None:
    """The new graph's first node takes the start of the pool, and clears it when evaluated."""
    _dynet.zeros(_BLIND_SPAN)
