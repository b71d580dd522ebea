"""A user's file, with some of its expressions replaced. The file itself is only ever read."""

from __future__ import annotations

import ast
import functools
import gc
import io
import itertools
import tokenize
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

# The fields and indices that lead from the module to a node. An edit replaces one expression by
# another, so an address means the same before and after it, unless it leads into what was replaced.
Address = tuple[str | int, ...]
Change = tuple[ast.expr, str]


class Source:
    def __init__(
        self, file: str, text: str, encoding: str = "utf-8", before: Source | None = None
    ) -> None:
        self.file, self.text, self.encoding = file, text, encoding
        self.original: Source = before.original if before else self
        self.tree = parse(text)
        self.lines = lines_of(text)
        self.first_lines = list(range(len(self.lines) + 2))  # each line's number in the original
        self.changed: list[Address] = []  # the outermost expressions that were replaced
        self.new_imports: dict[str, str] = {}  # modules that the edits need, by their names
        # Calls of objects whose constructor was edited. A trial has to make the object anew.
        self.rebuilt: dict[Address, Address] = {}
        self._starts = [0, 0, *itertools.accumulate(map(len, self.lines))]

    @classmethod
    def read(cls, file: str) -> Source | None:
        """None where there is no such file, as in a notebook, or it holds no Python any more."""
        try:
            raw = Path(file).read_bytes()
            encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
            return cls(str(Path(file).absolute()), raw.decode(encoding), encoding)
        except (OSError, SyntaxError, ValueError):
            return None

    @functools.cached_property
    def addresses(self) -> dict[ast.AST, Address]:
        return {node: address for address, node in walk(self.tree)}

    @functools.cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self.addresses for child in ast.iter_child_nodes(node)}

    @functools.cached_property
    def functions(self) -> weakref.WeakSet[FunctionType]:
        """The program's functions that came from this file. Nothing else lists its closures."""
        name = Path(self.file).name
        found = (each for each in gc.get_objects() if type(each) is FunctionType)
        named = (each for each in found if each.__code__.co_filename.endswith(name))
        return weakref.WeakSet(each for each in named if self.is_file(each.__code__.co_filename))

    def is_file(self, file: str) -> bool:
        return Path(file).resolve() == Path(self.file).resolve()

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def span(self, node: Any) -> tuple[int, int]:
        return (
            self._offset(node.lineno, node.col_offset),
            self._offset(node.end_lineno, node.end_col_offset),
        )

    def text_of(self, node: ast.AST) -> str:
        return self.text[slice(*self.span(node))]

    def covers(self, node: Any, line: int) -> bool:
        """Whether the node lies on this line of the original."""
        return (
            self.first_lines[node.lineno]
            <= line
            < max(self.first_lines[node.end_lineno] + 1, self.first_lines[node.end_lineno + 1])
        )

    def edited(self, changes: Sequence[Change], modules: Mapping[str, str]) -> Source:
        """Of changes that overlap, the first is made. `modules` may be imported, by these names."""
        chosen: list[tuple[int, int, str]] = []
        changed = list(self.changed)
        for node, new in changes:
            start, end = self.span(node)
            if all(end <= other[0] or other[1] <= start for other in chosen):
                chosen.append((start, end, new))
                changed.append(self.addresses[node])
        text, first_lines = self.text, list(self.first_lines)
        for start, end, new in sorted(chosen, reverse=True):
            head, tail = text[:start], text[end:]
            meaning = f"{head}({new}){tail}"
            bracketed = head.endswith("(") and tail.startswith(")")
            if bracketed and same_code(head[:-1] + new + tail[1:], meaning):
                head, tail = head[:-1], tail[1:]  # only the old expression needed them
            elif not same_code(head + new + tail, meaning):
                new = f"({new})"
            first = len(lines_of(head + "."))
            old = first_lines[first : first + len(lines_of(text[start:end]))]
            count = len(lines_of(new))
            first_lines[first : first + len(old)] = (old + old[-1:] * count)[:count]
            text = head + new + tail
        result = Source(self.file, text, self.encoding, self)
        result.first_lines, result.rebuilt = first_lines, dict(self.rebuilt)
        result.changed = [a for a in changed if not any(a[: len(b)] == b != a for b in changed)]
        fresh = _names(result.tree) - _names(self.original.tree)
        result.new_imports = self.new_imports | {k: v for k, v in modules.items() if k in fresh}
        return result

    def _offset(self, line: int, column: int) -> int:
        """The parser counts columns in bytes of UTF-8, whatever the file's encoding."""
        return self._starts[line] + len(self.lines[line - 1].encode()[:column].decode())


def parse(text: str) -> ast.Module:
    with warnings.catch_warnings():  # the user has seen those of their own file
        warnings.simplefilter("ignore")
        return ast.parse(text)


def same_code(one: str, other: str) -> bool:
    try:
        return ast.dump(parse(one)) == ast.dump(parse(other))
    except SyntaxError:
        return False


def lines_of(text: str) -> list[str]:
    """Unlike `str.splitlines`, this splits where the parser does: not at a form feed."""
    return io.StringIO(text, newline="").readlines()


def children(node: ast.AST) -> Iterator[tuple[Address, ast.AST]]:
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            yield from (((field, at), v) for at, v in enumerate(value) if isinstance(v, ast.AST))
        elif isinstance(value, ast.AST) and not isinstance(value, ast.expr_context):
            yield (field,), value


def walk(root: ast.AST, address: Address = ()) -> Iterator[tuple[Address, ast.AST]]:
    pending = [(address, root)]
    while pending:
        address, node = pending.pop()
        yield address, node
        pending += [(address + step, child) for step, child in children(node)][::-1]


def node_at(root: Any, address: Address) -> Any:
    for step in address:
        root = root[step] if isinstance(step, int) else getattr(root, step)
    return root


def put_at(root: ast.AST, address: Address, node: ast.AST) -> None:
    holder, last = node_at(root, address[:-1]), address[-1]
    if isinstance(last, int):
        holder[last] = node
    else:
        setattr(holder, last, node)


def _names(tree: ast.AST) -> set[str]:
    nodes = list(ast.walk(tree))
    imported = {each.asname or each.name for each in nodes if isinstance(each, ast.alias)}
    return imported | {each.id for each in nodes if isinstance(each, ast.Name)}
