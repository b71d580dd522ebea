"""One step of the blame walk: which input elements some bad output elements came from."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nanguard.core.scan import to_numpy
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.marks import FINITE, NAN, NEGINF, POSINF
from nanguard.diagnosis.trace import Record, Value, broadcasts_to

Mask = np.ndarray

_MOST_FLAGS = 64


class Sources(NamedTuple):
    inherited: list[tuple[Value, Mask]]
    born: Mask  # the output elements that no input accounts for


def find_sources(record: Record, output: Value, focus: Mask) -> Sources:
    """`focus` marks the elements of `output` that reach the bad loss or gradient."""
    bad = [value for value in record.inputs if value.marks is not None]
    if not bad or record.finding is not None:
        return Sources([], focus)
    return _by_structure(record, output, focus, bad) or _by_kind(record, output, focus, bad)


def _by_structure(record: Record, output: Value, focus: Mask, bad: list[Value]) -> Sources | None:
    op, first = record.op, bad[0]
    if op in vocabulary.ELEMENTWISE and broadcasts_to([each.shape for each in bad], output.shape):
        found = _elementwise(op, output, focus, bad)
        return _behind_a_check(record, found, focus) if op == "where" else found
    if record.remap is not None and op != "reshape":
        return _remapped(record, output, focus)
    if len(bad) > 1:
        return None
    if op in vocabulary.SOFTMAXES and first.shape == output.shape:
        return _softmax(record, output, focus, first)
    if op in vocabulary.REDUCTIONS:
        return _reduction(record, output, focus, first)
    if math.prod(first.shape) != focus.size:
        return None
    if op == "reshape":
        moved = focus.reshape(first.shape)
    elif op == "transpose" and record.axes is not None:
        moved = focus.transpose(np.argsort([axis % focus.ndim for axis in record.axes]))
    else:
        return None
    moved = moved & (first.kinds() > FINITE)
    return Sources([(first, moved)], np.zeros_like(focus)) if moved.any() else None


def _elementwise(op: str, output: Value, focus: Mask, bad: list[Value]) -> Sources:
    kinds = [np.broadcast_to(value.kinds(), output.shape) for value in bad]
    if op == "where":
        result = output.kinds()
        guilty = [focus & (each == result) for each in kinds]
        # Libraries end in `where(valid, result, nan)`: the literal is at fault only on its own.
        computed = [mask for v, mask in zip(bad, guilty, strict=True) if not _is_literal(v)]
        taken = np.logical_or.reduce(computed) if computed else np.False_
        guilty = [m & ~taken if _is_literal(v) else m for v, m in zip(bad, guilty, strict=True)]
    else:
        # Where NaN meets Inf, the NaN would have done it alone.
        any_nan = np.logical_or.reduce([each == NAN for each in kinds])
        guilty = [focus & ((each == NAN) | ((each > FINITE) & ~any_nan)) for each in kinds]
    inherited = [(v, _unbroadcast(mask, v.shape)) for v, mask in zip(bad, guilty, strict=True)]
    return Sources(inherited, focus & ~np.logical_or.reduce(guilty))


def _behind_a_check(record: Record, found: Sources, focus: Mask) -> Sources:
    """Moves the blame from a literal to the non-finite number whose test has selected it.

    A density gives -inf outside its support, and so for an observation that is NaN.
    """
    shape, inherited = found.born.shape, []
    literals = [(value, mask) for value, mask in found.inherited if _is_literal(value)]
    if not any(mask.any() for _, mask in literals):
        return found
    selected = focus & np.logical_or.reduce([np.broadcast_to(m, shape) for _, m in literals])
    explained = np.zeros(shape, bool)
    for tested in _tested_by(record):
        bad = tested.kinds() == NAN if tested.learned else tested.kinds() > FINITE
        if broadcasts_to([tested.shape], shape):
            hit = selected & bad
            inherited.append((tested, _unbroadcast(hit, tested.shape)))
        elif tested.shape[: len(shape)] == shape:  # a test of whole vectors
            hit = selected & bad.reshape(*shape, -1).any(axis=-1)
            inherited.append((tested, bad & hit.reshape(shape + (1,) * (bad.ndim - len(shape)))))
        else:
            continue
        explained |= hit
    if not explained.any():
        return found
    rest = [
        (value, _unbroadcast(selected & ~explained, value.shape) if _is_literal(value) else mask)
        for value, mask in found.inherited
    ]
    return Sources(inherited + rest, found.born)


def _tested_by(record: Record) -> list[Value]:
    """The non-finite numbers that a selection's flags were computed from."""
    pending = [value for value in record.inputs if value.dtype is None]
    seen, found = set(pending), []
    while pending and len(seen) < _MOST_FLAGS:
        maker = pending.pop().producer
        for value in () if maker is None else maker.inputs:
            if value not in seen:
                seen.add(value)
                pending += [value] if value.dtype is None else []
                found += [value] if value.marks is not None and not _is_literal(value) else []
    return found


