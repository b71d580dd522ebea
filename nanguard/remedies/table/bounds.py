"""Remedies that keep an argument inside its domain, or away from a pole.

They bound it rather than add to it, which leaves healthy values as they are, bit for bit, and
gives the bad ones a gradient of 0 instead of a huge one.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping

import numpy as np

from nanguard.remedies.fault import Fault, Remedy, axis_of, keep_of, with_keyword
from nanguard.remedies.observed import Observed
from nanguard.remedies.syntax import Op

# In the order of trying. A later one is for healthy values that the earlier would change.
_EPSILONS = {"float16": ("1e-4",), "": ("1e-12", "1e-30")}
_DENOMINATORS = {"float16": ("1e-4",), "": ("1e-8", "1e-16")}
_MARGINS = {"float16": ("1e-3",), "bfloat16": ("1e-2",), "float64": ("1e-12",), "": ("1e-6",)}
_EXPONENTS = {"float16": ("10.0", "5.0"), "": ("15.0", "10.0", "30.0", "80.0")}
_CASTS = "float to type type_as cast astype item detach unsqueeze view reshape".split()
_TESTS = "eq ne gt ge lt le equal not_equal greater less bool sequence_mask".split()
_MAGNITUDES = "abs absolute square norm var std".split()
_ROUNDING_ERROR = 0.02  # further outside (-1, 1), the argument is no cosine that was rounded
# These are steep at their edges, so their results are compared as their arguments.
_INVERSES = {"acos": np.cos, "asin": np.sin, "atanh": np.tanh}


def sized(table: Mapping[str, tuple[str, ...]], held: Observed) -> tuple[str, ...]:
    return table.get(held.dtype, table[""])


def _may_bound(fault: Fault, held: Observed, low: float, high: float = math.inf) -> bool:
    """Data that lies outside the domain is bad data, unless the code means to leave it out."""
    inside = low - 1e-5 <= held.low and held.high <= high + 1e-5
    inside &= not (held.is_sampled and fault.cause == "domain")
    return inside or fault.learned or fault.cause == "masked-branch"


def floor(fault: Fault, op: Op) -> Iterator[Remedy]:
    """For roots, fractional powers and logarithms."""
    x, held = op.args[0], fault.array(op.args[0])
    exponent = fault.syntax.number(op.arg(1, "exponent", "y")) if op.name == "pow" else 0.5
    whole = exponent is not None and exponent >= 0 and exponent.is_integer()
    if held is None or whole or isinstance(op.node, ast.AugAssign):
        return
    # The log of data that is 0 has a meaning only for probabilities, as in 0 * log(0), and for
    # a magnitude that the code has computed, such as the spectrum of silence.
    steps = filter(None, map(fault.syntax.op, fault.syntax.sources_of(op.node)))
    is_raw = op.name.startswith("log") and not any(each.name in _MAGNITUDES for each in steps)
    if _may_bound(fault, held, 0, 1 if is_raw else math.inf):
        for low in sized(_EPSILONS, held):
            yield Remedy(low, [(x, fault.write("floor", x=x, low=low))], [op.node], edges=[0])


def floor_above_one(fault: Fault, op: Op) -> Iterator[Remedy]:
    """For log1p, whose domain begins at -1, and acosh, whose domain begins at 1."""
    x, held, start = op.args[0], fault.array(op.args[0]), -1 if op.name == "log1p" else 1
    if held and _may_bound(fault, held, start):
        for margin in sized(_MARGINS, held):
            new = fault.write("floor", x=x, low=f"{start} + {margin}")
            yield Remedy(margin, [(x, new)], [op.node], edges=[0])


def clip(fault: Fault, op: Op) -> Iterator[Remedy]:
    x, held, start = op.args[0], fault.array(op.args[0]), 0 if op.name == "logit" else -1
    if held is None:
        return
    excess = max(start - held.low, held.high - 1)
    if excess > _ROUNDING_ERROR and fault.cause != "masked-branch":
        return
    # A bound that the user has set just at the edge is moved inward.
    bounded = fault.syntax.op(x)
    if bounded and bounded.name in ("clamp", "clip", "clip_by_value"):
        limits = [*bounded.args[1:], *bounded.keywords.values()]
        x = bounded.args[0] if list(map(fault.syntax.number, limits)) == [start, 1] else x
    for margin in sized(_MARGINS, held):
        low = f"-1 + {margin}" if start else margin
        new = fault.write("clip", x=x, low=low, high=f"1 - {margin}")
        yield Remedy(margin, [(op.args[0], new)], [op.node], scale=_INVERSES.get(op.name))


def cap(fault: Fault, op: Op) -> Iterator[Remedy]:
    x, held = op.args[0], fault.array(op.args[0])
    masked = fault.cause == "masked-branch"
    for high in sized(_EXPONENTS, held) if held and (fault.learned or masked) else ():
        word = "clip" if op.name in ("sinh", "cosh") else "cap"
        new = fault.write(word, x=x, low=f"-{high}", high=high)
        yield Remedy(high, [(x, new)], [op.node], caps=not masked)


def denominator(fault: Fault, op: Op) -> Iterator[Remedy]:
    x = op.args[0 if op.name == "reciprocal" else -1]
    held = fault.held(x)
    if held is None or fault.syntax.number(x) is not None:
        return
    lows = sized(_DENOMINATORS, held)
    if not held.is_float:
        lows = ("1",) if held.low >= 0 else ()
    elif _is_count(fault, x, held):
        lows = ("1.0",)
    template = "floor" if held.is_array else "$max({x}, {low})"
    for low in lows:
        new = fault.write(template if held.low >= 0 else "{x} + {low}", x=x, low=low)
        yield Remedy(low, [(x, new)], [op.node])


def _is_count(fault: Fault, node: ast.expr, held: Observed) -> bool:
    """A sum of ones and zeros. A sum of weights may lie below 1, and so keeps a small floor."""
    total = fault.syntax.op(_before_casts(fault, node))
    if total is None or total.name not in ("sum", "count_nonzero", "len", "size"):
        return False
    terms = _before_casts(fault, total.args[0])
    is_test = isinstance(terms, ast.Compare) or fault.syntax.match(terms, *_TESTS) is not None
    return total.name != "sum" or is_test or (held.whole and held.high > 1 and held.low >= 0)


def _before_casts(fault: Fault, node: ast.expr) -> ast.expr:
    cast = fault.syntax.match(node, *_CASTS)
    return _before_casts(fault, cast.args[0]) if cast else fault.syntax.value_of(node)


def root_in_denominator(fault: Fault, op: Op) -> Iterator[Remedy]:
    """A floor under the root mends both the division and the root's own derivative."""
    root = fault.syntax.match(op.args[-1], "norm", "std", "sqrt", "pow")
    if root is None or (fault.spelling.dialect in ("torch", "numpy") and root.name == "norm"):
        return
    for remedy in (floor if root.name in ("sqrt", "pow") else spread)(fault, root):
        yield remedy._replace(watched=[op.node], edges=())


