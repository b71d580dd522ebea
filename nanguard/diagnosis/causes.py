"""The table of causes: why an operation made NaN or Inf from finite inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from nanguard.diagnosis.marks import NAN, NEGINF, POSINF
from nanguard.diagnosis.trace import Finding, Record, Value

Operands = Sequence[float]

_LARGEST = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4e38, "complex64": 3.4e38}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mod": "%"}

# Functions of one argument: the same in NumPy, the domain in words, and the key of the fix.
# Outside its domain such a function gives NaN, and on its edge Inf.
_BOUNDED: dict[str, tuple[Callable[[float], float] | None, str, str | None]] = {
    "log": (np.log, "above 0", None),
    "log2": (np.log2, "above 0", None),
    "log10": (np.log10, "above 0", None),
    "log1p": (np.log1p, "above -1", None),
    "sqrt": (np.sqrt, "of 0 or more", None),
    "rsqrt": (lambda x: 1 / np.sqrt(x), "above 0", None),
    "acos": (np.arccos, "from -1 to 1", "unit-interval"),
    "asin": (np.arcsin, "from -1 to 1", "unit-interval"),
    "atanh": (np.arctanh, "between -1 and 1", "unit-interval"),
    "erfinv": (None, "between -1 and 1", "unit-interval"),
    "acosh": (np.arccosh, "of 1 or more", "bounds"),
    "logit": (None, "between 0 and 1", "bounds"),
    "lgamma": (None, "above 0", None),
    "digamma": (None, "above 0", None),
    "xlogy": (None, "above 0", None),
}
_GROWING: dict[str, Callable[[float], float]] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "sinh": np.sinh,
    "cosh": np.cosh,
}
# Where a function is finite but its derivative is not.
_SINGULAR_AT = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "norm", "log", "log2", "log10", "xlogy"), "0"),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), "1 or -1"),
    **dict.fromkeys(("std", "var", "normalize"), "zero variance"),
    "acosh": "1",
    "atan2": "(0, 0)",
    "decomposition": "repeated or zero eigenvalues",
    "logdet": "a singular matrix",
}
_DERIVATIVE_REMEDIES = {
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), "unit-interval"),
    **dict.fromkeys(("norm", "std", "var", "normalize", "atan2"), "epsilon"),
    **dict.fromkeys(("decomposition", "logdet"), "matrix"),
    "acosh": "bounds",
}
_AVERAGES = frozenset("mean average var std median cov nanmean nanvar nanstd nanmedian".split())
_LOOKUPS = frozenset("take take_along_axis gather embedding_lookup".split())
_TRANSPARENT = ("reshape", "transpose", "cast", "move", "neg")


def find_cause(record: Record, output: Value, kinds: set[int]) -> Finding:
    """`kinds` are those of the elements of `output` that were born here and did the harm."""
    if record.finding is not None:
        return record.finding
    kind = NAN if NAN in kinds else POSINF if POSINF in kinds else NEGINF
    operands = record.example_operands.get((kind, True), ())
    rule = _RULES.get(record.op, _by_magnitude)
    finding = rule(record, output, kind, operands)
    forward = record.forward
    if forward is None or finding.cause == "overflow" or record.site is not None:
        return finding
    if forward.op in _SINGULAR_AT and finding.cause != "backend":
        detail = f"{forward.name} at {_SINGULAR_AT[forward.op]} has no finite derivative"
        return Finding("singularity", detail, remedy=_DERIVATIVE_REMEDIES.get(forward.op))
    return finding._replace(detail=f"in the derivative of {forward.name}, {finding.detail}")


def expression(record: Record, operands: Operands) -> str:
    """The operation on the operands of one element, such as "exp(91.3)" or "0 / 0"."""
    numbers = [f"{each:.6g}" if 0.99 < abs(each) < 1.01 else f"{each:.3g}" for each in operands]
    if len(numbers) == 1 and numbers[0] in ("1", "-1") and abs(operands[0]) != 1:
        numbers = [f"{operands[0]:.9g}"]
    if record.op in _SYMBOLS and len(numbers) == 2:
        left = f"({numbers[0]})" if record.op == "pow" and operands[0] < 0 else numbers[0]
        return f"{left} {_SYMBOLS[record.op]} {numbers[1]}"
    return f"{record.name}({', '.join(numbers)})" if numbers else record.name


def _result(kind: int) -> str:
    return {NAN: "NaN", POSINF: "+inf", NEGINF: "-inf"}[kind]


def _overflow(what: str, output: Value, remedy: str | None = None) -> Finding:
    dtype = "float64" if output.dtype == "float" else output.dtype
    remedy = remedy or ("half" if dtype == "float16" else None)
    return Finding("overflow", f"{what} exceeds {dtype}", remedy=remedy)


def _finite_elsewhere(
    record: Record, function: Callable[[float], float] | None, output: Value, operands: Operands
) -> Finding | None:
    # Devices may flush tiny numbers to zero, so those prove nothing.
    if function is None or len(operands) != 1 or abs(operands[0]) < 1e-30:
        return None
    with np.errstate(all="ignore"):
        expected = float(function(operands[0]))
    if not abs(expected) < _largest_of(output) / 4:
        return None
    return Finding("backend", f"{expression(record, operands)} is {expected:.3g} in NumPy")


def _bounded(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    function, domain, remedy = _BOUNDED[record.op]
    what = expression(record, operands)
    fault = _finite_elsewhere(record, function, output, operands)
    if fault is not None:
        return fault
    at_pole = record.op in ("log", "log2", "log10") and list(operands) == [
        0
    ]  # some kernels give NaN there
    if kind == NAN and not at_pole:
        return Finding("domain", f"{what} is NaN: it needs an argument {domain}", remedy=remedy)
    if record.op == "lgamma" and operands and operands[0] > 0:
        return _overflow(what, output)
    if record.op.startswith(("log", "xlogy")):
        remedy = remedy or "log-probability"
    return Finding("singularity", f"{what} is {_result(kind)}", remedy=remedy)


def _growing(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    fault = _finite_elsewhere(record, _GROWING[record.op], output, operands)
    return fault or _overflow(expression(record, operands), output, "exp")


def _arithmetic(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if not operands or kind == NAN:
        return _by_magnitude(record, output, kind, operands)
    return _overflow(expression(record, operands), output)


def _quotient(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    what = expression(record, operands)
    if operands and abs(operands[-1]) > 1.2e-38 and kind != NAN:
        return _overflow(what, output)
    if record.op == "div" and len(record.inputs) == 2 and record.phase != "backward":
        top, bottom = (_maker(value) for value in record.inputs)
        if bottom and bottom.op == "sum" and _is_exp_of_a_mask(_maker(bottom.inputs[0])):
            return Finding("all-masked", f"every term of this softmax is masked, so it is {what}")
        averages = top and _adds_up(top, record.inputs[1]) and _is_a_count(record.inputs[1])
        if averages or _called(record) & _AVERAGES:
            return Finding("empty-reduction", f"an average over too few elements is {what}")
    return Finding("singularity", f"{what} is {_result(kind)}", remedy="division")


def _adds_up(record: Record, count: Value) -> bool:
    if record.op != "matmul":
        return record.op in ("sum", "add_n", "cross_entropy")
    masked = any(not each.learned and each.stats.absmax <= 1 for each in record.inputs)
    return masked and math.prod(record.outputs[0].shape) == math.prod(count.shape)


def _is_a_count(value: Value) -> bool:
    source, maker = value, value.producer
    while source.dtype and maker and len(maker.inputs) == 1 and maker.op in ("sum", *_TRANSPARENT):
        source = maker.inputs[0]
        maker = source.producer
    maker = _maker(value)
    if maker and maker.op in ("div", "mul") and maker.inputs[-1].role == "constant":
        return _is_a_count(maker.inputs[0])  # shared out among devices
    summed = maker is None or maker.op in ("sum", "constant", "sub")
    return source.dtype is None or (summed and not value.learned)


def _power(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    what = expression(record, operands)
    if kind == NAN:
        return Finding("domain", f"{what} is NaN: a fractional power of a negative number")
    if operands and operands[0] == 0:
        return Finding("singularity", f"{what} is {_result(kind)}")
    return _overflow(what, output)


def _average(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    given = math.prod(record.inputs[0].shape) if record.inputs else 0
    count = given // max(math.prod(output.shape), 1)
    if count > 1 and _is_huge(record, output):
        return _by_magnitude(record, output, kind, operands)
    if count > 1 and record.op == "mean":
        return Finding("unknown", f"{record.name} gave {_result(kind)} from finite inputs")
    elements = {0: "no elements", 1: "one element"}.get(count, "too few elements")
    return Finding("empty-reduction", f"{record.name} of {elements} is {_result(kind)}")


def _extreme(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if any(0 in value.shape for value in record.inputs):
        return _average(record, output, kind, operands)
    return _by_magnitude(record, output, kind, operands)


def _softmax(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if kind == NAN and any(value.stats.neginf for value in record.inputs):
        return Finding("all-masked", f"a row of {record.name} has every position masked with -inf")
    return _by_magnitude(record, output, kind, operands)


def _cross_entropy(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if kind != NAN or _is_huge(record, output):
        return _by_magnitude(record, output, kind, operands)
    if math.prod(output.shape) > 1:
        return _lookup(record, output, kind, operands)
    detail = f"{record.name} averages over no targets: all are ignored or have weight 0"
    return Finding("empty-reduction", detail)


def _lookup(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    detail = f"an index is out of range, for which {record.name} gives {_result(kind)}"
    return Finding("domain", detail, remedy="index")


def _normalize(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if _is_huge(record, output):
        return _by_magnitude(record, output, kind, operands)
    return Finding("singularity", f"{record.name} divides by a spread of 0", remedy="epsilon")


def _matrix(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    if _is_huge(record, output):
        return _by_magnitude(record, output, kind, operands)
    if record.op == "cholesky" or (record.op == "logdet" and kind == NAN):
        detail = f"{record.name} of a matrix that is not positive definite"
        return Finding("domain", detail, remedy="matrix")
    return Finding("singularity", f"{record.name} of a singular matrix", remedy="matrix")


def _ctc(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    return Finding("infeasible", "no alignment of the labels to the frames exists", remedy="ctc")


def _product(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    return _overflow(f"{record.name} of values up to {_largest_input(record):.3g}", output)


def _by_magnitude(record: Record, output: Value, kind: int, operands: Operands) -> Finding:
    """For operations with no rule of their own."""
    if _called(record) & _AVERAGES and not _is_huge(record, output):
        return Finding("empty-reduction", f"an average over too few elements is {_result(kind)}")
    if _called(record) & _LOOKUPS and kind == NAN:
        return _lookup(record, output, kind, operands)
    if _is_huge(record, output):
        return _product(record, output, kind, operands)
    what = expression(record, operands)
    if record.op in ("elementwise", "atan2", "tan") and operands:
        if 0 in operands:
            return Finding("singularity", f"{what} is {_result(kind)}")
        if kind == NAN and record.phase != "backward":
            return Finding("domain", f"{what} is NaN", remedy="bounds")
    return Finding("unknown", f"{what} gave {_result(kind)} from finite inputs")


def _is_huge(record: Record, output: Value) -> bool:
    """Whether a sum of products of the inputs could exceed the output's dtype."""
    largest = _largest_of(output)
    norms = sorted(value.stats.norm for value in record.inputs)
    if record.op == "matmul" and len(norms) > 1:
        return norms[-1] * max(norms[-2], 1.0) * 2 > largest
    return bool(norms) and norms[-1] * 2 > math.sqrt(largest)


