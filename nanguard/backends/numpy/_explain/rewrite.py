"""Recompiles a user's function so that its operators and calls go through a hook.

NumPy offers no way to watch operations on plain arrays, and an array subclass would miss whatever
a step reads from its closure. The copy keeps its file and line numbers.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from types import CodeType, FunctionType
from typing import Any

from nanguard.remedies.code import bind, compiled, member, twins
from nanguard.remedies.source import parse
from nanguard.remedies.trial import Trial

_PLACEHOLDER = "\0nanguard hook"
_VIEW_ATTRIBUTES = ("T", "mT", "real")


def rewritten(function: FunctionType, hook: object, trial: Trial | None) -> FunctionType | None:
    """None if the source is missing, or is no longer what the function was compiled from."""
    old = function.__code__
    code = _edited_codes(trial, hook).get(old) if trial else None
    code = code or _rewritten_code(old, old.co_filename, hook)
    if code is None:
        return None
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@functools.lru_cache(maxsize=512)
def _rewritten_code(code: CodeType, file: str, hook: object) -> CodeType | None:
    if hook in (each for each in code.co_consts if type(each) is type(hook)):
        return code  # defined inside a function that was rewritten
    for plain, hooked in _compile_both(file, _source_of(file)):
        if _fingerprint(plain) == _fingerprint(code):
            return bind(hooked, _PLACEHOLDER, hook)
    return None


@functools.lru_cache(maxsize=1)
def _edited_codes(trial: Trial, hook: object) -> dict[CodeType, CodeType]:
    source = trial.source.original
    hooked = bind(trial.bind(_compile_hooked(trial.tree(), source.file)), _PLACEHOLDER, hook)
    return dict(twins(compiled(source.text, source.file), hooked))


def _source_of(file: str) -> str:
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(file))


@functools.lru_cache(maxsize=32)
def _compile_both(file: str, source: str) -> list[tuple[CodeType, CodeType]]:
    try:
        return twins(compiled(source, file), _compile_hooked(parse(source), file))
    except (SyntaxError, ValueError):
        return []


def _compile_hooked(tree: ast.Module, file: str) -> CodeType:
    return compiled(ast.fix_missing_locations(_Hooking().visit(tree)), file)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    constants = [repr(each) for each in code.co_consts if not isinstance(each, CodeType)]
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, constants


class _Hooking(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return _hook(node, "operate", _name_of(node.op), node.left, node.right)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        negates = isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant)
        return _hook(node, "operate", _name_of(node.op), node.operand) if negates else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        # Placed where the callee ends, which is the line of `.mean()` in a chain of calls.
        line = node.func.end_lineno or node.lineno
        node.func = _hook(node, "callee", node.func)
        node.lineno, node.col_offset = line, 0
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr in _VIEW_ATTRIBUTES and isinstance(node.ctx, ast.Load):
            return _hook(node, "attribute", node.value, ast.Constant(node.attr))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Del):
            node.value = _hook(node, "indexed", node.value)
        return node

    def visit_For(self, node: ast.For | ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _hook(node.iter, "iterate", node.iter)
        return node

    visit_comprehension = visit_For

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        target, operation = node.target, _name_of(node.op)
        if isinstance(target, ast.Name):
            current = ast.Name(target.id, ast.Load())
            update = _hook(node, "update", operation, current, node.value)
            return ast.copy_location(ast.Assign([target], update), node)
        if isinstance(target, ast.Subscript):
            key = ast.Subscript(member(_PLACEHOLDER, "key"), target.slice, ast.Load())
            update = _hook(node, "update_item", operation, target.value, key, node.value)
        elif not target.attr.startswith("__"):  # the compiler alone can mangle such a name
            name = ast.Constant(target.attr)
            update = _hook(node, "update_attribute", operation, target.value, name, node.value)
        else:
            return node
        return ast.copy_location(ast.Expr(update), node)

    def visit_pattern(self, node: ast.AST) -> ast.AST:
        return node

    # These must stay literal, or are never evaluated.
    visit_MatchValue = visit_MatchMapping = visit_MatchClass = visit_arg = visit_pattern


def _name_of(operator: ast.AST) -> ast.Constant:
    return ast.Constant(type(operator).__name__)


def _hook(node: ast.AST, method: str, *arguments: ast.expr) -> ast.Call:
    called = member(_PLACEHOLDER, method)
    called.lineno = called.end_lineno = node.lineno  # type: ignore[attr-defined]
    called.col_offset = called.end_col_offset = 0
    return ast.copy_location(ast.Call(called, list(arguments), []), node)
