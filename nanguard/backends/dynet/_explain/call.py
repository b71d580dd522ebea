"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import _dynet

from nanguard.backends.dynet._explain.recorder import DyNetRecorder, index_of, is_bad
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._protect import pool
from nanguard.backends.dynet._protect.gate import is_bad_norm
from nanguard.core.measurements import Role
from nanguard.core.scan import measure, to_numpy
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    """`fn` may return expressions, or numbers that it took from the graph."""
    version, size, earlier_root = _state_of_graph()
    result = None
    with DyNetRecorder() as recorder:
        try:
            result = fn(*args, **kwargs)
        except RuntimeError as error:
            if not is_bad_norm(error):
                raise
    results = [each for _, each in leaves(result, strict=False) if not _is_stale(each)]
    bad = [each for each in results if not measure(each).finite]
    if graph.readable():
        root = graph.root()
        if (version, earlier_root) == (_dynet.cg_version(), root) and graph.node_count() > size:
            root = None  # `fn` only added to a graph that had been derived before
        ends = [index for index in map(index_of, bad) if index is not None]
        if bad and not ends and root is None and graph.evaluated_count():
            ends = [graph.evaluated_count() - 1]
        recorder.read(ends, root)
    trace = recorder.trace
    if bad and not is_bad(trace):
        outside = trace.record("other", [], [], [to_numpy(bad[0])], name="code outside the graph")
        trace.target(Role.LOSS, outside.outputs[0])
    pool.clean_at_renewal()  # or the next call would be blamed for what this one left
    return recorder.result()


def _state_of_graph() -> tuple[int, int, int | None]:
    size, root = (graph.node_count(), graph.root()) if graph.readable() else (0, None)
    return _dynet.cg_version(), size, root


def _is_stale(result: Any) -> bool:
    return str(result).startswith("expression ") and index_of(result) is None