def find_clamped_inf(record: Record) -> Value | None:
    """The NaN or Inf behind a huge input, if that stems from its dtype's largest number.

    `nan_to_num` leaves such a number, and so does TensorFlow's max pooling of NaN.
    """
    pending, seen = list(record.inputs), set(record.inputs)
    while pending:
        value = pending.pop()
        maker, largest = value.producer, _largest_of(value)
        if maker is None or value.stats.absmax <= math.sqrt(largest):
            continue
        bad = [each for each in maker.inputs if each.marks is not None]
        moved = maker.op in _TRANSPARENT and len(maker.inputs) == 1
        if bad and not moved and value.stats.absmax > 0.99 * largest:
            return bad[0]
        pending += [each for each in maker.inputs if each not in seen]
        seen.update(maker.inputs)
    return None


def _largest_of(value: Value) -> float:
    return _LARGEST.get(value.dtype or "", 448.0 if "float8" in str(value.dtype) else 1.79e308)


def _largest_input(record: Record) -> float:
    return max((value.stats.absmax for value in record.inputs), default=0.0)


def _called(record: Record) -> set[str]:
    """What the user asked for, of which this operation may be a small part."""
    names = (record.name, record.site and record.site.call)
    return {name.lower().strip("_").removeprefix("reduce_") for name in names if name}


def _maker(value: Value) -> Record | None:
    record = value.producer
    while record is not None and record.op in _TRANSPARENT and len(record.inputs) == 1:
        record = record.inputs[0].producer
    return record


def _is_exp_of_a_mask(record: Record | None) -> bool:
    return record is not None and record.op == "exp" and record.inputs[0].stats.neginf > 0


_RULES: dict[str, Callable[[Record, Value, int, Operands], Finding]] = {
    **dict.fromkeys(_BOUNDED, _bounded),
    **dict.fromkeys(_GROWING, _growing),
    **dict.fromkeys(("add", "sub", "mul", "square", "cast", "add_n"), _arithmetic),
    **dict.fromkeys(("div", "reciprocal", "mod"), _quotient),
    **dict.fromkeys(("mean", "var", "std"), _average),
    **dict.fromkeys(("max", "logsumexp"), _extreme),
    **dict.fromkeys(("softmax", "log_softmax", "attention"), _softmax),
    **dict.fromkeys(("cholesky", "solve", "logdet"), _matrix),
    "pow": _power,
    "prod": _product,
    "gather": _lookup,
    "cross_entropy": _cross_entropy,
    "normalize": _normalize,
    "ctc": _ctc,
}
