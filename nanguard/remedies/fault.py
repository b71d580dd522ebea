"""One fault as the remedies see it: its statement, the code around it, and what they held."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nanguard.remedies.observed import Observed
from nanguard.remedies.source import Address, Change, Source
from nanguard.remedies.spelling import Spelling
from nanguard.remedies.syntax import Op, Syntax


class Remedy(NamedTuple):
    kind: str  # like operations of one statement get remedies of one kind
    changes: Sequence[Change]
    watched: Sequence[ast.AST]  # whose healthy values must stay as they are
    edges: Sequence[float] = ()  # and `scale`: see `Observed.agreement`
    scale: Callable[[np.ndarray], np.ndarray] | None = None
    # It changes what is merely large. That is a cure only where most rows are nowhere near.
    caps: bool = False
    rebuilt: Sequence[tuple[ast.AST, ast.AST]] = ()  # see `Source.rebuilt`


class Fault:
    def __init__(self, source: Source, framework: str, line: int) -> None:
        self.source = source
        self.syntax = Syntax(source)
        self.spelling = Spelling(framework, self.syntax)
        self.write = self.spelling.write
        self.line = line
        self.cause = ""
        self.learned = True  # whether a parameter had a part in the bad operand
        self.seen: dict[Address, Observed] = {}
        nodes = [each for each in source.addresses if isinstance(each, ast.expr | ast.AugAssign)]
        statements = {self.syntax.statement(each) for each in nodes if source.covers(each, line)}
        rules = [node for each in statements for node in self._derivative_rules(each)]
        statements |= {self.syntax.statement(each) for each in rules if isinstance(each, ast.expr)}
        self.nodes = [each for each in nodes if self.syntax.statement(each) in statements]
        scopes = {self.syntax.scope(each) for each in statements}
        near = [each for each in nodes if self.syntax.scope(each) in scopes]
        near.sort(key=lambda node: abs(source.first_lines[node.lineno] - line))
        self.ops = [op for op in map(self.syntax.op, self.nodes) if op]  # of the statement
        self.nearby = [op for op in map(self.syntax.op, near) if op]  # of its scope, nearest first

    def _derivative_rules(self, statement: ast.stmt) -> Iterator[ast.AST]:
        """JAX puts what a custom derivative computes down to the line that called the function."""
        calls = (each for each in ast.walk(statement) if isinstance(each, ast.Call))
        called = {ast.unparse(each.func) for each in calls}
        rules = set()
        for op in map(self.syntax.op, self.source.addresses):
            if op and op.name == "defvjp" and ast.unparse(op.args[0]) in called:
                rules.add(ast.unparse(op.args[-1]))
        for node in self.source.addresses:
            if isinstance(node, ast.FunctionDef) and node.name in rules:
                yield from (each for part in node.body for each in ast.walk(part))

    def held(self, node: ast.AST | None) -> Observed | None:
        return self.seen.get(self.source.addresses[node]) if node else None

    def array(self, node: ast.AST | None) -> Observed | None:
        held = self.held(node)
        return held if held and held.is_array and held.is_float else None

    def near(self, *names: str) -> Iterator[Op]:
        return (op for op in self.nearby if op.name in names)

    def plus_one(self, node: ast.expr) -> ast.expr | None:
        """The `x` of `1 + x` or `x + 1`."""
        added = self.syntax.match(node, "add")
        for one, other in (added.args[:2], added.args[1::-1]) if added and added.args[1:] else ():
            if self.syntax.number(one) == 1:
                return other
        return None


def axis_of(op: Op, position: int = 1) -> ast.expr | None:
    return op.arg(position, "dim", "axis", "reduction_indices")


def keep_of(op: Op) -> ast.expr | None:
    flag = op.args[2] if len(op.args) == 3 else None
    is_flag = isinstance(flag, ast.Constant) and isinstance(flag.value, bool)
    return flag if is_flag else op.arg(None, "keepdim", "keepdims", "keep_dims")


def with_keyword(fault: Fault, call: ast.Call, name: str, value: str) -> Change:
    """The call with this keyword, in place of any value that it had."""
    source = fault.source
    start, end = source.span(call)
    given = next((each.value for each in call.keywords if each.arg == name), None)
    if given is not None:
        (first, last), new = source.span(given), value
    else:
        first = last = end - 1
        new = f"{name}={value}"
        if arguments := (*call.args, *call.keywords):
            after = max(source.span(each)[1] for each in arguments)
            # Brackets around the last argument close after it.
            between = source.text[after : end - 1]
            first = last = after + between.partition("#")[0].rfind(")") + 1
            new = f", {new}"
    return call, source.text[start:first] + new + source.text[last:end]
