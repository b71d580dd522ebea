"""Reads operations out of the source, however they are spelled, and follows its variables."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from nanguard.remedies.source import Source

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_SPELLINGS = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv realdiv div_",
    "pow": "power float_power",
    "neg": "negative",
    "acos": "arccos",
    "asin": "arcsin",
    "atanh": "arctanh",
    "acosh": "arccosh",
    "atan2": "arctan2",
    "sigmoid": "expit logistic",
    "norm": "vector_norm euclidean_norm",
    "mean": "average",
    "var": "variance",
    "where": "select",
    "masked_fill": "masked_fill_",
    "matmul": "bmm mm dot",
    # Classes, whose instances are called.
    "softmax": "Softmax",
    "ctc_loss": "CTCLoss",
    "cross_entropy": "CrossEntropyLoss",
    "nll_loss": "NLLLoss",
    "mse_loss": "MSELoss",
    "l1_loss": "L1Loss",
    "smooth_l1_loss": "SmoothL1Loss",
    "huber_loss": "HuberLoss",
    "binary_cross_entropy": "BCELoss",
    "binary_cross_entropy_with_logits": "BCEWithLogitsLoss",
}
_NAMES = {each: name for name, words in _SPELLINGS.items() for each in words.split()}
_NAMES["Sigmoid"] = "sigmoid"
_FIRST_OPERAND = ("input", "x", "a", "logits", "input_tensor", "tensor")
_HAS_EFFECTS = re.compile(r"rand|dropout|sample|normal$|uniform|bernoulli|next|pop|_$")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)


class Op(NamedTuple):
    """`x.sum(1)`, `torch.sum(x, 1)` and `tf.reduce_sum(x, 1)` are all ("sum", [x, 1])."""

    name: str
    node: Any  # a call, an operator, or an augmented assignment
    args: list[ast.expr]
    keywords: dict[str, ast.expr]
    method: bool = False
    constructor: ast.Call | None = None  # of the object that is called; its keywords count too

    def arg(self, position: int | None, *names: str) -> ast.expr | None:
        if position is not None and position < len(self.args):
            return self.args[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)


class Syntax:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.imports: dict[str, str] = dict(source.new_imports)  # dotted names, by local ones
        self.stored: Counter[str] = Counter()
        self._assigned: dict[str, list[ast.expr]] = defaultdict(list)
        for node in source.addresses:
            self._read(node)
        for name, values in self._assigned.items():  # as in `F = torch.nn.functional`
            if self.stored[name] == 1 and (dotted := self.dotted(values[0])):
                self.imports[name], self.stored[name] = dotted, 0

    def _read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                self.imports[each.asname or root] = each.name if each.asname else root
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                self.imports[each.asname or each.name] = f"{node.module}.{each.name}"
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self.stored[node.id] += 1
        elif isinstance(node, ast.arg):
            self.stored[node.arg] += 1
        for target, value in _assignments(node):
            self._assigned[ast.unparse(target)].append(value)

    def dotted(self, node: ast.AST) -> str | None:
        """The full name of something that was imported."""
        if isinstance(node, ast.Attribute):
            owner = self.dotted(node.value)
            return owner and f"{owner}.{node.attr}"
        return self.imports.get(node.id) if isinstance(node, ast.Name) else None

    def op(self, node: ast.AST | None) -> Op | None:
        if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            return Op(_OPERATORS[type(node.op)], node, [node.left, node.right], {})
        if isinstance(node, ast.AugAssign) and type(node.op) in _OPERATORS:
            return Op(_OPERATORS[type(node.op)], node, [node.target, node.value], {})
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            return Op("neg", node, [node.operand], {})
        return self._call(node) if isinstance(node, ast.Call) else None

    def _call(self, node: ast.Call) -> Op | None:
        callee, args = node.func, list(node.args)
        constructor = self._constructor(callee)
        given = [*(constructor.keywords if constructor else ()), *node.keywords]
        keywords = {each.arg: each.value for each in given if each.arg}
        method = False
        if isinstance(callee, ast.Attribute) and not (constructor or self.dotted(callee)):
            method = ast.unparse(callee.value) != "self"
            args[:0] = [callee.value] * method
        named = constructor.func if constructor else callee
        name = (self.dotted(named) or ast.unparse(named)).rpartition(".")[2].removeprefix("reduce_")
        args = args or [keywords.pop(each) for each in _FIRST_OPERAND if each in keywords][:1]
        if not args or any(isinstance(each, ast.Starred) for each in args):
            return None
        if constructor and name == "Softmax":
            args += constructor.args
        return Op(_NAMES.get(name, name), node, args, keywords, method, constructor)

    def _constructor(self, callee: ast.expr) -> ast.Call | None:
        values = self._assigned.get(ast.unparse(callee), [callee])
        if len(values) > 1:
            values = [self.value_of(callee)]
        if len(values) == 1 and isinstance(values[0], ast.Call):
            return values[0] if self.dotted(values[0].func) else None
        return None

    def match(self, node: ast.expr | None, *names: str) -> Op | None:
        """The operation that made this value, if it has one of these names."""
        op = self.op(node and self.value_of(node))
        return op if op and op.name in names else None

    def value_of(self, node: ast.expr) -> ast.expr:
        """For a variable, the expression last assigned to it, if that is certain."""
        while isinstance(node, ast.Name) and (value := self._definition(node)) is not None:
            node = value
        return node

    def _definition(self, name: ast.Name) -> ast.expr | None:
        for statement in self._statements_before(name):
            for target, value in _assignments(statement):
                if isinstance(target, ast.Name) and target.id == name.id:
                    return value
            if name.id in _written(statement):
                return None
        values = self._assigned.get(name.id, ())
        if len(values) == self.stored[name.id] == 1 and self.scope(values[0]) is self.source.tree:
            return values[0] if self.scope(name) is not self.source.tree else None
        return None

    def _statements_before(self, node: ast.AST) -> Iterator[ast.stmt]:
        """Those that have surely run in this scope, the latest first."""
        for parent in self.source.ancestors(node):
            for field in ("body", "orelse"):
                block = getattr(parent, field, None)
                if isinstance(block, list) and node in block:
                    yield from _unnested(block[: block.index(node)])[::-1]
            if isinstance(parent, (*_SCOPES, ast.Lambda)):
                return
            if isinstance(parent, ast.For | ast.While):
                yield parent  # what it assigns may come from its last turn
            node = parent

    def scope(self, node: ast.AST) -> ast.AST:
        return next(each for each in self.source.ancestors(node) if isinstance(each, _SCOPES))

    def statement(self, node: ast.AST) -> Any:
        nodes = (node, *self.source.ancestors(node))
        return next(each for each in nodes if isinstance(each, ast.stmt))

    def can_move(self, node: ast.expr, at: ast.AST) -> bool:
        """Whether the expression may be used once in what replaces `at`."""
        return at in self.source.ancestors(node) or self.can_repeat(node, at)

    def can_repeat(self, node: ast.expr, at: ast.AST | None = None) -> bool:
        """Whether the expression may be written a second time, and means the same at `at`."""
        for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
            op = self.op(call)
            known = op and (op.method or self.dotted(call.func) or op.name in ("len", "range"))
            if not op or not known or op.constructor or _HAS_EFFECTS.search(op.name):
                return False
        ends = sorted((self.statement(node), self.statement(at or node)), key=self.source.span)
        if ends[0] is ends[1]:
            return True
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        for statement in self._statements_before(ends[1]):
            if not names.isdisjoint(_written(statement)):
                return False
            if statement is ends[0]:
                return True
        return False

    def sources_of(self, node: ast.expr) -> list[ast.AST]:
        """The nodes whose values go into this one, through variables too."""
        found = dict.fromkeys(ast.walk(node))
        pending = list(found)
        for each in pending:
            value = self._definition(each) if isinstance(each, ast.Name) else None
            if value is not None and value not in found:
                found |= (more := dict.fromkeys(ast.walk(value)))
                pending += more
        return list(found)

    def number(self, node: ast.expr | None) -> float | None:
        """The value of a constant, such as `1 / 3`, `-np.inf` or `float("-inf")`."""
        node = node and self.value_of(node)
        if isinstance(node, ast.Constant):
            return float(node.value) if isinstance(node.value, int | float) else None
        name = (node and self.dotted(node)) or ""
        if infinity := re.search(r"\.(N?)inf(ty|inity)?$", name, re.IGNORECASE):
            return -math.inf if infinity[1] else math.inf
        op = self.op(node)
        if op and op.name == "float" and isinstance(text := op.args[0], ast.Constant):
            spelled = re.fullmatch(r"[-+]?inf(inity)?", str(text.value), re.IGNORECASE)
            return float(spelled[0]) if spelled else None
        if op is None or op.name not in ("neg", "div"):
            return None
        values = [self.number(each) for each in op.args]
        if values[0] is None or not values[-1]:
            return None
        return -values[0] if op.name == "neg" else values[0] / values[-1]

    def same(self, one: ast.expr, other: ast.expr) -> bool:
        return ast.dump(self.value_of(one)) == ast.dump(self.value_of(other))


def _assignments(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.AnnAssign) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(target.elts, node.value.elts, strict=False)
            else:
                yield target, node.value


def _unnested(block: list[ast.stmt]) -> list[ast.stmt]:
    parts = (_unnested(each.body) if isinstance(each, ast.With) else [each] for each in block)
    return [each for part in parts for each in part]


@functools.lru_cache(maxsize=1024)
def _written(statement: ast.stmt) -> set[str]:
    """The variables that it assigns, or whose arrays it changes in place."""
    names = set()
    for node in ast.walk(statement):
        in_place = isinstance(node, ast.Attribute) and re.search(r"[a-z]_$", node.attr)
        if in_place or isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            if isinstance(node, ast.Name):
                names.add(node.id)
    return names
