"""One formula in float32, where float16 overflows."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nanguard.remedies.fault import Fault, Remedy
from nanguard.remedies.syntax import Op


def in_float32(fault: Fault, op: Op) -> Iterator[Remedy]:
    """Widens the operands of what overflows in float16, and with them the rest of the formula."""
    result = fault.array(op.node)
    if not result or result.dtype != "float16" or isinstance(op.node, ast.AugAssign):
        return
    if fault.spelling.dialect == "torch" and (op.name == "matmul" or _is_product(op)):
        yield from _without_autocast(fault, op)
    whole = op.node
    while (outer := fault.syntax.op(_user(fault, whole))) and fault.array(outer.node):
        if isinstance(outer.node, ast.AugAssign) or not _is_library(fault, outer):
            break
        whole = outer.node
    changes = [(x, fault.write("float32", x=x)) for x in _half_operands(fault, whole)]
    if not changes:
        return
    yield Remedy("float32", changes, [whole])
    start, end = fault.source.span(whole)
    text = fault.source.text[start:end]
    for node, new in sorted(changes, key=lambda each: fault.source.span(each[0]), reverse=True):
        first, last = fault.source.span(node)
        text = text[: first - start] + new + text[last - start :]
    yield Remedy("float16", [(whole, fault.write("float16", x=text))], [whole])


def _user(fault: Fault, node: ast.AST) -> ast.AST:
    parent = fault.source.parents[node]
    return fault.source.parents[parent] if isinstance(parent, ast.Attribute) else parent


def _is_library(fault: Fault, op: Op) -> bool:
    called = isinstance(op.node, ast.Call)
    return not called or op.method or fault.syntax.dotted(op.node.func) is not None


def _is_product(op: Op) -> bool:
    return op.name in ("einsum", "linear") and not op.keywords and not op.constructor


def _half_operands(fault: Fault, node: ast.expr) -> Iterator[ast.expr]:
    op, held = fault.syntax.op(node), fault.array(node)
    if op and _is_library(fault, op) and _overflows(fault, node):
        for each in op.args:
            yield from _half_operands(fault, each)
    elif held and held.dtype == "float16":
        yield node


def _overflows(fault: Fault, node: ast.expr) -> bool:
    parts = (fault.array(each) for each in ast.walk(node) if isinstance(each, ast.expr))
    return any(held and not held.finite for held in parts)


def _without_autocast(fault: Fault, op: Op) -> Iterator[Remedy]:
    """Autocast would narrow the operands of a product again. As a decorator, it fits in a line."""
    arrays = [each for each in op.args if fault.array(each)]
    names = [each for each in ast.walk(op.node) if isinstance(each, ast.Name) and fault.array(each)]
    if not arrays or not names:
        return
    given = [fault.write("float32" if x in arrays else "{x}", x=x) for x in op.args]
    function = "matmul" if op.name == "matmul" else "nn.functional.linear"
    function = "einsum" if op.name == "einsum" else function
    call = f"$torch.autocast({{x}}.device.type, enabled=False)($torch.{function})"
    new = f"{fault.write(call, x=names[0])}({', '.join(given)})"
    yield Remedy("autocast", [(op.node, new)], [op.node])
