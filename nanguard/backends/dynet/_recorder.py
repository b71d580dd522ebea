"""Turns DyNet's live graph into a trace. Nothing is replayed: that would move faults of memory."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import _dynet

from nanguard.backends.dynet import _pool
from nanguard.backends.dynet._backward import Backward
from nanguard.backends.dynet._forward import Forward
from nanguard.backends.dynet._gate import is_bad_norm
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._lines import lines
from nanguard.core.measurements import Role
from nanguard.core.scan import measure, to_numpy
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace


def index_of(expression: Any) -> int | None:
    """The node of an expression of this graph."""
    is_expression = isinstance(expression, _dynet.Expression)
    found = is_expression and re.fullmatch(r"expression (\d+)/(\d+)", str(expression))
    return int(found[1]) if found and int(found[2]) == _dynet.cg_version() else None


def trace_graph(names: Mapping[Any, str], losses: Sequence[int] = ()) -> Trace | None:
    """The losses, the root of the backward pass, and if those are finite, the gradients."""
    return _trace(names, losses, graph.root()) if graph.readable() else None


def trace_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> Trace:
    """`fn` may return expressions, or numbers that it took from the graph."""
    version, size, earlier_root = _state_of_graph()
    result = None
    with lines.following():
        try:
            result = fn(*args, **kwargs)
        except RuntimeError as error:
            if not is_bad_norm(error):
                raise
    results = [each for _, each in leaves(result, strict=False) if not _is_stale(each)]
    bad = [each for each in results if not measure(each).finite]
    trace = Trace("dynet")
    if graph.readable():
        root = graph.root()
        if (version, earlier_root) == (_dynet.cg_version(), root) and graph.node_count() > size:
            root = None  # `fn` only added to a graph that had been derived before
        ends = [index for index in map(index_of, bad) if index is not None]
        if bad and not ends and root is None and graph.evaluated_count():
            ends = [graph.evaluated_count() - 1]
        trace = _trace({}, ends, root)
    if bad and not is_bad(trace):
        outside = trace.record("other", [], [], [to_numpy(bad[0])], name="code outside the graph")
        trace.target(Role.LOSS, outside.outputs[0])
    _pool.clean_at_renewal()  # or the next call would be blamed for what this one left
    return trace


def _state_of_graph() -> tuple[int, int, int | None]:
    size, root = (graph.node_count(), graph.root()) if graph.readable() else (0, None)
    return _dynet.cg_version(), size, root


def _trace(names: Mapping[Any, str], losses: Sequence[int], root: int | None) -> Trace:
    trace, nodes = Trace("dynet"), graph.nodes()
    trace.batch_first = True
    trace.inexact = "which saw only the last graph before the update"
    ends = [*losses, *([] if root is None else [root])]
    forward = Forward(trace, nodes, lines.sites(nodes), names)
    forward.record(_ancestors(nodes, ends))
    for index in ends:
        trace.target(Role.LOSS, forward.values[index])
    if root is not None and not is_bad(trace):
        Backward(forward, _ancestors(nodes, [root])).record()
    return trace


def _is_stale(result: Any) -> bool:
    return str(result).startswith("expression ") and index_of(result) is None


def is_bad(trace: Trace) -> bool:
    return any(value.marks is not None for _, value in trace.targets)


def _ancestors(nodes: Sequence[graph.Node], ends: Iterable[int]) -> list[int]:
    reached = set(ends)
    for index in range(max(reached, default=-1), -1, -1):
        if index in reached:
            reached.update(nodes[index].args)
    return sorted(reached)
