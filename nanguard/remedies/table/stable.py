"""Stable forms: the same function, computed in a way that cannot overflow or reach log(0)."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import numpy as np

from nanguard.remedies.fault import Fault, Remedy, axis_of, keep_of
from nanguard.remedies.spelling import Piece
from nanguard.remedies.syntax import Op

_SELECTIONS = "gather take_along_axis take_along_dim gather_nd squeeze view reshape flatten".split()


def stable_log(fault: Fault, op: Op) -> Iterator[Remedy]:
    new = _log_of(fault, op.args[0], op.node) if op.name == "log" else None
    if op.name == "log1p" and (minus := fault.syntax.match(op.args[0], "neg")):
        new = _log_of_complement(fault, minus.args[0], op.node)
    if new is not None:
        # The plain form has lost its digits where the probability is tiny or near 1.
        yield Remedy("stable", [(op.node, new)], [op.node], scale=_as_probability)


def _as_probability(logs: np.ndarray) -> np.ndarray:
    return np.where(logs < 0, np.exp(np.minimum(logs, 0)), logs + 1)


def _log_of(fault: Fault, node: ast.expr, at: ast.AST) -> str | None:
    syntax, value = fault.syntax, fault.syntax.value_of(node)
    if (softmax := syntax.match(value, "softmax")) and syntax.can_move(softmax.args[0], at):
        if fault.spelling.dialect == "numpy" and not syntax.can_repeat(softmax.args[0]):
            return None  # NumPy's spelling names the scores twice
        return fault.write("log_softmax", x=softmax.args[0], axis=axis_of(softmax) or "-1")
    if (score := _score_of_sigmoid(fault, value)) and syntax.can_move(score, at):
        return _log_sigmoid(fault, score, negated=False)
    if (less := syntax.match(value, "sub")) and syntax.number(less.args[0]) == 1:
        return _log_of_complement(fault, less.args[-1], at)
    if (total := syntax.match(value, "sum")) and (power := syntax.match(total.args[0], "exp")):
        axis: Piece | None = axis_of(total)
        x: Piece = power.args[0]
        if axis is None and fault.spelling.dialect in ("torch", "numpy"):
            x, axis = fault.write("{x}.flatten()", x=x), "0"
        if syntax.can_move(power.args[0], at):
            return fault.write("logsumexp", fault.spelling.options(axis, keep_of(total)), x=x)
    return _log_of_selection(fault, value, at)


def _log_of_complement(fault: Fault, node: ast.expr, at: ast.AST) -> str | None:
    score = _score_of_sigmoid(fault, node)
    if score is None or not fault.syntax.can_move(score, at):
        return None
    return _log_sigmoid(fault, score, negated=True)


def _log_sigmoid(fault: Fault, score: ast.expr, *, negated: bool) -> str:
    if fault.spelling.dialect == "numpy" and negated:
        return "-" + fault.write("softplus", x=score)
    return fault.write("log_sigmoid", x=fault.write("-{x}", x=score) if negated else score)


def _log_of_selection(fault: Fault, value: ast.expr, at: ast.AST) -> str | None:
    """The log of some of the probabilities is the same selection of their logs."""
    selection = fault.syntax.match(value, *_SELECTIONS)
    whole = value.value if isinstance(value, ast.Subscript) else selection and selection.args[0]
    inner = whole and _log_of(fault, whole, at)
    if not whole or not inner or not fault.syntax.can_move(value, at):
        return None
    (start, end), (first, last) = fault.source.span(value), fault.source.span(whole)
    parts = (fault.source.text[start:first], fault.source.text[last:end])
    if any(set(each) & set("{}$") for each in parts):
        return None
    return fault.write("{x}".join(parts), x=inner)


def _score_of_sigmoid(fault: Fault, node: ast.expr) -> ast.expr | None:
    syntax = fault.syntax
    if sigmoid := syntax.match(node, "sigmoid"):
        return sigmoid.args[0]
    ratio = syntax.match(node, "div")
    power = ratio and syntax.match(fault.plus_one(ratio.args[-1]), "exp")
    if not ratio or not power:
        return None
    if syntax.same(ratio.args[0], power.node):
        return power.args[0]
    minus = syntax.match(power.args[0], "neg")
    return minus.args[0] if minus and syntax.number(ratio.args[0]) == 1 else None


def stable_exp(fault: Fault, op: Op) -> Iterator[Remedy]:
    """Looks for the formula that this exp is a part of."""
    syntax = fault.syntax
    for user in fault.near("log", "log1p", "div"):
        if isinstance(user.node, ast.AugAssign) or op.node not in syntax.sources_of(user.node):
            continue
        inner = user.args[0] if user.name == "log1p" else fault.plus_one(user.args[0])
        power = syntax.match(inner, "exp") if user.name != "div" else None
        score = _score_of_sigmoid(fault, user.node)
        if power and syntax.can_move(power.args[0], user.node):
            new = fault.write("softplus", x=power.args[0])
            yield Remedy("stable", [(user.node, new)], [user.node])
        elif score and syntax.can_move(score, user.node):
            yield Remedy("stable", [(user.node, fault.write("sigmoid", x=score))], [user.node])
        elif user.name != "div":
            yield from stable_log(fault, user)
    for ratio in fault.near("div"):
        if any(op.node in syntax.sources_of(each) for each in ratio.args):
            yield from shifted_softmax(fault, ratio)


def shifted_softmax(fault: Fault, ratio: Op) -> Iterator[Remedy]:
    """A softmax that is written out does not change if the largest score is taken from all."""
    syntax = fault.syntax
    sides = ratio.args[0], ratio.args[-1]
    above, below = (list(map(syntax.op, syntax.sources_of(e))) for e in sides)
    total = next((op for op in below if op and op.name == "sum"), None)
    powers = [next((op for op in ops if op and op.name == "exp"), None) for ops in (above, below)]
    if not (total and powers[0] and powers[1]):
        return
    score = powers[0].args[0]
    if not syntax.same(score, powers[1].args[0]) or not syntax.can_repeat(score):
        return
    axis = axis_of(total)
    largest = fault.write("max", fault.spelling.options(axis, axis and "True"), x=score)
    new = fault.write("{x} - {largest}", x=score, largest=largest)
    yield Remedy("stable", [(each.args[0], new) for each in powers if each], [ratio.node])
