"""Which line of the user's code made each node of the graph.

DyNet's operators cannot be wrapped, so a trace function watches the graph grow from line to line.
That is too slow to leave on. It gets a small share of the running time, and the graphs that it
misses are matched, node by node, against those that it saw. A stretch of following starts with a
graph and ends at its update, so that no trace function outlives the training.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import _dynet

from nanguard.backends.dynet._explain.matching import SiteMatcher
from nanguard.backends.dynet._internals import graph
from nanguard.core.sites import Site, is_user_file, site_among

Place = tuple[str, int]

# An event costs up to 3 microseconds in a real step, so this rate is a hundredth of the time.
_EVENTS_PER_SECOND, _MOST_CREDIT, _LONGEST_STRETCH = 3_000, 6_000, 200_000
_EVENTS_PER_NODE_LEARNT = 8
_FREE_GRAPHS, _FREE_EVENTS = 32, 200_000
_CALLS_PER_CLOCK = 16  # reading it is a system call


class Lines:
    def __init__(self) -> None:
        self.busy = False  # from the start of a stretch until `learn`
        self.may_be_reverted = False  # set at each update, after which the graph goes unseen
        self._version = -1
        self._count = self._calls = self._count_at_update = 0
        # For runs of the graph's nodes: where each ends, and its line if that was seen.
        self._runs: list[tuple[int, Place | None]] = []
        self._place: Place | None = None
        self._follows = is_user_file
        self._credit: float = _MOST_CREDIT
        self._credited_at = time.process_time()
        self._events = self._free_graphs = self._free_events = 0
        self._limit: float = _LONGEST_STRETCH
        self._saw_a_node = self._unlearnt = self._pinned = False
        self._known_orders: set[tuple[Place | None, Place | None]] = set()
        self._matcher = SiteMatcher()
        self._next_graph: tuple[weakref.ref[object], bool] | None = None  # who asked, and `always`
        self._call_hook, self._line_hook = self._on_call, self._on_line  # bound once, for `is`

    def expect_news(self) -> None:
        """Lets the next few graphs be followed whatever the time, as when a model is new."""
        self._free_graphs, self._free_events = _FREE_GRAPHS, _FREE_EVENTS

    def affordable(self) -> bool:
        self._calls += 1
        if self._calls % _CALLS_PER_CLOCK == 0:
            now = time.process_time()
            earned = (now - self._credited_at) * _EVENTS_PER_SECOND
            self._credit, self._credited_at = min(self._credit + earned, _MOST_CREDIT), now
        return self._credit > 0 or (self._free_graphs > 0 and self._free_events > 0)

    def follow(self, always: bool = False) -> None:
        """Starts a stretch if time allows, and if no debugger or coverage tool is tracing."""
        if self.busy:
            self.pause()
        if (always or self.affordable()) and sys.gettrace() is None and graph.readable():
            self._start(sys._getframe(1), float("inf") if always else _LONGEST_STRETCH)
        else:
            self._version = -1  # After a cg_revert, unseen nodes would pass for those seen.

    def follow_next_graph(self, asker: object, always: bool) -> None:
        """Starts a stretch inside the next `renew_cg`, unless `asker` has been freed by then."""
        if self._next_graph is None:
            graph.on_renewal(self._on_renewal)
        self._next_graph = weakref.ref(asker), always

    def graph_is_rebuilt(self) -> bool:
        """Asked at the updates of a graph that is not renewed: whether its size has changed."""
        before = self._count_at_update
        self._count_at_update = graph.node_count() if graph.readable() else 0
        return 0 < before != self._count_at_update

    def pause(self) -> None:
        if not self._pinned:
            self._stop(sys._getframe(1))

    def cancel(self) -> None:
        """Ends this stretch, and calls off the next."""
        self._next_graph = None
        self.pause()
        self.busy = self._pinned

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follows every line of the calls in its body, setting any other trace function aside."""
        if self._pinned or not graph.readable():
            yield
            return
        self.pause()
        other = sys.gettrace()
        self._start(None, float("inf"))
        self._pinned = True
        try:
            yield
        finally:
            self._stop(None)
            self.busy = self._pinned = False
            sys.settrace(other)

    def learn(self) -> None:
        """Remembers the graph, if it has a line or an order of lines that is new."""
        self.busy = self._pinned
        if not self._unlearnt or self._version != _dynet.cg_version():
            return
        self._unlearnt = False
        self._free_graphs -= 1
        places = [place for _, place in self._runs]
        orders = set(zip([None, *places], places, strict=False))
        if not orders <= self._known_orders:
            self._known_orders |= orders
            nodes = graph.nodes()
            self._matcher.learn(nodes, self._seen(len(nodes)))
            self._charge(_EVENTS_PER_NODE_LEARNT * len(nodes))

    def sites(self, nodes: Sequence[graph.Node]) -> list[Site | None]:
        self._forget_if_reverted()
        seen = self._seen(len(nodes))
        if all(seen):
            return seen
        return [own or match for own, match in zip(seen, self._matcher.match(nodes), strict=True)]

    def _forget_if_reverted(self) -> None:
        """After a `cg_revert` that was not followed, new nodes would pass for those seen."""
        if self.may_be_reverted and graph.node_count() != self._count:
            self._version = -1

    def _on_renewal(self) -> None:
        self._count_at_update = 0
        request, self._next_graph = self._next_graph, None
        if request is not None and request[0]() is not None:
            self.follow(request[1])

    def _free(self) -> bool:
        return self._free_graphs > 0 and self._free_events > 0

    def _charge(self, events: int) -> None:
        if self._free():
            self._free_events -= events
        elif not self._pinned:
            self._credit -= min(events, _LONGEST_STRETCH)

    def _seen(self, count: int) -> list[Site | None]:
        sites: list[Site | None] = []
        for end, place in self._runs if self._version == _dynet.cg_version() else ():
            sites += [place and Site(*place)] * (end - len(sites))
        return (sites + [None] * count)[:count]

    def _start(self, frame: FrameType | None, limit: float) -> None:
        self._forget_if_reverted()
        self.busy, self.may_be_reverted, self._follows = True, False, is_user_file
        if self._place_of(sys._getframe(1)) is None:  # all code is installed, as with `-m package`
            self._follows = _is_no_machinery
        self._place, self._events, self._limit = None, 0, limit
        self._note_growth()
        self._place = self._place_of(frame)
        while frame is not None:
            if frame.f_trace is None and self._follows(frame.f_code.co_filename):
                frame.f_trace = self._line_hook
            frame = frame.f_back
        sys.settrace(self._call_hook)

    def _stop(self, frame: FrameType | None) -> None:
        while frame is not None:
            if frame.f_trace is self._line_hook:
                frame.f_trace = None
            frame = frame.f_back
        if sys.gettrace() is not self._call_hook:  # It has stopped, or a debugger has taken over.
            return
        sys.settrace(None)
        self._note_growth()
        if self._saw_a_node:  # loading the data must not use up the first graphs' share
            self._charge(self._events)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._events += 1
        if self._events > self._limit:
            self._stop(frame)
        elif self._follows(frame.f_code.co_filename):
            return self._line_hook
        return None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> None:
        if graph.node_count() != self._count or _dynet.cg_version() != self._version:
            self._note_growth()
        if event == "return":
            self._place = self._place_of(frame.f_back)
        else:
            self._place = frame.f_code.co_filename, frame.f_lineno
        self._events += 1
        if self._events > self._limit and sys.gettrace() is self._call_hook:
            self._stop(frame)

    def _place_of(self, frame: FrameType | None) -> Place | None:
        while frame is not None and not self._follows(frame.f_code.co_filename):
            frame = frame.f_back
        return frame and (frame.f_code.co_filename, frame.f_lineno)

    def _note_growth(self) -> None:
        """Gives the nodes made since the last event to the line that was running."""
        count, version = graph.node_count(), _dynet.cg_version()
        if version != self._version:
            self._version, self._count, self._runs = version, 0, []
        if count > self._count:
            self._runs.append((count, self._place))
            if self._place is not None:
                self._saw_a_node = self._unlearnt = True
        while self._runs and self._runs[-1][0] > count:  # after cg_revert
            _, place = self._runs.pop()
            if (self._runs[-1][0] if self._runs else 0) < count:
                self._runs.append((count, place))
        self._count = count


@functools.lru_cache(maxsize=4096)
def _is_no_machinery(file: str) -> bool:
    return site_among([(file, 0, "")]) is not None


lines = Lines()  # DyNet has one graph for each process
