"""Which rows of the batch some bad elements belong to.

A trace does not say which axis is the batch. It is taken to be the leading axis of the data
where that first meets a parameter, and followed from there by shapes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.blame import Link
from nanguard.diagnosis.trace import Record, Trace, Value

Rows = tuple[list[int], int]  # and the size of the batch


def find_rows(trace: Trace, origins: Sequence[Link]) -> Rows | None:
    batch = _BatchAxis(trace)
    rows = sorted({row for origin in origins for row in batch.rows_of(origin)})
    along_axis = (rows, batch.size) if rows else None
    if trace.batch_first and batch.size:
        return along_axis
    return _rows_of_a_list(trace, origins) or along_axis


class _BatchAxis:
    """For each value, the stride of its batch axis: an element's row is (index // stride) % size.

    A stride, unlike an axis, survives reshaping.
    """

    def __init__(self, trace: Trace) -> None:
        entries = _batched_values(trace) if trace.batch_first else _data_entries(trace)
        votes = Counter(value.shape[0] for value in entries).most_common(1)
        self.size = votes[0][0] if votes else 0
        self._strides: dict[Value, int] = {}
        for value in entries:
            self._seed(value)
        for record in () if trace.batch_first else trace.records:
            self._propagate(record)

    def rows_of(self, origin: Link) -> list[int]:
        for link in origin.path():
            if link.value in self._strides:
                rows = np.unique(
                    np.flatnonzero(link.focus) // self._strides[link.value] % self.size
                )
                # Downstream of the origin, all rows means that something has mixed them.
                return rows.tolist() if link is origin or len(rows) < self.size else []
        return []

    def _seed(self, entry: Value) -> None:
        pending = [entry]
        while pending:
            value = pending.pop()
            if value.shape[:1] != (self.size,) or value in self._strides or 0 in value.shape:
                continue
            self._strides[value] = math.prod(value.shape[1:])
            record = value.producer
            if record is not None:
                # Indexing that drops an axis takes the batch from a data set.
                picks = record.op in ("move", "gather")
                pending += [
                    v for v in record.inputs if not picks or len(v.shape) <= len(value.shape)
                ]

    def _propagate(self, record: Record) -> None:
        for source in record.inputs:
            if source not in self._strides:
                continue
            for output in record.outputs:
                if output not in self._strides and 0 not in output.shape:
                    stride = _follow(record, source, output, self._strides[source])
                    if stride:
                        self._strides[output] = stride


def _follow(record: Record, source: Value, output: Value, stride: int) -> int | None:
    before, after = source.shape, output.shape
    if before == after and record.op != "transpose":
        return stride
    if record.op == "reshape" and math.prod(before) == math.prod(after):
        return stride
    axis = next((a for a in range(len(before)) if math.prod(before[a + 1 :]) <= stride), None)
    if axis is None:
        return None
    target = _follow_axis(record, before, after, axis)
    if target is None or not 0 <= target < len(after) or after[target] != before[axis]:
        return None
    return stride // math.prod(before[axis + 1 :]) * math.prod(after[target + 1 :])


def _follow_axis(
    record: Record, before: tuple[int, ...], after: tuple[int, ...], axis: int
) -> int | None:
    axes = None if record.axes is None else [each % len(before) for each in record.axes]
    if record.op in vocabulary.ELEMENTWISE:
        return axis + len(after) - len(before)
    if record.op == "transpose" and axes is not None and axis in axes:
        return axes.index(axis)
    if record.op in vocabulary.REDUCTIONS and axes is not None:
        dropped = 0 if len(after) == len(before) else sum(each < axis for each in axes)
        return None if axis in axes else axis - dropped
    if after[axis : axis + 1] == before[axis : axis + 1]:
        return axis
    return after.index(before[axis]) if after.count(before[axis]) == 1 else None


def _batched_values(trace: Trace) -> list[Value]:
    values = (value for record in trace.records for value in (*record.inputs, *record.outputs))
    return [value for value in values if value.shape and value.shape[0] > 1]


def _data_entries(trace: Trace) -> list[Value]:
    """The data as it was before being reshaped to meet a parameter; with none, all inputs."""
    data: set[Value] = set()
    leaves: dict[Value, None] = {}
    entries: dict[Value, None] = {}
    for record in trace.records:
        leaves.update((value, None) for value in record.inputs if value.role == "input")
        given = [value for value in record.inputs if value.role == "input" or value in data]
        if not any(value.learned for value in record.inputs):
            data.update(record.outputs if given else ())
        elif record.phase == "forward":
            entries.update((_before_reshaping(value), None) for value in given)
    return [value for value in entries or leaves if value.shape and value.shape[0] > 1]


def _before_reshaping(value: Value) -> Value:
    while value.producer is not None and value.producer.op in ("reshape", "transpose", "cast"):
        source = value.producer.inputs[0] if value.producer.inputs else None
        if source is None or not source.shape or source.shape[0] == 1:
            break
        if value.producer.op == "reshape" and len(source.shape) == 1 and value.shape[1:] > (1,):
            break  # flat data, given its shape here
        value = source
    return value


def _rows_of_a_list(trace: Trace, origins: Sequence[Link]) -> Rows | None:
    """Where each sample has its own loss and a list of them is summed, a row is a list index."""
    tainted: set[Value] = set()
    for origin in origins:
        forward = origin.value.producer and origin.value.producer.forward
        tainted.update(forward.outputs if forward else [origin.value])
    found = None
    for record in trace.records:
        rows = [row for row, value in enumerate(record.inputs) if value in tainted]
        if rows and record.phase == "forward":
            tainted.update(record.outputs)
            if _joins_samples(record):  # the last such list is the outermost
                found = (rows, len(record.inputs)) if len(rows) < len(record.inputs) else None
    return found


def _joins_samples(record: Record) -> bool:
    if record.op not in ("add_n", "move") or len(record.inputs) < 2:
        return False
    makers = {
        value.producer and (value.producer.site, value.producer.op) for value in record.inputs
    }
    alike = len(makers) <= len(record.inputs) // 2  # unlike the terms of one loss
    return alike and all(math.prod(value.shape) == 1 for value in record.inputs)
