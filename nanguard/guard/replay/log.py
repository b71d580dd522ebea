"""The flight recorder's log: an eager framework's calls, kept so that they can be made again.

An entry holds no result. Its arguments name the entries that made them, or hold an array from
outside the log. The log has two generations, and forgets the older one whenever it is full.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nanguard.core.sites import is_user_file, site_among

MOST_ENTRIES = 8192  # in a generation
MOST_BYTES = 32 << 20  # of the outside arrays that are new in a generation
_LARGEST_HELD = 256 << 20  # A larger array is a data set, or something that the script must free.
_LARGEST_RESULT_HELD = 4 << 20
_DEEPEST, _WIDEST = 5, 512
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type(...), type, range, slice}
)

Frames = tuple[tuple[CodeType, int], ...]  # each with its `f_lasti`, the innermost first


class Entry:
    """One call. `kind` and `state` are the adapter's: what sort of call, and under which modes."""

    __slots__ = ("args", "frames", "function", "kind", "kwargs", "note", "number", "state")

    def __init__(
        self, function: Any, args: Any, kwargs: Any, frames: Frames, kind: int, state: Any
    ) -> None:
        self.function = function  # None once the entry has been forgotten
        self.args = args
        self.kwargs = kwargs
        self.frames = frames  # the last is the user's, if any is
        self.kind = kind
        self.state = state
        self.number = 0
        self.note: Any = None

    def references(self) -> Iterator[Result | Outside]:
        return references_in([self.args, self.kwargs])

    def lines(self) -> list[tuple[str, int, str]]:
        """The frames as `site_among` takes them."""
        return [(code.co_filename, line_at(code, at), code.co_name) for code, at in self.frames]


class Result(NamedTuple):
    """The array at `place` among those that an entry returned."""

    array: Callable[[], Any]  # gives None once the script has let it go
    entry: Entry
    place: int


class Outside:
    """An array that no entry of this generation made. `earlier`: an entry of the last one did."""

    __slots__ = ("array", "earlier", "facts", "held")

    def __init__(self, array: Any, held: bool, facts: Any, earlier: Result | None) -> None:
        self.array: Callable[[], Any] = weakref.ref(array)
        self.held = array if held else None
        self.facts = facts
        self.earlier = earlier


class Built(NamedTuple):
    """An object of another kind than list, tuple and dict, as it was when it was passed."""

    kind: type
    parts: Any  # a list or a dict, if it is such a container
    attributes: dict[str, Any]


class Log:
    """`inspect` gives an outside array's size in bytes (-1: never hold it), and the adapter's
    facts about it. Objects of the `opaque` classes are passed as they are."""

    def __init__(
        self, array_type: type, inspect: Callable[[Any], tuple[int, Any]], opaque: tuple[type, ...]
    ) -> None:
        self.entries: list[Entry] = []
        self.count = 0  # of all entries so far
        self.first = 0  # the number of the oldest that is not forgotten
        self.most_bytes = MOST_BYTES
        self.known: dict[int, Result | Outside] = {}
        self._array_type = array_type
        self._inspect = inspect
        self._opaque = (enum.Enum, weakref.ref, *opaque)
        self._older: list[Entry] = []
        self._older_known: dict[int, Result | Outside] = {}
        self._bytes = 0

    def add(
        self, function: Any, args: Any, kwargs: Any, frames: Frames, kind: int, state: Any
    ) -> Entry:
        if len(self.entries) >= MOST_ENTRIES or self._bytes > self.most_bytes:
            self.age()
        keywords = None
        if kwargs:  # Most are plain settings, and a call for each would show in a small step.
            keywords = kwargs.copy()
            if not ATOMS.issuperset(map(type, kwargs.values())):
                keywords.update(zip(kwargs, map(self.refer, kwargs.values()), strict=True))
        entry = Entry(function, [*map(self.refer, args)], keywords, frames, kind, state)
        entry.number = self.count
        self.count += 1
        self.entries.append(entry)
        return entry

    def returned(self, entry: Entry, result: Any) -> None:
        """Notes the arrays in the entry's result, for later entries to refer to."""
        if isinstance(result, self._array_type):
            self.known[id(result)] = _result((weakref.ref(result), entry, 0))
        else:
            for place, array in enumerate(self.arrays_in(result)):
                self.known[id(array)] = _result((weakref.ref(array), entry, place))

    def find(self, array: Any) -> Result | Outside | None:
        for known in (self.known, self._older_known):
            found = known.get(id(array))
            if found is not None and found.array() is array:
                return found
        return None

    def refer(self, value: Any, depth: int = 0) -> Any:
        """What an entry keeps for an argument. `resolve` is the inverse."""
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        if issubclass(kind, self._array_type):
            found = self.known.get(id(value))
            return found if found is not None and found.array() is value else self._enter(value)
        depth += 1
        if kind is tuple or kind is list:
            if depth > _DEEPEST or (len(value) > _WIDEST and type(value[0]) in ATOMS):
                return value
            return kind([self.refer(each, depth) for each in value])
        if depth > _DEEPEST or not _can_rebuild(kind, self._opaque):
            return value
        parts, attributes = _parts_of(value)
        if isinstance(parts, dict):
            parts = {key: self.refer(each, depth) for key, each in parts.items()}
        elif parts is not None:
            parts = [self.refer(each, depth) for each in parts]
        if kind is dict:
            return parts
        return Built(kind, parts, {key: self.refer(it, depth) for key, it in attributes.items()})

    def arrays_in(self, value: Any, depth: int = 0) -> list[Any]:
        """In the same order for the same call, which is how a `Result` is found again."""
        return [array for _, array in self.paths_in(value, depth)]

    def paths_in(self, value: Any, depth: int = 0) -> list[tuple[tuple[Any, ...], Any]]:
        """Each array, with the keys that lead to it."""
        kind: Any = type(value)
        if kind in ATOMS:
            return []
        if issubclass(kind, self._array_type):
            return [((), value)]
        items: Iterable[tuple[Any, Any]] = ()
        if depth >= _DEEPEST:
            pass
        elif issubclass(kind, (tuple, list)):
            items = enumerate(value) if value and type(value[-1]) not in (int, str) else ()
            items = enumerate(value) if len(value) <= _WIDEST else items
        elif _can_rebuild(kind, self._opaque):
            parts, attributes = _parts_of(value)
            items = (parts or attributes).items()
        return [
            ((key, *path), it) for key, each in items for path, it in self.paths_in(each, depth + 1)
        ]

    def all_entries(self) -> list[Entry]:
        return self._older + self.entries

    def age(self) -> None:
        """Forgets the older generation, and begins a new one."""
        for entry in self._older:  # Newer entries may refer to these, and those to older ones.
            entry.function = entry.args = entry.kwargs = entry.state = entry.note = None
        self._older, self.entries = self.entries, []
        self._older_known, self.known = self.known, {}
        self.first = self._older[0].number if self._older else self.count
        self._bytes = 0

    def clear(self) -> None:
        """Entries that are still referred to, as by an incident, stay whole."""
        self._older, self.entries, self._older_known, self.known = [], [], {}, {}
        self.first, self.most_bytes, self._bytes = self.count, MOST_BYTES, 0

    def _enter(self, array: Any) -> Outside:
        found = self._older_known.get(id(array))
        if found is not None and found.array() is not array:
            found = None
        if not isinstance(found, Outside):
            size, facts = self._inspect(array)
            held = 0 <= size <= (_LARGEST_HELD if found is None else _LARGEST_RESULT_HELD)
            self._bytes += size if held else 0
            found = Outside(array, held, facts, found)
        self.known[id(array)] = found
        return found


