"""The blame walk: backward from a bad loss or gradient, to where its bad elements were born.

Going forward to the first non-finite operation would blame every harmless mask.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from nanguard.diagnosis.marks import FINITE, NAN, NEGINF, POSINF
from nanguard.diagnosis.sources import Mask, find_sources
from nanguard.diagnosis.trace import Record, Value


class Link:
    """Some bad elements of a value, and the next value on their way to the target."""

    def __init__(self, value: Value, focus: Mask, onward: Link | None) -> None:
        self.value = value
        self.onward = onward
        kinds = value.kinds()[focus]
        self.kinds = {kind for kind in (NAN, POSINF, NEGINF) if (kinds == kind).any()}
        self._bits = np.packbits(focus)

    @property
    def focus(self) -> Mask:
        size = math.prod(self.value.shape)
        return np.unpackbits(self._bits, count=size).view(bool).reshape(self.value.shape)

    def path(self) -> Iterator[Link]:
        link: Link | None = self
        while link is not None:
            yield link
            link = link.onward

    def consumers(self) -> Iterator[Record]:
        """The operations that these elements pass through."""
        for link in itertools.islice(self.path(), 1, None):
            if link.value.producer is not None:
                yield link.value.producer


def find_origins(targets: Sequence[Value]) -> list[Link]:
    """Every birthplace of the targets' bad elements, likeliest culprit first."""
    pending: dict[Value, tuple[Mask, Link | None]] = {}
    latest_first: list[tuple[int, int, Value]] = []
    tiebreak = itertools.count()

    def visit(value: Value, focus: Mask, onward: Link | None) -> None:
        if value in pending:
            # The earliest consumer comes last, and makes the path that is shown.
            pending[value] = (pending[value][0] | focus, onward or pending[value][1])
        elif focus.any():
            pending[value] = (focus, onward)
            heapq.heappush(latest_first, (-_position(value), next(tiebreak), value))

    for target in targets:
        visit(target, np.asarray(target.kinds() > FINITE), None)
    origins = []
    while latest_first:
        value = heapq.heappop(latest_first)[2]
        focus, onward = pending.pop(value)
        link = Link(value, np.asarray(focus), onward)
        if value.producer is None:
            origins.append(link)
            continue
        inherited, born = find_sources(value.producer, value, np.asarray(focus))
        if born.any():
            origins.append(Link(value, np.asarray(born), onward))
        for source, mask in inherited:
            if mask.any():
                visit(source, mask, link)
    return sorted(origins, key=lambda link: (looks_deliberate(link), _position(link.value)))


def looks_deliberate(origin: Link) -> bool:
    """Whether the origin is probably a mask: Inf that no parameter had a part in making."""
    value, record = origin.value, origin.value.producer
    if NAN in origin.kinds:
        return False
    if record is None:
        return value.role != "input" or origin.kinds == {NEGINF}
    if record.op in ("constant", "where", "move") or is_restriction(origin):
        return True
    return not value.learned and origin.kinds == {NEGINF}


def is_restriction(origin: Link) -> bool:
    """A log_softmax that gives -inf for modest scores was told to leave those classes out."""
    record = origin.value.producer
    if record is None or record.op != "log_softmax" or origin.kinds != {NEGINF}:
        return False
    return all(each.stats.absmax < 1e4 for each in record.inputs)


def _position(value: Value) -> int:
    return -1 if value.producer is None else value.producer.index
