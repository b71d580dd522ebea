"""Turns DyNet's live graph into a trace."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import _dynet

from nanguard.backends.dynet._explain.backward import Backward
from nanguard.backends.dynet._explain.forward import Forward
from nanguard.backends.dynet._explain.lines import lines
from nanguard.backends.dynet._explain.tables import ParameterNames
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._protect.parameters import Parameters
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.replay.recorder import Recorder
from nanguard.reporting.failures import WarnOnError


class DyNetRecorder(Recorder):
    """The graph keeps its operations and values, so only their lines are recorded as they run."""

    def __init__(
        self, collections: Sequence[Parameters] = (), warn_on_error: WarnOnError | None = None
    ) -> None:
        super().__init__(Trace("dynet"), warn_on_error)
        self.trace.batch_first = True
        self.trace.inexact = "which saw only the last graph before the update"
        self._names = ParameterNames(collections)
        self._values: dict[int, Value] = {}

    def attach(self, undo: contextlib.ExitStack) -> None:
        undo.enter_context(lines.following())

    def value_of(self, array: Any) -> Value | None:
        index = index_of(array)
        return None if index is None else self._values.get(index)

    def read(self, losses: Sequence[int], root: int | None) -> None:
        """Records the losses, the root of the backward pass, and if those are finite, gradients."""
        with self.own_work():
            nodes = graph.nodes()
            ends = [*losses, *([] if root is None else [root])]
            forward = Forward(self.trace, nodes, lines.sites(nodes), self._names)
            forward.record(_ancestors(nodes, ends))
            self._values = forward.values
            for index in ends:
                self.trace.target(Role.LOSS, forward.values[index])
            if root is not None and not is_bad(self.trace):
                Backward(forward, _ancestors(nodes, [root])).record()


def trace_graph(
    collections: Sequence[Parameters], warn_on_error: WarnOnError, losses: Sequence[int] = ()
) -> Trace | None:
    if not graph.readable():
        return None
    recorder = DyNetRecorder(collections, warn_on_error)
    recorder.read(losses, graph.root())
    return recorder.result()


def index_of(expression: Any) -> int | None:
    """The node of an expression of this graph."""
    is_expression = isinstance(expression, _dynet.Expression)
    found = is_expression and re.fullmatch(r"expression (\d+)/(\d+)", str(expression))
    return int(found[1]) if found and int(found[2]) == _dynet.cg_version() else None


def is_bad(trace: Trace) -> bool:
    return any(value.marks is not None for _, value in trace.targets)


def _ancestors(nodes: Sequence[graph.Node], ends: Iterable[int]) -> list[int]:
    reached = set(ends)
    for index in range(max(reached, default=-1), -1, -1):
        if index in reached:
            reached.update(nodes[index].args)
    return sorted(reached)
