"""One run of the failed step on an edited source: the code for it, and what that code saw."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from nanguard.remedies import code
from nanguard.remedies.observed import Observed
from nanguard.remedies.source import Address, Source, node_at, parse, put_at, walk

# Gets a value and a function that notes it. It returns the value, or one that stands for it.
Peek = Callable[[Any, Callable[[Any], None]], Any]

_PLACEHOLDER = "\0nanguard trial"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def _look(value: Any, note: Callable[[Any], None]) -> Any:
    note(value)
    return value


class Trial:
    """The source's own text is what runs. The expressions at `watched` also report their values."""

    def __init__(self, source: Source, watched: Iterable[Address]) -> None:
        self.source = source
        self.watched = frozenset(watched)
        self._seen: dict[Address, Observed] = {}
        self._peek: Peek | None = None
        self._thread: int | None = None

    @contextlib.contextmanager
    def running(self, peek: Peek = _look) -> Iterator[None]:
        self._peek, self._thread = peek, threading.get_ident()
        try:
            yield
        finally:
            self._peek = self._thread = None

    def take_seen(self) -> dict[Address, Observed]:
        """Hands the values over, since a framework's caches may keep the trial alive."""
        seen, self._seen = self._seen, {}
        return seen

    @contextlib.contextmanager
    def in_functions(self, peek: Peek = _look) -> Iterator[None]:
        """Has the file's functions run their edited text in this thread, and only here."""
        swaps = self._swaps()
        try:
            for function, _, edited in swaps:
                function.__code__ = edited
            with self.running(peek):
                yield
        finally:
            for function, before, _ in swaps:
                function.__code__ = before

    @property
    def here(self) -> bool:
        return self._thread == threading.get_ident()

    def see(self, address: Address, value: Any) -> Any:
        is_numeric = isinstance(value, int | float) or hasattr(type(value), "shape")
        if self._peek is None or not (is_numeric or hasattr(value, "dtype")):
            return value
        return self._peek(value, functools.partial(self._note, address))

    def _note(self, address: Address, value: Any) -> None:
        observed = self._seen.get(address) or Observed()
        # One that cannot be read, as under `vmap`, stays unseen, and so gets no remedy.
        with contextlib.suppress(Exception):
            observed.add(value)
            self._seen[address] = observed

    def module(self, name: str) -> Any:
        return importlib.import_module(name)

    def plain_tree(self) -> ast.Module:
        """The edited module, with objects whose constructors were edited made where they act."""
        tree = parse(self.source.text)
        for call, constructor in self.source.rebuilt.items():
            callee = node_at(tree, call).func
            node_at(tree, call).func = made = copy.deepcopy(node_at(tree, constructor))
            for node in ast.walk(made):
                ast.copy_location(node, callee)
        return tree

    def tree(self) -> ast.Module:
        """The same with its probes, and with the line numbers of the original. See `bind`."""
        tree, lines = self.plain_tree(), self.source.first_lines
        for address, node in list(walk(tree))[::-1]:
            if isinstance(node, ast.Name) and node.id in self.source.new_imports:
                module = ast.Constant(self.source.new_imports[node.id])
                put_at(tree, address, _call(node, "module", module))
            elif address in self.watched:
                put_at(tree, address, probed(node, address))
        each: Any
        for each in ast.walk(ast.fix_missing_locations(tree)):
            if getattr(each, "end_lineno", None):
                each.lineno, each.end_lineno = lines[each.lineno], lines[each.end_lineno]
                each.col_offset = each.end_col_offset = 0
        return tree

    def bind(self, compiled: CodeType) -> CodeType:
        return code.bind(compiled, _PLACEHOLDER, self)

    def _swaps(self) -> list[tuple[FunctionType, CodeType, CodeType]]:
        original, tree = self.source.original, self.tree()
        plain = parse(original.text)
        changed = set()
        for address, node in list(walk(plain))[::-1]:
            if isinstance(node, _FUNCTIONS) and _merge(node, tree, address):
                changed.add(min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))))
        merged = self.bind(code.compiled(ast.fix_missing_locations(tree), original.file))
        pairs = code.twins(code.compiled(original.text, original.file), merged)
        # Code objects compare by content, so a function whose file has changed finds no twin.
        edits = {old: new for old, new in pairs if old.co_firstlineno in changed}
        return [
            (each, each.__code__, edits[each.__code__])
            for each in (original.functions if edits else ())
            if each.__code__ in edits
            and each.__code__.co_freevars == edits[each.__code__].co_freevars
        ]


def probed(node: Any, address: Address) -> Any:
    where = ast.Constant(address)  # type: ignore[arg-type]
    if not isinstance(node, ast.AugAssign):
        return _call(node, "see", where, node)
    result = copy.deepcopy(node.target)
    result.ctx = ast.Load()
    both = [node, ast.Expr(_call(node, "see", where, result))]
    return ast.copy_location(ast.If(ast.Constant(True), both, []), node)


def _call(node: ast.AST, method: str, *arguments: ast.expr) -> ast.Call:
    return ast.copy_location(ast.Call(code.member(_PLACEHOLDER, method), [*arguments], []), node)


def _merge(old: Any, tree: ast.Module, address: Address) -> bool:
    """Gives an edited function both bodies, since other threads may call it during the trial."""
    try:
        new = node_at(tree, address)
    except (AttributeError, IndexError):  # a lambda inside an expression that was replaced
        return False
    if type(new) is not type(old) or ast.dump(new) == ast.dump(old):
        return False
    here = code.member(_PLACEHOLDER, "here")
    if isinstance(old, ast.Lambda):
        new.body = ast.IfExp(here, new.body, old.body)
    else:  # The first body has made these declarations, and they may not come after a use.
        body = [each for each in old.body if not isinstance(each, ast.Global | ast.Nonlocal)]
        new.body = [ast.If(here, new.body, body)]
    return True
