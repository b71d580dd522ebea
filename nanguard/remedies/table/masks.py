"""Masks that hide too little, as `where` does from a derivative, and those that hide too much."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nanguard.remedies.fault import Fault, Remedy
from nanguard.remedies.syntax import Op

_SAFE = {
    **dict.fromkeys(("log", "log2", "log10", "sqrt", "rsqrt", "pow", "div", "reciprocal"), "1.0"),
    **dict.fromkeys(("exp", "expm1", "sinh", "cosh", "log1p", "acos", "asin", "atanh"), "0.0"),
    "acosh": "2.0",
}
_MOST_MASKS = 3


def selection_of(fault: Fault, op: Op) -> tuple[Op, ast.expr, bool] | None:
    """The `where` that takes this operation's result, its test, and whether that selects it."""
    for where in fault.near("where"):
        if len(where.args) == 3:
            test, *branches = where.args
            if where.method:
                test, branches[0] = branches[0], test
            uses = [op.node in fault.syntax.sources_of(each) for each in branches]
            if uses[0] != uses[1]:
                return where, test, uses[0]
    return None


def safe_input(fault: Fault, op: Op) -> Iterator[Remedy]:
    """The operation gets a harmless number wherever its result is not selected."""
    found = selection_of(fault, op) if op.name in _SAFE else None
    x = op.args[-1 if op.name == "div" else 0]
    if found is None or not fault.array(x):
        return
    where, test, selected = found
    if not fault.syntax.can_repeat(test, op.node):
        test = fault.syntax.value_of(test)
    if fault.syntax.can_repeat(test, op.node) and op.node not in fault.syntax.sources_of(test):
        first, second = (x, _SAFE[op.name]) if selected else (_SAFE[op.name], x)
        new = fault.write("where", test=test, x=first, other=second)
        yield Remedy("safe", [(x, new)], [where.node])


def finite_mask(fault: Fault) -> Iterator[Remedy]:
    """A row that is masked whole then has equal weights, and the other rows stay as they are."""
    results = [op.node for op in fault.ops if (held := fault.held(op.node)) and not held.finite]
    weights = [op.node for op in fault.near("softmax", "log_softmax") if fault.held(op.node)]
    inputs = {each for op in fault.ops for each in fault.syntax.sources_of(op.node)}
    nodes = (each for each in fault.source.addresses if isinstance(each, ast.expr))
    masks = [each for each in nodes if _is_mask(fault, each)]
    masks.sort(key=lambda node: abs(node.lineno - fault.line))
    # Elsewhere in the file, only a trial can tell which mask is the one.
    groups = [[each for each in masks if each in inputs]]
    groups += [[each] for each in masks if each not in inputs][:_MOST_MASKS]
    for group in filter(None, groups):
        for low in ("-1e9", "-1e4"):  # the first exceeds float16
            yield Remedy(low, [(each, low) for each in group], (weights or results)[:1])


def _is_mask(fault: Fault, node: ast.expr) -> bool:
    """An -inf that is put into an array, or a number that is -inf in float16."""
    parent = fault.source.parents.get(node)
    if isinstance(parent, ast.Assign):
        is_put = isinstance(parent.targets[0], ast.Subscript)
    else:
        is_put = isinstance(parent, ast.Call | ast.keyword | ast.BinOp)
    return is_put and (fault.syntax.number(node) or 0) < -65504


def padding_mask(fault: Fault, op: Op) -> Iterator[Remedy]:
    """PyTorch's attention: a sequence that is all padding attends to its padding."""
    for name, mask in op.keywords.items():
        held = fault.held(mask) if name.endswith("key_padding_mask") else None
        if held and held.dtype == "bool" and fault.syntax.can_repeat(mask):
            new = fault.write("{x} & ~{x}.all(-1, keepdim=True)", x=mask)
            yield Remedy("padding", [(mask, new)], [])
