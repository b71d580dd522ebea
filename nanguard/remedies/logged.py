"""Tries an edit in code that a replay does not run, such as the loop at the top of a script.

There the replay makes the calls that a flight recorder logged. Each is found in the source by its
instruction, so its arguments give the values of its operands' texts. The edited expression is
evaluated from those, in place of the call.
"""

from __future__ import annotations

import ast
import contextlib
import copy
import inspect
import itertools
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from nanguard.remedies import code
from nanguard.remedies.source import Address, children, node_at, put_at
from nanguard.remedies.syntax import Syntax
from nanguard.remedies.trial import Trial

_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Compare, ast.AugAssign, ast.Subscript, ast.Assign)


class LoggedCall(NamedTuple):
    key: Hashable
    code: CodeType  # of the user's frame that made it
    instruction: int
    name: str | None  # the function's; None for an object, such as a module
    function: Any


class _Place(NamedTuple):
    call: LoggedCall
    node: Any  # in the original
    address: Address


class LoggedEdits:
    def __init__(self, trial: Trial, calls: Iterable[LoggedCall]) -> None:
        self._trial, self._source = trial, trial.source.original
        self._syntax, self._edited = Syntax(self._source), trial.plain_tree()
        self._imports = self._syntax.imports | trial.source.new_imports
        self._places = {each.call.key: each for each in self._locate(calls)}
        self._logged = {each.address for each in self._places.values()}
        self._changed = [*trial.source.changed, *trial.source.rebuilt]
        self._replaced = set(filter(None, map(self._call_to_replace, self._changed)))
        parts = (ast.walk(node_at(self._edited, each)) for each in self._replaced)
        nodes = (each for part in parts for each in part if isinstance(each, ast.expr))
        self._wanted = {ast.unparse(each): _names(each) for each in nodes}
        self._values: dict[CodeType, dict[str, Any]] = defaultdict(dict)  # by their texts

    def wrap(self, key: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        """What the replay is to call for this entry."""
        place = self._places.get(key)
        if place is None:
            return function
        return lambda *args, **kwargs: self._call(place, function, args, kwargs)

    def _call(self, place: _Place, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values, is_replaced = self._values[place.call.code], place.address in self._replaced
        for node, value in self._operands(place, args, kwargs):
            address = self._source.addresses[node]
            self._bind(values, self._text_at(address), value)
            if not is_replaced and address not in self._logged:
                self._show(address, value)
        if is_replaced:
            if isinstance(place.node, ast.Call) and place.call.name is None:
                self._bind(values, ast.unparse(place.node.func), function)
            result = self._evaluate(place, values, args, lambda: function(*args, **kwargs))
        else:
            result = function(*args, **kwargs)
            self._show(place.address, result)
        if isinstance(place.node, ast.expr):
            self._bind(values, self._text_at(place.address), result)
            for target in getattr(self._source.parents[place.node], "targets", ()):
                self._bind(values, ast.unparse(target), result)
        return result

    def _show(self, address: Address, value: Any) -> None:
        if address in self._trial.watched and not self._is_new(address):
            self._trial.see(address, value)

    def _is_new(self, address: Address) -> bool:
        return any(_within(address, each) for each in self._trial.source.changed)

    def _text_at(self, address: Address) -> str:
        """The text whose value the replay has there: the edited one, if it is evaluated below."""
        edited = any(_within(each, address) for each in self._replaced)
        return ast.unparse(node_at(self._edited if edited else self._source.tree, address))

    def _bind(self, values: dict[str, Any], text: str, value: Any) -> None:
        if text in values and values[text] is not value:
            for stale in [each for each in values if text in self._wanted[each]]:
                del values[stale]
        if text in self._wanted:
            values[text] = value

    def _evaluate(
        self, place: _Place, values: dict[str, Any], args: Any, as_logged: Callable[[], Any]
    ) -> Any:
        names: dict[str, Any] = {"result": args[0] if args else None}
        old = ast.unparse(place.node)
        values.pop(old, None)

        def name(value: Any) -> ast.Name:
            names[key := f"value{len(names)}"] = value
            return ast.Name(key, ast.Load())

        def filled(node: Any, address: Address) -> Any:
            text = ast.unparse(node) if isinstance(node, ast.expr) else ""
            is_read = not isinstance(getattr(node, "ctx", None), ast.Store)
            if text == old and address != place.address and text not in values:
                values[text] = as_logged()
            if is_read and text in values and address != place.address:
                new = name(values[text])
            elif isinstance(node, ast.Name) and text in self._imports:
                new = name(pkgutil.resolve_name(self._imports[text]))
            else:
                new = copy.copy(node)
                for field, value in ast.iter_fields(node):
                    setattr(new, field, copy.copy(value) if isinstance(value, list) else value)
                for step, child in children(node):
                    put_at(new, step, filled(child, address + step))
            shown = address == place.address or self._is_new(address) or address not in self._logged
            if shown and address in self._trial.watched and text:
                return ast.Call(name(self._trial.see), [name(address), new], [])
            return new

        new = filled(node_at(self._edited, place.address), place.address)
        result = ast.Name("result", ast.Store())
        if isinstance(new, ast.AugAssign):
            new.target = result
        statement = new if isinstance(new, ast.stmt) else ast.Assign([result], new)
        module = ast.Module([statement], [])
        for node in ast.walk(module):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
        exec(code.compiled(module, "<trial>"), names)
        if isinstance(new, ast.AugAssign):
            self._show(place.address, names["result"])
        return None if isinstance(new, ast.Assign) else names["result"]

    def _call_to_replace(self, changed: Address) -> Address | None:
        """The operation that takes the changed expression; else that itself, or a later one."""
        node = node_at(self._source.tree, changed)
        above = self._source.ancestors(node)
        users = (each for each in above if not isinstance(each, ast.Attribute | ast.keyword))
        chain = [self._source.addresses[each] for each in users]
        order = [changed] if changed in self._trial.source.rebuilt else [*chain[:1], changed]
        return next((each for each in (*order, *chain[1:]) if each in self._logged), None)

    def _locate(self, calls: Iterable[LoggedCall]) -> Iterator[_Place]:
        module = code.compiled(self._source.text, self._source.file)
        # Python 3.10 knows no columns. Code that differs is another file's, or is out of date.
        codes = {module, *code.nested(module)} if hasattr(module, "co_positions") else set()
        by_end: dict[tuple[Any, Any], list[Any]] = defaultdict(list)
        node: Any
        for node in self._source.addresses:
            if isinstance(node, (ast.Call, *_OPERATORS)) and not isinstance(node, ast.Assign):
                by_end[node.end_lineno, node.end_col_offset].append(node)
        for call in calls:
            if call.code not in codes or not self._source.is_file(call.code.co_filename):
                continue
            positions = itertools.islice(call.code.co_positions(), call.instruction // 2, None)
            line, end_line, column, end_column = next(positions)
            ending = by_end[end_line, end_column]
            exact = [each for each in ending if (each.lineno, each.col_offset) == (line, column)]
            # In a chain of methods over several lines, a call begins at its own name.
            for node in exact or [each for each in ending if isinstance(each, ast.Call)]:
                if isinstance(getattr(node, "ctx", None), ast.Store):
                    node = self._source.parents[node]
                if self._is_itself(node, call):
                    yield _Place(call, node, self._source.addresses[node])
                break

    def _is_itself(self, node: ast.AST, call: LoggedCall) -> bool:
        """False for the calls that a library's function makes on behalf of the user's one."""
        if not isinstance(node, ast.Call):
            item = isinstance(node, ast.Subscript | ast.Assign)
            return isinstance(node, _OPERATORS) and item == (call.name or "").endswith("item__")
        name = self._syntax.dotted(node.func) or ast.unparse(node.func)
        if call.name is None:
            return self._syntax.dotted(node.func) is None
        return call.name.endswith(name.rpartition(".")[2])

    def _operands(self, place: _Place, args: Any, kwargs: Any) -> Iterator[tuple[ast.AST, Any]]:
        node = place.node
        if isinstance(node, ast.Call):
            yield from self._arguments(place, args, kwargs)
            return
        item = node.targets[0] if isinstance(node, ast.Assign) else node
        nodes: Sequence[Any] = [each for _, each in children(node) if isinstance(each, ast.expr)]
        if isinstance(item, ast.Subscript):
            nodes = [item.value, item.slice, *nodes[1:]][: len(args)]
        elif len(nodes) == len(args) == 2 and not isinstance(node, ast.AugAssign):
            is_swapped = self._is_swapped(place, nodes, args)
            nodes = [] if is_swapped is None else nodes[::-1] if is_swapped else nodes
        yield from zip(nodes, args, strict=False)

    def _is_swapped(self, place: _Place, nodes: Sequence[Any], args: Any) -> bool | None:
        """`2 * x` reaches the log as `mul(x, 2)`. None where the order cannot be told."""
        if (place.call.name or "").startswith("__r"):
            return True
        either_way = isinstance(place.node, ast.Compare) or type(place.node.op) in (
            ast.Add,
            ast.Mult,
        )
        if not either_way or type(args[0]) is type(args[1]) or hasattr(args[1], "shape"):
            return False
        values = self._values[place.call.code]
        for at, node in enumerate(nodes):
            is_logged = self._source.addresses[node] in self._logged
            if is_logged or values.get(ast.unparse(node)) is args[0]:
                return bool(at)
            if self._syntax.number(node) is not None:
                return not at
        return None

    def _arguments(self, place: _Place, args: Any, kwargs: Any) -> Iterator[tuple[ast.AST, Any]]:
        node, op = place.node, self._syntax.op(place.node)
        is_method = op is not None and op.method and place.call.name is not None
        nodes = [node.func.value] if is_method else []
        nodes += itertools.takewhile(lambda each: not isinstance(each, ast.Starred), node.args)
        named = dict(kwargs)
        # A framework may pass on by name what it was given by position, and the other way round.
        with contextlib.suppress(TypeError, ValueError):
            if place.call.name is not None:
                names = list(inspect.signature(place.call.function).parameters)
                named |= zip(names, args, strict=False)
                later = itertools.takewhile(kwargs.__contains__, names[len(args) :])
                args = [*args, *map(kwargs.get, later)]
        yield from zip(nodes, args, strict=False)
        yield from ((each.value, named[each.arg]) for each in node.keywords if each.arg in named)


def _within(address: Address, outer: Address) -> bool:
    return address[: len(outer)] == outer


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
