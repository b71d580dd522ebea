"""Finds the batch axis, which a trace does not state.

It is the leading axis of the data where that first meets a parameter, followed by shapes.
"""

from __future__ import annotations

import math
from collections import Counter

from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Record, Trace, Value


class BatchAxis:
    """An element's row is (flat index // stride) % size. A stride survives reshaping."""

    def __init__(self, trace: Trace) -> None:
        self.strides: dict[Value, int] = {}
        self.from_data = _depending_on_data(trace)
        entries = _batched_values(trace) if trace.batch_first else _data_entries(trace)
        self.entries = set(entries)
        stated = {value: at for value in entries if (at := _stated_axis(trace, value)) != 0}
        sizes = [value.shape[at] for value, at in stated.items() if at is not None]
        plain = [value for value in entries if value not in stated]
        self.size, axis = (sizes[0], 0) if sizes else _choose_axis(plain, trace.batch_size)
        for value in entries:
            if (at := stated.get(value, axis)) is not None:
                self._seed(value, at)
        for record in () if trace.batch_first else trace.records:
            self._propagate(record)
        for record in () if trace.batch_first else trace.records:
            # Targets may lose their batch axis, to a mask, before they ever meet a parameter.
            if _masks_data(record) and record.inputs[0] in self.from_data:
                self._seed(record.inputs[0], axis)
        self.from_data.update(self.strides)

    def _seed(self, entry: Value, axis: int) -> None:
        pending = [entry]
        while pending:
            value = pending.pop()
            at = min(axis, len(value.shape) - 1)
            if (
                value.shape[at : at + 1] != (self.size,)
                or value in self.strides
                or 0 in value.shape
            ):
                continue
            self.strides[value] = math.prod(value.shape[at + 1 :])
            record = value.producer
            if record is not None:
                # Indexing that drops an axis takes the batch from a data set.
                most = len(value.shape) if record.op in ("move", "gather") else math.inf
                pending += [each for each in record.inputs if len(each.shape) <= most]

    def _propagate(self, record: Record) -> None:
        for source in record.inputs:
            if source not in self.strides:
                continue
            for output in record.outputs:
                if output not in self.strides and 0 not in output.shape:
                    stride = _follow(record, source, output, self.strides[source])
                    if stride:
                        self.strides[output] = stride


def _stated_axis(trace: Trace, value: Value) -> int | None:
    runs = len(trace.runs) if value.shape[: len(trace.runs)] == trace.runs else 0
    return trace.sample_axes.get(value.shape, runs if runs < len(value.shape) else None)


def _masks_data(record: Record) -> bool:
    if record.op != "gather" or len(record.inputs) != 2 or record.inputs[0].learned:
        return False
    source, mask = record.inputs
    return bool(mask.shape) and source.shape[: len(mask.shape)] == mask.shape


def _choose_axis(entries: list[Value], told: int | None) -> tuple[int, int]:
    sizes = Counter(value.shape[0] for value in entries)
    if any(value.shape[1:2] == (told,) and value.shape[0] != told for value in entries):
        return told or 0, 1  # time comes first
    if told in sizes:
        return told or 0, 0
    size = max(sizes, key=sizes.__getitem__, default=0)
    # A few small arrays of a layer's own, such as a power iteration's, must not outvote the data.
    elements = sum(math.prod(value.shape) for value in entries if value.shape[0] == size)
    larger = (each for each in entries if len(each.shape) > 1 and math.prod(each.shape) > elements)
    return next((it.shape[0] for it in larger if it.stats.nan and size not in it.shape), size), 0


def _depending_on_data(trace: Trace) -> set[Value]:
    found = {value for record in trace.records for value in record.inputs if value.role == "input"}
    for record in trace.records:
        if not found.isdisjoint(record.inputs):
            found.update(record.outputs)
    return found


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
            # A batch's own statistics are no batch.
            reduced = record.op in vocabulary.REDUCTIONS and 0 in (record.axes or (0,))
            data.update(record.outputs if given and not reduced else ())
        elif record.phase == "forward":
            if record.op in vocabulary.ELEMENTWISE and record.outputs:
                # Nor is what gets broadcast over it, such as a mask or class weights.
                given = [each for each in given if len(each.shape) == len(record.outputs[0].shape)]
            entries.update((_before_reshaping(value), None) for value in given)
    product = next((each for each in trace.records if each.op == "matmul" and each.inputs), None)
    if not entries and product is not None:  # nothing is known to be a parameter: take `x @ w`
        entries[_before_reshaping(product.inputs[0])] = None
    found = _gather_samples(list(entries or leaves))
    largest = max(found, key=lambda value: math.prod(value.shape), default=None)
    if largest is not None and _is_one_sample(largest) and trace.batch_size is None:
        return []  # What else meets the parameters has channels or positions in front.
    return [value for value in found if value.shape and value.shape[0] > 1]


def _is_one_sample(value: Value) -> bool:
    source = value.producer.inputs[0] if value.producer and value.producer.inputs else None
    reshaped = source is not None and value.producer is not None and value.producer.op == "reshape"
    if source is not None and value.producer is not None and source.shape[1:] == value.shape:
        # JAX takes a batch from a stack, or a device's part, by slicing and then dropping the axis.
        sliced = source.producer is not None and source.producer.op == "move"
        reshaped &= not (sliced or value.producer.context)
    shape = source.shape if source is not None and reshaped else value.shape
    return len(shape) > 2 and shape[0] == 1


def _gather_samples(entries: list[Value]) -> list[Value]:
    """In a loop over samples, each meets the parameters alone: the batch is what they came from."""
    sources = {value: _unstacked_from(value) for value in entries}
    counts = Counter(sources.values())
    whole = {each for each in counts if each is not None and counts[each] == each.shape[0]}
    return list(dict.fromkeys(s if s in whole and s else value for value, s in sources.items()))


def _unstacked_from(value: Value) -> Value | None:
    record = value.producer
    if record is None or record.op != "move" or not record.inputs or len(value.shape) > 1:
        return None
    source = record.inputs[0]
    return source if source.shape and source.shape[1:] == value.shape else None


def _before_reshaping(value: Value) -> Value:
    while value.producer is not None and value.producer.op in ("reshape", "transpose", "cast"):
        if len(value.shape) > 3 and value.shape[0] == 1:
            break  # one image, which was given its batch axis here
        source = value.producer.inputs[0] if value.producer.inputs else None
        if source is None or not source.shape or source.shape[0] == 1:
            break
        if value.producer.op == "reshape" and len(source.shape) == 1 and value.shape[1:] > (1,):
            break  # flat data, given its shape here
        value = source
    return value
