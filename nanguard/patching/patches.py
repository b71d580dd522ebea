"""Patches as rows of a table. Each is applied at a named moment, and can be removed again.

A patch stays for as long as one of its holders needs it. A holder is any object that can be
weakly referenced: a guard's supervisor, the settings of `install`, or one `with` block.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from nanguard.patching.import_hooks import stop_waiting, when_imported
from nanguard.patching.tracebacks import hide_own_frames

Hook = Callable[..., Any]  # receives the original, then the call's arguments

_ABSENT = object()
_lock = threading.RLock()


def around(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """A function that looks like `original`, and passes each call to `hook`."""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        try:
            return hook(original, *args, **kwargs)
        except BaseException as error:
            hide_own_frames(error, original)
            raise

    return patched


@dataclasses.dataclass(frozen=True, eq=False)
class Patch:
    """One row of an adapter's `PATCHES`.

    Args:
        target: `module:attribute` or `module:Class.attribute`. The module is not imported for it.
        hook: gets each call, with the original as its first argument.
        when: the moment at which it is applied.
        reason: why nothing public will do, as a sentence for `nanguard doctor`.
        probe: uses the framework's public API in a way that must pass through the target.
        wrap: makes the replacement from the original and a hook.
        aliases: packages whose modules offer the same object, and get the replacement too.
        optional: whether some supported releases lack the target.
    """

    target: str
    hook: Hook
    when: Moment
    reason: str
    probe: Callable[[], object]
    wrap: Callable[[Any, Hook], Any] = around
    aliases: tuple[str, ...] = ()
    optional: bool = False

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def locate(self, owner: object = None) -> tuple[Any, str] | None:
        """The object that has the target, and its name there. None if it is optional and absent."""
        *path, name = self.target.partition(":")[2].split(".")
        try:
            if owner is None:
                owner = functools.reduce(getattr, path, sys.modules[self.module])
            getattr(owner, name)
        except AttributeError:
            if self.optional:
                return None
            raise
        return owner, name

    def fires(self) -> bool | None:
        """Whether the probe passes through the target. None if that is optional and absent, or
        if its whole package is."""
        calls = []

        def note(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls.append(True)
            return original(*args, **kwargs)

        try:
            importlib.import_module(self.module)
        except ImportError:
            if self.optional or self.module.partition(".")[0] not in sys.modules:
                return None
            return False
        if self.locate() is None:
            return None
        moment = Moment("it is probed")
        table(dataclasses.replace(self, hook=note, when=moment))
        with moment.applied():
            self.probe()
        return bool(calls)


class Moment:
    """When some patches are first needed. The description completes "applied when ..."."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.patches: list[Patch] = []

    def apply(self, holder: object, owner: object = None) -> None:
        """Applies this moment's patches, each once its module is imported. Repeats do nothing.

        `owner` takes the place of the targets' class, for a subclass with a method of its own.
        """
        for patch in self.patches:
            with _lock:
                key = patch, id(owner)
                application = _applications.get(key)
                is_new = application is None
                if application is None:
                    application = _applications[key] = _Application(patch, owner)
                application.holders[id(holder)] = holder
                application.active = True
            if is_new:
                when_imported(patch.module, application.put_on)

    @contextlib.contextmanager
    def applied(self, owner: object = None) -> Iterator[None]:
        """Applies this moment's patches for a while. Blocks may overlap, also across threads."""
        holder = _Block()
        try:
            self.apply(holder, owner)
            yield
        finally:
            release(holder)


def table(*patches: Patch) -> tuple[Patch, ...]:
    """Makes a `PATCHES` table. Code that reaches a moment then needs to know only the moment."""
    for patch in patches:
        patch.when.patches.append(patch)
    return patches


def release(holder: object) -> None:
    """Removes the patches that `holder` alone needed."""
    with _lock:
        for each in list(_applications.values()):
            if each.holders.pop(id(holder), None) is not None and not each.holders:
                each.active = False
        _take_off_inactive()


def remove_unheld() -> None:
    """Removes the patches whose holders have all been freed."""
    with _lock:
        for each in list(_applications.values()):
            each.active = bool(each.holders)
        _take_off_inactive()


def applied() -> list[Patch]:
    """The patches that are in force, or waiting for their module."""
    return [each.patch for each in list(_applications.values()) if each.active]


class _Block:
    """The holder for one `with` block."""


class _Application:
    """A patch on one owner, with all that is needed to take it off."""

    def __init__(self, patch: Patch, owner: object) -> None:
        self.patch = patch
        self.holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.active = True
        self._owner = owner
        self._place: tuple[Any, str] | None = None
        self._before: Any = _ABSENT  # as the owner's own table had it
        self._original: Any = None
        self._replacement: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's class with its methods, and so with their patches."""
        return _application_at, (os.getpid(), id(self))

    def put_on(self) -> None:
        try:
            place = self.patch.locate(self._owner)
            if place is not None:
                with _lock:
                    self._replace(*place)
        except Exception:
            _applications.pop((self.patch, id(self._owner)), None)  # so that a repeat fails too
            raise

    def take_off(self) -> bool:
        """False if something has been put on top. The patch then stays, and passes calls on."""
        if self._place is None:
            stop_waiting(self.patch.module, self.put_on)
            return True
        owner, name = self._place
        if vars(owner).get(name) is not self._replacement:
            return False
        self._rebind_aliases(self._replacement, self._original)
        if self._before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, self._before)
        return True

    def _replace(self, owner: Any, name: str) -> None:
        self._before = vars(owner).get(name, _ABSENT)
        self._original = getattr(owner, name)
        self._replacement = self.patch.wrap(self._original, self._call)
        if isinstance(self._before, staticmethod):
            self._replacement = staticmethod(self._replacement)
        setattr(owner, name, self._replacement)
        self._place = owner, name
        self._rebind_aliases(self._original, self._replacement)

    def _call(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.active:
            return self.patch.hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _rebind_aliases(self, old: Any, new: Any) -> None:
        for module_name, module in list(sys.modules.items()) if self.patch.aliases else ():
            if module is not None and module_name.partition(".")[0] in self.patch.aliases:
                for name in [name for name, value in vars(module).items() if value is old]:
                    setattr(module, name, new)


_applications: dict[tuple[Patch, int], _Application] = {}


def _application_at(process: int, address: int) -> object:
    """In another process, the patch only passes calls on."""
    here = list(_applications.values()) if process == os.getpid() else ()
    return next((each for each in here if id(each) == address), SimpleNamespace(active=False))


def _take_off_inactive() -> None:
    # Newest first, since an older patch on the same target lies beneath it.
    for key, each in reversed(list(_applications.items())):
        if not each.active and each.take_off():
            del _applications[key]


@contextlib.contextmanager
def shadowed(instance: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute of one object for a while, unseen by its `__setattr__`."""
    attributes = vars(instance)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