def spread(fault: Fault, op: Op) -> Iterator[Remedy]:
    """A norm or a standard deviation is written as a root, to put a floor under that."""
    x, held = op.args[0], fault.array(op.node)
    if held is None:
        return
    if op.name == "std":
        options = "".join(f", {fault.spelling.text(each)}" for each in op.args[1:])
        options += "".join(f", {k}={fault.spelling.text(v)}" for k, v in op.keywords.items())
        square = fault.write("var", options, x=x)
    else:
        order = op.arg(1, "p", "ord")
        if order and ast.unparse(order) not in ("2", "2.0", "None", "'fro'", "'euclidean'"):
            return
        keep = op.arg(3) or keep_of(op._replace(args=[]))
        options = fault.spelling.options(axis_of(op, 2), keep)
        square = fault.write("sum", options, x=fault.write("{x} ** 2", x=x))
    for low in sized(_EPSILONS, held):
        new = fault.write("sqrt", x=fault.write("floor", x=square, low=low))
        yield Remedy(low, [(op.node, new)], [op.node], edges=[0])


def epsilon_argument(fault: Fault, op: Op) -> Iterator[Remedy]:
    """Optax's cosines have an epsilon, which is 0 unless it is given."""
    if (fault.syntax.dotted(op.node.func) or "").startswith("optax."):
        yield Remedy("epsilon", [with_keyword(fault, op.node, "epsilon", "1e-8")], [op.node])


def off_origin(fault: Fault, op: Op) -> Iterator[Remedy]:
    """atan2 has no derivative at (0, 0)."""
    y, x = op.args[0], op.args[-1]
    if fault.array(x) and fault.syntax.can_repeat(x) and fault.syntax.can_repeat(y):
        test = fault.write("({x} == 0) & ({y} == 0)", x=x, y=y)
        new = fault.write("where", test=test, x="1.0", other=x)
        yield Remedy("origin", [(x, new)], [op.node])


def jitter(fault: Fault, op: Op) -> Iterator[Remedy]:
    """This mends a matrix that rounding has left singular, and none that is truly indefinite."""
    x = op.args[0]
    for size in ("1e-6", "1e-4") if fault.array(x) and fault.syntax.can_repeat(x) else ():
        new = fault.write(f"{{x}} + {size} * {{eye}}", x=x, eye=fault.write("identity", x=x))
        yield Remedy(size, [(x, new)], [op.node])
