"""Which rows of the batch some bad elements belong to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from nanguard.core.scan import to_numpy
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.batch_axis import BatchAxis
from nanguard.diagnosis.blame import Link
from nanguard.diagnosis.trace import Record, Trace, Value, broadcasts_to

Rows = tuple[list[int], int]  # and the size of the batch

_MOST_LABELLED = 200


def find_rows(trace: Trace, origins: Sequence[Link]) -> Rows | None:
    batch = BatchAxis(trace)
    labels = _Labels(batch)
    rows = sorted({row for origin in origins for row in _rows_of(origin, batch, labels)})
    along_axis = (rows, batch.size) if rows else None
    if trace.batch_first and along_axis:
        return along_axis
    return _rows_of_a_list(trace, origins, batch) or along_axis


def _rows_of(origin: Link, batch: BatchAxis, labels: _Labels) -> list[int]:
    forward = origin.value.producer and origin.value.producer.forward
    if forward and not any(value in batch.from_data for value in forward.outputs):
        return []  # a fault in the weights alone, whatever its derivative is multiplied by
    for link in origin.path():
        found = labels.of(link.value) if link is origin or link.value in batch.strides else None
        if found is not None:
            rows = [int(label) - 1 for label in np.unique(found[link.focus]) if label]
            # Downstream of the origin, all rows means that something has mixed them.
            return rows if link is origin or len(rows) < batch.size else []
    return []


class _Labels:
    """Each element's row, counted from 1, with 0 for none.

    Indexing by a mask leaves no batch axis. There the labels are made upstream, where there
    still is one, and sent through the same operations.
    """

    def __init__(self, batch: BatchAxis) -> None:
        self._batch = batch
        self._known: dict[Value, np.ndarray | None] = {}

    def of(self, value: Value) -> np.ndarray | None:
        stride, record = self._batch.strides.get(value), value.producer
        if stride is not None:
            size = math.prod(value.shape)
            cycle = np.arange(1, self._batch.size + 1, dtype=np.int32).repeat(stride)
            return np.resize(cycle, size).reshape(value.shape)
        if value not in self._known and record is not None and len(self._known) < _MOST_LABELLED:
            self._known[value] = None
            if value in self._batch.from_data and 0 not in value.shape:
                self._known[value] = self._derive(record, value)
        return self._known.get(value)

    def _derive(self, record: Record, value: Value) -> np.ndarray | None:
        if record.remap is not None:
            return self._moved(record, value)
        for source in record.inputs:
            labels = self.of(source)
            if labels is None:
                continue
            if record.op in vocabulary.ELEMENTWISE and broadcasts_to([source.shape], value.shape):
                return np.broadcast_to(labels, value.shape)
            if record.op == "reshape" and labels.size == math.prod(value.shape):
                return labels.reshape(value.shape)
            if labels.min() == labels.max():
                return np.full(value.shape, labels.max())
            if value.shape and value.shape[0] == source.shape[0]:
                by_row = labels.reshape(len(labels), -1)
                if (by_row == by_row[:, :1]).all():
                    return by_row[:, 0].repeat(math.prod(value.shape[1:])).reshape(value.shape)
        return None

    def _moved(self, record: Record, value: Value) -> np.ndarray | None:
        assert record.remap is not None
        given = [self.of(each) if each.dtype else None for each in record.inputs]
        if all(each is None for each in given):
            return None
        filled = [
            np.zeros(source.shape) + (0 if labels is None else labels) if source.dtype else None
            for source, labels in zip(record.inputs, given, strict=True)
        ]
        try:
            moved = to_numpy(record.remap(filled)[record.outputs.index(value)])
        except Exception:  # no rows are better than no diagnosis
            return None
        return np.where((moved > 0) & (moved <= self._batch.size), moved, 0).reshape(value.shape)


def _rows_of_a_list(trace: Trace, origins: Sequence[Link], batch: BatchAxis) -> Rows | None:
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
            terms = _terms_per_sample(record)  # The last such list is the outermost.
            if terms and not _share_a_batch(record.inputs[::terms], batch):
                samples, size = sorted({row // terms for row in rows}), len(record.inputs) // terms
                found = (samples, size) if len(samples) < size else None
    return found


def _share_a_batch(terms: Sequence[Value], batch: BatchAxis) -> bool:
    """Terms for heads, layers or time steps come from the same data, and samples do not."""
    if not batch.entries:
        return False
    first, last = (_ancestors(each) & batch.entries for each in (terms[0], terms[-1]))
    whole = any(each.shape[0] == len(terms) for each in first)  # which the list takes apart
    return bool(first and last) and (first <= last or last <= first) and not whole


def _ancestors(value: Value) -> set[Value]:
    found, pending = {value}, [value]
    while pending:
        record = pending.pop().producer
        new = set(record.inputs if record else ()) - found
        found |= new
        pending += new
    return found


def _terms_per_sample(record: Record) -> int | None:
    """None unless the record joins the scalar losses of several samples."""
    if record.op not in ("add_n", "move") or any(math.prod(v.shape) != 1 for v in record.inputs):
        return None
    makers = [each.producer and (each.producer.site, each.producer.op) for each in record.inputs]
    if len(set(makers)) > len(makers) // 2:  # the terms of one loss are all different
        return None
    periods = range(1, len(makers) // 2 + 1)
    return next((p for p in periods if makers == makers[:p] * (len(makers) // p)), 1)
