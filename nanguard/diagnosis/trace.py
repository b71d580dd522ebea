"""The one trace format: a step as neutral records that hold statistics, not activations."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nanguard.core.measurements import Role
from nanguard.core.scan import measure, to_numpy
from nanguard.core.sites import Site
from nanguard.core.stats import Stats
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.limits import current_limit
from nanguard.diagnosis.marks import FINITE, NAN, NEGINF, POSINF, Marks

# Applies a move to other arrays: one float64 array for each input, of that input's shape, gives
# one array for each output. It serves to follow bad elements and rows, and must not hold on to
# activations. It gets None for an integer or boolean input, and uses the original.
Remap = Callable[[list["np.ndarray | None"]], Sequence[Any]]

_INEXACT = re.compile(r"(b?float|complex)\w*")
_CLEAN = Stats()


class Finding(NamedTuple):
    """A cause. Recorders attach one where only they have the facts, as for CTC's lengths."""

    cause: str
    detail: str
    rows: list[int] | None = None
    remedy: str | None = None  # a key of `fixes.FIXES` that is more specific than the cause
    batch_size: int | None = None


@dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: str | None  # None for integers and booleans
    stats: Stats
    marks: Marks | None
    learned: bool  # whether it depends on a parameter
    producer: Record | None = None
    role: str | None = None  # of a leaf: "input", "parameter", "state" or "constant"
    name: str = ""

    def kinds(self) -> np.ndarray:
        return np.zeros(self.shape, np.int8) if self.marks is None else self.marks.kinds()


@dataclass(eq=False, slots=True)
class Record:
    op: str
    name: str
    phase: str
    site: Site | None
    module: str | None
    inputs: Sequence[Value]
    forward: Record | None
    axes: Sequence[int] | None
    context: str | None
    index: int
    outputs: list[Value] = field(default_factory=list)
    remap: Remap | None = None
    finding: Finding | None = None
    # The operands of one bad element, by its kind and whether those operands were all finite.
    example_operands: dict[tuple[int, bool], tuple[float, ...]] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return all(output.marks is None for output in self.outputs)


class Reader:
    """How a trace looks into arrays. An adapter may spare its devices the copy to the host."""

    def marks(self, array: Any, stats: Stats) -> Marks:
        return Marks(to_numpy(array), stats)

    def element(self, operand: Any, shape: tuple[int, ...], position: int) -> float:
        """The one at a flat position, once the operand is broadcast to `shape`."""
        return float(np.broadcast_to(to_numpy(operand), shape).flat[position].real)

    def may_copy(self, size: int) -> bool:
        """Whether so many more bytes may come from a device."""
        return True


