"""Calls a function once a module has been imported, without importing it."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[], None]

# These import a framework, and the callbacks for that framework need them whole.
_DELAYING = re.compile(r"nanguard\.(backends|integrations)\.|optax$")


class _Watcher:
    """A finder that borrows the real one's answer, to learn when the module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = {}
        self._ready: list[tuple[str, Callback]] = []
        self._searching: set[str] = set()  # Python's lock on each import keeps threads apart.
        self._depths: Counter[int] = Counter()  # by thread

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._searching or not (name in self.waiting or _DELAYING.match(name)):
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run(self, loader: Any, module: ModuleType) -> None:
        # Frameworks import each other in circles. Only when the outermost is done are all whole.
        name, thread = module.__name__, threading.get_ident()
        self._depths[thread] += 1
        try:
            loader.exec_module(module)
            self._ready += [(name, callback) for callback in self.waiting.pop(name, [])]
        finally:
            self._depths[thread] -= 1
            while not self._depths[thread] and self._ready:
                self._call(*self._ready.pop(0))

    def _call(self, name: str, callback: Callback) -> None:
        try:
            callback()
        except Exception:
            # The import fails with it. A script that swallows that must not pass on a second try.
            self.waiting.setdefault(name, []).append(callback)
            raise


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._watcher.run(self._loader, module)


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> None:
    if name in sys.modules:
        callback()
        return
    _watcher.waiting.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)


def stop_waiting(name: str, callback: Callback) -> None:
    with contextlib.suppress(KeyError, ValueError):
        _watcher.waiting[name].remove(callback)
    if not _watcher.waiting.get(name, True):
        del _watcher.waiting[name]
    if not _watcher.waiting and _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
