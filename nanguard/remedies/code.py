"""Compiles changed syntax trees, and pairs their functions with those that are running."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any


def compiled(source: str | ast.Module, file: str) -> CodeType:
    with warnings.catch_warnings():  # the user has seen those of their own file
        warnings.simplefilter("ignore")
        return compile(source, file, "exec", dont_inherit=True)


def nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


def twins(plain: CodeType, changed: CodeType) -> list[tuple[CodeType, CodeType]]:
    """The functions of two forms of one module, paired by their names and first lines."""
    by_place: dict[tuple[str, int], list[CodeType]] = {}
    for code in nested(changed):
        by_place.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    places = ((code, by_place.get((code.co_name, code.co_firstlineno))) for code in nested(plain))
    return [(code, found.pop(0)) for code, found in places if found]


def member(placeholder: str, name: str) -> ast.Attribute:
    """An attribute of an object that `bind` puts in later. It takes no name from the module."""
    return ast.Attribute(ast.Constant(placeholder), name, ast.Load())


def bind(code: CodeType, placeholder: str, value: object) -> CodeType:
    def bound(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return bind(constant, placeholder, value)
        return value if isinstance(constant, str) and constant == placeholder else constant

    return code.replace(co_consts=tuple(map(bound, code.co_consts)))
