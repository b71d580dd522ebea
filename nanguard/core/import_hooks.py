"""Calls a function once a module has been imported, without importing it."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """A finder that borrows the real one's answer, to learn when the module has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self._ready: list[tuple[str, Callable[[], None]]] = []
        self._local = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting or getattr(self._local, "searching", False):
            return None
        self._local.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._local.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def run(self, loader: Any, module: ModuleType) -> None:
        # Frameworks import each other in circles. Only when the outermost is done are all whole.
        name, depth = module.__name__, getattr(self._local, "depth", 0)
        self._local.depth = depth + 1
        try:
            loader.exec_module(module)
            self._ready += [(name, callback) for callback in self.waiting.pop(name, [])]
        finally:
            self._local.depth = depth
            while depth == 0 and self._ready:
                self._call(*self._ready.pop(0))

    def _call(self, name: str, callback: Callable[[], None]) -> None:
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


def when_imported(name: str, callback: Callable[[], None]) -> None:
    if name in sys.modules:
        callback()
        return
    _watcher.waiting.setdefault(name, []).append(callback)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
