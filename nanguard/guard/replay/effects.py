"""What running a step's Python again would use up or change, through all the user's functions."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import io
import queue
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from nanguard.core.sites import is_user_file
from nanguard.guard.replay.reachable import with_nested

_DRAWING = frozenset({"__next__", "get_next", "popleft", "get_nowait", "readline", "recv"})
_IMPLICIT = frozenset(
    {"__call__", "__iter__", "__next__", "__getitem__", "forward", "backward", "call"}
)
_TABLES = (dict, defaultdict, OrderedDict, Counter)
_CONTAINERS = (list, set, deque, *_TABLES)
_UNBOUND = (staticmethod, classmethod)
_MOST_ITEMS = 16  # A longer container holds data, not helpers.
_ABSENT = object()

Table = dict[str, Any]


class Place(NamedTuple):
    """Where a value is held: under a key of a table or a sequence, or in a closure's cell."""

    holder: Any
    key: Any = None

    @property
    def writable(self) -> bool:
        return type(self.holder) is not tuple

    def read(self) -> Any:
        if type(self.holder) is CellType:
            return _contents(self.holder)
        if type(self.holder) not in (list, tuple):
            return self.holder.get(self.key)
        return self.holder[self.key] if self.key < len(self.holder) else None

    def write(self, value: Any) -> None:
        if type(self.holder) is CellType:
            self.holder.cell_contents = value
        else:
            self.holder[self.key] = value


class StepEffects:
    """Follows the names in a step's code to the user's own functions, objects and modules."""

    def __init__(self, step: Callable[..., Any], arguments: Iterable[Any] = ()) -> None:
        self.attributes: set[str] = set()  # the names that follow a dot anywhere in that code
        self._assigned: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._globals: list[tuple[Table, str]] = []
        self._cells: list[CellType] = []
        self._objects: list[Table] = []
        self._classes: list[type] = []
        self._written: list[tuple[Table, str]] = []
        self._written_cells: list[CellType] = []
        self._visit(step, is_step=True)
        found, known = list(arguments), -1
        while known != len(self._seen):
            known = len(self._seen)
            for value in (*found, *self.values(), *self._members()):
                self._visit(value)
        self._seen.clear()
        self._written += [(table, name) for table in self._objects for name in self._assigned]

    def places(self) -> list[Place]:
        """Those names, and the items of the small containers that they hold now."""
        found = [Place(*each) for each in self._globals]
        found += [Place(it, name) for it in self._objects for name in self.attributes if name in it]
        found += map(Place, self._cells)
        for each in [place.read() for place in found]:
            if type(each) in (*_TABLES, list, tuple) and len(each) <= _MOST_ITEMS:
                keys = list(each) if type(each) in _TABLES else range(len(each))
                found += [Place(each, key) for key in keys]
        return found

    def values(self) -> list[Any]:
        return [value for each in self.places() if (value := each.read()) is not None]

    def drawing_methods(self) -> frozenset[str]:
        return _DRAWING & self.attributes

    def draws_data(self) -> bool:
        return bool(self.drawing_methods()) or any(map(is_drawn_from, self.values()))

    def read(self) -> list[Any]:
        """The present values of the variables that the code assigns to, for `write`."""
        values = [table.get(name, _ABSENT) for table, name in self._written]
        return values + [_contents(cell) for cell in self._written_cells]

    def write(self, values: list[Any]) -> None:
        for (table, name), value in zip(self._written, values, strict=False):
            if value is _ABSENT:
                table.pop(name, None)
            else:
                table[name] = value
        for cell, value in zip(self._written_cells, values[len(self._written) :], strict=True):
            if value is not _ABSENT:
                cell.cell_contents = value

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes the body's assignments, and its changes to the containers that the code names."""
        variables = self.read()
        named = (*self.values(), *self._members())
        containers = [(each, each.copy()) for each in named if type(each) in _CONTAINERS]
        shared = [
            (kind, name, vars(kind)[name])
            for kind in self._classes
            for name in self._assigned & vars(kind).keys()
        ]
        try:
            yield
        finally:
            self.write(variables)
            for kind, name, value in shared:
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)
            for container, saved in containers:
                if _identities(container) != _identities(saved):
                    container.clear()
                    (container.update if hasattr(container, "update") else container.extend)(saved)

    def _members(self) -> list[Any]:
        names = self.attributes | _IMPLICIT
        return [vars(kind)[name] for kind in self._classes for name in names & vars(kind).keys()]

    def _visit(self, value: Any, is_step: bool = False) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if inspect.ismethod(value):
            parts = [value.__func__, value.__self__]
        elif kind is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif kind is property:
            parts = [value.fget]
        elif kind in _UNBOUND:
            parts = [value.__func__]
        else:
            parts = [inspect.getattr_static(value, "__wrapped__", None)] if callable(value) else []
        for part in parts:
            self._visit(part, is_step)
        if kind is FunctionType:
            if is_user_file(value.__code__.co_filename) or (is_step and parts == [None]):
                self._add_function(value)
        elif kind is ModuleType:
            if is_user_file(vars(value).get("__file__") or "<built-in>"):
                self._objects.append(vars(value))
        elif issubclass(kind, type):
            self._add_classes(value)
        elif self._add_classes(kind):
            self._objects.append(getattr(value, "__dict__", {}))
        elif kind is SimpleNamespace:
            self._objects.append(vars(value))

    def _add_classes(self, kind: type) -> bool:
        """Those of its bases that are the user's. False if there are none."""
        classes = list(filter(_is_user_class, kind.__mro__))
        self._classes += [each for each in classes if each not in self._classes]
        return bool(classes)

    def _add_function(self, function: FunctionType) -> None:
        code, table = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._cells += cells.values()
        for operation, name in _uses(code):
            if operation in ("LOAD_ATTR", "LOAD_METHOD"):
                self.attributes.add(name)
            elif operation == "STORE_ATTR":
                self._assigned.add(name)
            elif operation == "LOAD_GLOBAL":
                self._globals.append((table, name))
            elif operation == "STORE_GLOBAL":
                self._written.append((table, name))
            elif operation == "STORE_DEREF" and name in cells:
                self._written_cells.append(cells[name])


def is_drawn_from(value: Any) -> bool:
    kind = type(value)
    is_source = issubclass(kind, (Iterator, queue.Queue, queue.SimpleQueue))
    return is_source and not issubclass(kind, io.IOBase) and not hasattr(kind, "write")


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> frozenset[tuple[str, str]]:
    instructions = (each for inner in with_nested(code) for each in dis.get_instructions(inner))
    return frozenset((it.opname, it.argval) for it in instructions if isinstance(it.argval, str))


def _is_user_class(kind: type) -> bool:
    members = (it.__func__ if type(it) in _UNBOUND else it for it in vars(kind).values())
    functions = (each for each in members if type(each) is FunctionType)
    return any(is_user_file(each.__code__.co_filename) for each in functions)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return _ABSENT


def _identities(container: Any) -> list[int]:
    items = container.copy()  # Another thread may be changing it.
    return list(map(id, [*items, *items.values()] if type(items) in _TABLES else items))