_result = functools.partial(tuple.__new__, Result)  # a third of the time of `Result(...)`


def resolve(kept: Any, array_of: Callable[[Result | Outside], Any]) -> Any:
    """An argument as a replay passes it. Its containers and objects are copies."""
    kind = type(kept)
    if kind is Result or kind is Outside:
        return array_of(kept)
    if kind is tuple or kind is list:
        return kind([resolve(each, array_of) for each in kept])
    if kind is dict:
        return {key: resolve(each, array_of) for key, each in kept.items()}
    if kind is not Built:
        return kept
    parts = resolve(kept.parts, array_of)
    if issubclass(kept.kind, tuple):
        return tuple.__new__(kept.kind, parts)
    built = kept.kind.__new__(kept.kind)
    getattr(built, "__dict__", {}).update(resolve(kept.attributes, array_of))
    for key, each in (parts or {}).items():
        built[key] = each
    return built


def references_in(kept: Any) -> Iterator[Result | Outside]:
    return (each for each in leaves_in(kept) if type(each) in (Result, Outside))


def leaves_in(kept: Any) -> Iterator[Any]:
    kind = type(kept)
    if kind in (tuple, list, dict, Built):
        for each in kept.values() if kind is dict else kept:
            yield from leaves_in(each)
    else:
        yield kept


def frames_from(frame: FrameType | None) -> Frames:
    """Those that make up a `Site`: an installed package's, the user's, and the one it called."""
    installed: Frames = ()
    below = None
    while frame is not None:
        code = frame.f_code
        owner = _owners.get(code.co_filename) or _owner_of(code.co_filename)
        if owner is _USERS:
            here = ((code, frame.f_lasti),)
            return here if below is None else (*installed, (below.f_code, below.f_lasti), *here)
        if owner is _INSTALLED and not installed:
            installed = ((code, frame.f_lasti),)
        below, frame = frame, frame.f_back
    return installed


def line_at(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


_USERS, _INSTALLED = "the user's", "installed"
_owners: dict[str, str] = {}


def _owner_of(file: str) -> str:
    installed = site_among([(file, 0, "")]) is not None
    _owners[file] = _USERS if is_user_file(file) else _INSTALLED if installed else "other"
    return _owners[file]


@functools.lru_cache(maxsize=1024)
def _can_rebuild(kind: type, opaque: tuple[type, ...]) -> bool:
    """True for dicts, named tuples, and objects that are no more than their attributes."""
    if issubclass(kind, opaque) or hasattr(kind, "__del__"):
        return False
    if issubclass(kind, tuple):
        return hasattr(kind, "_make")
    if issubclass(kind, dict):
        return not hasattr(kind, "default_factory")
    plain = kind.__new__ is object.__new__ and kind.__dictoffset__ != 0
    tables = [vars(each) for each in kind.__mro__]
    return plain and not any(each.get("__slots__") for each in tables)


def _parts_of(value: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(value, tuple):
        return value, {}
    attributes = value.__dict__ if type(value).__dictoffset__ else {}
    return value if isinstance(value, dict) else None, attributes
