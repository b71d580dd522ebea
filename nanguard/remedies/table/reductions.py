"""Reductions over too few elements. A mean of none becomes 0, and adds nothing to the gradient.

Such a step often has no healthy value to compare, so each of these is exact by its form.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nanguard.remedies.fault import Fault, Remedy, axis_of, keep_of, with_keyword
from nanguard.remedies.syntax import Op

_SAME_SHAPE = ("abs", "square", "neg", "float", "log", "exp", "sqrt")
_OF_A_MEAN = {"dim", "axis", "keepdim", "keepdims", "where"}


def mean(fault: Fault, op: Op) -> Iterator[Remedy]:
    x, axis, mask = op.args[0], axis_of(op), op.arg(None, "where")
    held, counted = fault.held(x), _counted(fault, x)
    if not held or op.keywords.keys() - _OF_A_MEAN or not fault.syntax.can_repeat(counted):
        return
    options = fault.spelling.options(axis, keep_of(op))
    if mask is not None:
        spread = mask if (m := fault.held(mask)) and m.shape == held.shape else None
        library = "jax.numpy" if fault.spelling.dialect == "jax" else "numpy"
        template = f"${library}.broadcast_to({{mask}}, {{x}}.shape)"
        chosen = spread or fault.write(template, mask=mask, x=counted)
        count = fault.write("floor", x=fault.write("sum", options, x=chosen), low="1")
        options += f", where={fault.spelling.text(mask)}"
    elif _may_be_empty(fault, x) and not isinstance(axis, ast.Tuple | ast.List):
        word = "count_along" if axis else "count"
        count = fault.write(word, dtype=held.dtype, x=counted, axis=axis or "")
    else:
        return
    new = fault.write("{total} / {count}", total=fault.write("sum", options, x=x), count=count)
    yield Remedy("mean", [(op.node, new)], [op.node])


def _may_be_empty(fault: Fault, node: ast.expr) -> bool:
    """It is now, or it is selected by a mask, like the twin beside it that is empty now."""
    syntax, held = fault.syntax, fault.held(node)
    value = syntax.value_of(_counted(fault, syntax.value_of(node)))
    index = value.slice if isinstance(value, ast.Subscript) else None
    masked = index is not None and isinstance(syntax.value_of(index), ast.Compare | ast.UnaryOp)
    selected = syntax.match(value, "boolean_mask", "masked_select") is not None
    return masked or selected or (held is not None and held.smallest == 0)


def _counted(fault: Fault, node: ast.expr) -> ast.expr:
    """The shortest part of the expression that has as many elements."""
    op = fault.syntax.op(node)
    power = op and op.name == "pow" and fault.syntax.number(op.args[-1]) is not None
    return _counted(fault, op.args[0]) if op and (power or op.name in _SAME_SHAPE) else node


def loss(fault: Fault, op: Op) -> Iterator[Remedy]:
    """One of PyTorch's losses, which averages over no targets."""
    reduction = op.arg(None, "reduction")
    plain = reduction is None or ast.unparse(reduction) == "'mean'"
    if fault.spelling.dialect != "torch" or len(op.args) != 2 or not plain:
        return
    given = [*op.node.keywords, *(op.constructor.keywords if op.constructor else ())]
    may_weigh = any(each.arg in ("weight", None) for each in given)  # None is `**options`
    if may_weigh or (op.constructor and op.constructor.args):
        return
    target, held = op.args[1], fault.held(op.args[1])
    if held is None or not fault.syntax.can_repeat(target):
        return
    if op.name not in ("cross_entropy", "nll_loss"):
        count = fault.write("count", x=target)
    elif not held.is_float:
        ignored = op.arg(None, "ignore_index") or "-100"
        count = fault.write("({x} != {ignored}).sum().clamp(min=1)", x=target, ignored=ignored)
    else:
        return
    if op.constructor:
        text = fault.spelling.text
        parts = [*map(text, op.args)]
        parts += [f"{k}={text(v)}" for k, v in op.keywords.items() if k != "reduction"]
        function = fault.write(f"$torch.nn.functional.{op.name}")
        total = f'{function}({", ".join(parts)}, reduction="sum")'
    else:
        total = with_keyword(fault, op.node, "reduction", '"sum"')[1]
    new = fault.write("{total} / {count}", total=total, count=count)
    yield Remedy("mean", [(op.node, new)], [op.node])


def one_element(fault: Fault, op: Op) -> Iterator[Remedy]:
    """The unbiased variance divides by n - 1. Of one element, it becomes the plain one: 0."""
    x, axis, dialect = op.args[0], axis_of(op), fault.spelling.dialect
    if not fault.syntax.can_repeat(x) or isinstance(axis, ast.Tuple | ast.List) or op.args[2:]:
        return
    size = "{x}.shape[{axis}]" if axis else "{x}.numel()" if dialect == "torch" else "{x}.size"
    several = fault.write(f"{size} > 1", x=x, axis=axis or "")
    name = next((each for each in ("ddof", "correction") if each in op.keywords), None)
    if name and fault.syntax.number(op.keywords[name]) == 1:
        change = with_keyword(fault, op.node, name, f"int({several})")
    elif dialect == "torch" and not name:
        change = with_keyword(fault, op.node, "unbiased", several)
    else:
        return
    yield Remedy("one", [change], [op.node])


def ctc(fault: Fault, op: Op) -> Iterator[Remedy]:
    if fault.spelling.dialect == "torch":
        change = with_keyword(fault, op.constructor or op.node, "zero_infinity", "True")
        elsewhere = op.constructor is not None and op.constructor is not op.node.func
        rebuilt = [(op.node, change[0])] if elsewhere else []
        yield Remedy("ctc", [change], [op.node], rebuilt=rebuilt)