def _is_literal(value: Value) -> bool:
    record = value.producer
    while record and record.op in ("cast", "reshape", "move") and len(record.inputs) == 1:
        value = record.inputs[0]
        record = value.producer
    return value.role == "constant" if record is None else record.op == "constant"


def _unbroadcast(mask: Mask, shape: tuple[int, ...]) -> Mask:
    mask = np.asarray(np.any(mask, axis=tuple(range(mask.ndim - len(shape)))))
    stretched = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return np.asarray(mask.any(axis=stretched, keepdims=True))


def _remapped(record: Record, output: Value, focus: Mask) -> Sources | None:
    """Numbers the bad input elements from 1, and lets the operation move the numbers."""
    assert record.remap is not None
    places = [np.flatnonzero(value.kinds()) for value in record.inputs]
    starts = np.cumsum([1, *map(len, places)])
    labels: list[np.ndarray | None] = []
    for value, found, start in zip(record.inputs, places, starts, strict=False):
        label = np.zeros(value.shape)
        label.flat[found] = start + np.arange(len(found))
        labels.append(None if value.dtype is None else label)
    try:
        moved = to_numpy(record.remap(labels)[record.outputs.index(output)]).reshape(output.shape)
    except Exception:  # a coarser answer is still right
        return None
    inherited = np.isfinite(moved) & (moved > 0)
    numbers = np.asarray(moved[focus & inherited], np.int64)
    if numbers.size and numbers.max() >= starts[-1]:  # a scatter has added several up
        return None
    sources = []
    for value, found, start in zip(record.inputs, places, starts, strict=False):
        mask = np.zeros(value.shape, bool)
        mask.flat[found[numbers[(numbers >= start) & (numbers < start + len(found))] - start]] = (
            True
        )
        sources.append((value, mask))
    return Sources(sources, focus & ~inherited)


def _softmax(record: Record, output: Value, focus: Mask, scores: Value) -> Sources:
    before, after = scores.kinds(), output.kinds()
    axes = None if record.axes is None else tuple(record.axes)
    ruined = focus & (after == NAN)
    rows = ruined.any(axis=axes, keepdims=True) & (after == NAN)
    # -inf is what a mask looks like. It spoils a row only by filling it, which is this op's fault.
    guilty = rows & ((before == NAN) | (before == POSINF))
    passed = focus & (after == NEGINF) & (before == NEGINF)
    explained = (ruined & guilty.any(axis=axes, keepdims=True)) | passed
    return Sources([(scores, guilty | passed)], focus & ~explained)


def _reduction(record: Record, output: Value, focus: Mask, source: Value) -> Sources | None:
    rank = len(source.shape)
    axes = (
        tuple(range(rank)) if record.axes is None else tuple(a % rank for a in record.axes if rank)
    )
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    if math.prod(kept) != focus.size:
        return None
    before, wanted = source.kinds(), focus.reshape(kept)
    alike = wanted & (before == output.kinds().reshape(kept))
    guilty = alike | (wanted & (before > FINITE) & ~alike.any(axis=axes, keepdims=True))
    born = wanted & ~guilty.any(axis=axes, keepdims=True)
    return Sources([(source, guilty)], born.reshape(focus.shape))


def _by_kind(record: Record, output: Value, focus: Mask, bad: list[Value]) -> Sources:
    """Without knowing how elements mix: all bad inputs of the likeliest kind."""
    wanted = set(np.unique(output.kinds()[focus]).tolist())
    present = {kind for each in bad for kind in (NAN, POSINF, NEGINF) if each.stats[kind - 1]}
    if record.op == "attention":
        # -inf in its mask is no fault, unless it fills a row; -inf in its queries is.
        mask = [each for each in bad if not each.learned and each.stats[:2] == (0, 0)]
        bad = [each for each in bad if each not in mask]
    if record.op in ("move", "gather", "reshape", "transpose"):
        kinds = wanted & present
    elif NAN in present and NAN in wanted:
        kinds = {NAN} if wanted == {NAN} else present
    else:
        kinds = present - {NAN} or present
    inherited = [(each, np.isin(each.kinds(), list(kinds))) for each in bad]
    explained = any(mask.any() for _, mask in inherited)
    return Sources(inherited, np.zeros_like(focus) if explained else focus)