class Trace:
    """Arrays may be of any framework and dtype, or Python numbers. None of them is kept."""

    def __init__(self, framework: str, reader: Reader | None = None) -> None:
        self.framework = framework
        self.reader = reader or Reader()
        self._limit = current_limit()  # taken now, since backward may run on another thread
        self.records: list[Record] = []
        self.targets: list[tuple[Role, Value]] = []
        # Why a clean replay proves nothing, as the end of a sentence: "which ran without XLA".
        self.inexact: str | None = None
        # Where the framework knows its batch axis, the recorder puts it first in every value.
        self.batch_first = False
        self.batch_size: int | None = None  # where an operation states it, as an RNN does
        # By the shape of some data, its axis of samples, where a product with weights shows it.
        # None if it has only features or channels.
        self.sample_axes: dict[tuple[int, ...], int | None] = {}
        self.runs: tuple[int, ...] = ()  # leading axes of separate runs, such as seeds

    def leaf(self, array: Any, role: str, name: str = "") -> Value:
        """A value from before the step.

        `role` is "parameter", "state" (buffers, optimizer state), "constant" (a literal of the
        program, such as a mask's -inf) or "input" (data, and whatever else is unknown).
        """
        value = _describe(self.reader, array, learned=role == "parameter")
        value.role, value.name = role, name
        return value

    def record(
        self,
        op: str,
        inputs: Sequence[Value],
        operands: Sequence[Any],
        outputs: Sequence[Any],
        *,
        name: str | None = None,
        phase: str = "forward",
        site: Site | None = None,
        module: str | None = None,
        forward: Record | None = None,
        axes: Sequence[int] | None = None,
        remap: Remap | None = None,
        context: str | None = None,
    ) -> Record:
        """Adds an operation that has run. The result's `outputs` are the new values.

        Args:
            op: a name from `vocabulary`; `name` is the framework's own, for people.
            inputs: include integer and boolean ones, such as token ids: they carry the batch axis.
            operands: each input's array as the operation saw it, or None where that is lost.
                Read only for an elementwise operation with a non-finite output.
            phase: "forward", "backward" or "update". Whatever serves only a derivative is backward.
            site: for a backward operation, needed only where it runs the user's own code.
            forward: for a backward operation, the one whose derivative it helps to compute.
            context: such as "in iteration 3 of scan".
        """
        self._limit.check()
        if op not in vocabulary.ALL:
            raise ValueError(f"{op!r} is not in the vocabulary of operations")
        index = len(self.records)
        record = Record(op, name or op, phase, site, module, inputs, forward, axes, context, index)
        learned = any(value.learned for value in inputs)
        # Nearly half of a transformer's operations are views, and need no second scan.
        same = inputs[0] if op in ("reshape", "transpose") and len(inputs) == 1 else None
        for array in outputs:
            value = _describe(self.reader, array, learned, same)
            value.producer = record
            record.outputs.append(value)
        record.remap = remap
        if op in vocabulary.ELEMENTWISE and op != "where" and not record.finite:
            record.example_operands = _find_example_operands(self.reader, record, operands)
        self.records.append(record)
        return record

    def target(self, role: Role, value: Value) -> None:
        """Marks a value that has to be finite: the loss, a gradient before clipping, a buffer
        or updated weight that was finite before. For `explain`, a result counts as a loss."""
        self.targets.append((role, value))


def _describe(reader: Reader, array: Any, learned: bool, same: Value | None = None) -> Value:
    shape = tuple(map(int, getattr(array, "shape", ())))
    dtype = _inexact_dtype(array)
    if same is not None and same.dtype == dtype and math.prod(same.shape) == math.prod(shape):
        stats = same.stats
    else:
        stats = _CLEAN if dtype is None else measure(array)
    marks = None if stats.finite else reader.marks(array, stats)
    return Value(shape, dtype, stats, marks, learned)


_dtype_names: dict[Any, str | None] = {}


def _inexact_dtype(array: Any) -> str | None:
    dtype = getattr(array, "dtype", type(array))
    # NumPy's and TensorFlow's dtypes convert whatever they are compared with, hence the type.
    key = (type(dtype), dtype)
    if key not in _dtype_names:
        found = _INEXACT.search(str(dtype))
        _dtype_names[key] = found and found.group()
    return _dtype_names[key]


def _find_example_operands(
    reader: Reader, record: Record, operands: Sequence[Any]
) -> dict[tuple[int, bool], tuple[float, ...]]:
    output = record.outputs[0]
    shapes = [value.shape for value in record.inputs]
    if any(operand is None for operand in operands) or not broadcasts_to(shapes, output.shape):
        return {}
    kinds = output.kinds()
    inherited = inherited_nan = np.zeros((), bool)
    for value in record.inputs:
        if value.marks is not None:
            before = value.kinds()
            inherited, inherited_nan = (
                inherited | (before > FINITE),
                inherited_nan | (before == NAN),
            )
    candidates = {(NAN, False): (kinds == NAN) & inherited & ~inherited_nan}
    for kind, count in zip((NAN, POSINF, NEGINF), output.stats, strict=False):
        if count:
            candidates[kind, True] = (kinds == kind) & ~inherited
    return {
        key: tuple(reader.element(each, output.shape, int(found.argmax())) for each in operands)
        for key, found in candidates.items()
        if found.any()
    }


def broadcasts_to(shapes: Sequence[tuple[int, ...]], target: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(target, *shapes) == target
    except ValueError:
        return False
