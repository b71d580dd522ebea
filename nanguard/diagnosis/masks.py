"""Faults that involve a mask: one that hides too little, and one that hides too much."""

from __future__ import annotations

from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.blame import Link
from nanguard.diagnosis.marks import NAN, NEGINF
from nanguard.diagnosis.trace import Finding, Record, Trace, Value

_SELECTIONS = ("where", "gather")
_LOGARITHMS = ("log", "log2", "log10", "log1p")


def first_nan(origin: Link) -> Record | None:
    """The operation at which the origin's elements are first NaN."""
    return next((link.value.producer for link in origin.path() if NAN in link.kinds), None)


def find_hiding(trace: Trace, origin: Link) -> Record | None:
    """The selection that kept the origin out of the loss, though not out of the gradient."""
    record = origin.value.producer
    if record is None or record.phase == "forward":
        return _selection_after(trace, [origin.value], only_bad=True)
    bad = [each for each in record.forward.outputs if each.marks] if record.forward else []
    if bad and (selection := _selection_after(trace, bad, only_bad=True)):
        return selection
    # A finite value with an infinite derivative. If the selection has zeroed the incoming
    # gradient, then 0 * inf is NaN before this derivative is even complete.
    spoiled = first_nan(origin)
    if record.forward is None or spoiled is None or spoiled.forward is not record.forward:
        return None
    return _selection_after(trace, record.forward.outputs, only_bad=False)


def _selection_after(trace: Trace, start: list[Value], *, only_bad: bool) -> Record | None:
    reached = set(start)
    for record in trace.records:
        taken = [value for value in record.inputs if value in reached]
        if record.phase != "forward" or not taken:
            continue
        selects = record.op in _SELECTIONS or record.name.lower().startswith("nan")
        if only_bad:
            computed = any(value.learned for value in taken) or start[0].producer is not None
            # Taking the finite part of plain data hides nothing from a derivative.
            learned = any(value.learned for value in taken)
            drops = record.op == "move" and learned and not _bad_count(record.outputs)
            if (selects or drops) and computed and _bad_count(record.outputs) < _bad_count(taken):
                return record
            reached.update(value for value in record.outputs if value.marks is not None)
        elif selects:
            return record
        elif record.op in vocabulary.ELEMENTWISE or record.op == "reshape":
            reached.update(record.outputs)
    return None


def _bad_count(values: list[Value]) -> int:
    return sum(sum(value.stats[:3]) for value in values)


def find_misuse(origin: Link) -> tuple[Record, Finding] | None:
    """Where a deliberate Inf stopped being harmless."""
    for link in origin.path():
        record = link.value.producer
        if link is origin or record is None:
            continue
        operands = record.example_operands.get((NAN, False), ())
        emptied = record.op in ("max", "logsumexp") and (
            NAN not in link.kinds or origin.kinds == {NEGINF}
        )
        shifted = record.op == "sub" and NAN in link.kinds and origin.kinds == {NEGINF}
        if emptied or (shifted and _subtracts_a_maximum(record)):
            detail = f"every position of a row is masked, so {record.name} has only Inf to work on"
            return record, Finding("all-masked", detail)
        if record.op == "mul" and 0 in operands and _is_literal(origin):
            detail = "the mask's Inf is multiplied by 0, which gives NaN"
            return record, Finding("masked-branch", detail, remedy="zero-times-inf")
        if record.op == "cross_entropy" and NAN in link.kinds:
            return record, _explain_cross_entropy(record)
        if record.op in ("cross_entropy", "gather") and _holds_scores(record, origin):
            return record, Finding("infeasible", "a target is among the masked classes")
        if record.op in ("sum", "mean") and _holds_scores(record, origin) and _is_literal(origin):
            detail = (
                "the loss gives weight to a masked class, as label smoothing or soft targets do"
            )
            return record, Finding("infeasible", detail)
        if NAN in link.kinds:
            break
    return None


def _explain_cross_entropy(record: Record) -> Finding:
    masked = [each.kinds() == NEGINF for each in record.inputs if each.marks and each.shape]
    if any(each.all(axis=-1).any() for each in masked):
        return Finding("all-masked", f"{record.name} got a row with every class masked")
    detail = "a masked class's -inf is multiplied by its label of 0, which gives NaN"
    return Finding("masked-branch", detail, remedy="finite-mask")


def _subtracts_a_maximum(record: Record) -> bool:
    maker = record.inputs[-1].producer
    while maker is not None and maker.op not in ("max", "logsumexp") and maker.inputs:
        bad = [value for value in maker.inputs if value.marks is not None]
        maker = bad[-1].producer if bad else None
    return maker is not None and maker.op in ("max", "logsumexp")


def _is_literal(origin: Link) -> bool:
    record = origin.value.producer
    return origin.value.role != "input" and (record is None or record.op not in _LOGARITHMS)


def _holds_scores(record: Record, origin: Link) -> bool:
    return origin.kinds == {NEGINF} and any(v.learned and v.stats.neginf for v in record.inputs)
