"""Which line of the user's own code is running."""

from __future__ import annotations

import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

_OWN = Path(__file__).resolve().parent.parent
_DEMO_SCRIPT = _OWN / "cli" / "demo_train.py"  # plays the part of a user's code
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_FRAMEWORKS = frozenset(
    "torch jax jaxlib optax flax equinox tensorflow keras tf_keras numpy scipy pyopencl cupy "
    "lightning pytorch_lightning lightning_fabric lightning_utilities accelerate optree "
    "tensorflow_estimator".split()
)
_USER, _INSTALLED, _MACHINERY, _NANGUARD = range(4)


class Site(NamedTuple):
    file: str
    line: int
    call: str | None = None  # the library function that this line called
    # The innermost line of an installed package that ran below it, unless that is a framework.
    inside: Site | None = None

    @property
    def source(self) -> str | None:
        return linecache.getline(self.file, self.line).strip() or None

    @property
    def short_file(self) -> str:
        path = Path(self.file)
        try:
            return str(path.relative_to(Path.cwd()))
        except (ValueError, OSError):
            return self.file


def current_site(frame: FrameType | None = None) -> Site | None:
    """The innermost line of the user's code on the stack, from `frame` or from the caller."""
    return site_among(_walk(frame or sys._getframe(1)))


def site_among(frames: Iterable[tuple[str, int, str]]) -> Site | None:
    """The user's line among (file, line, function) entries, innermost first.

    Where all code is installed, as with `-m package`, the innermost that is no framework's.
    """
    installed = call = None
    for file, line, function in frames:
        owner = _owner(file)
        if owner == _USER:
            return Site(file, line, call, installed)
        if owner == _INSTALLED and installed is None:
            installed = Site(file, line, call)
        call = function
    return installed


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A running function's variables, read without keeping their values alive."""
    table = frame.f_locals
    found = dict(table)
    # Before Python 3.13 the frame keeps that copy, and with it a batch or a model, until it ends.
    is_copy = type(table) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(table) <= 3 and sys.gettrace() is None:
        table.clear()
    return found


def is_user_file(file: str) -> bool:
    return _owner(file) == _USER


def is_own_file(file: str) -> bool:
    return _owner(file) == _NANGUARD


def _walk(frame: FrameType | None) -> Iterator[tuple[str, int, str]]:
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _owner(file: str) -> int:
    if file.startswith("<"):
        typed = file.startswith(("<stdin", "<string>", "<ipython-input", "<python-input"))
        return _USER if typed else _MACHINERY
    path = Path(file).resolve()
    if path == _DEMO_SCRIPT:
        return _USER
    if _OWN in path.parents:
        return _NANGUARD
    if path.suffix == ".pyx":
        return _MACHINERY
    for folder, package in zip(path.parts, path.parts[1:], strict=False):
        if folder in _INSTALL_FOLDERS:
            return _MACHINERY if package in _FRAMEWORKS else _INSTALLED
    launcher = path.parent == Path(sysconfig.get_path("scripts")).resolve()
    return _MACHINERY if launcher or _STANDARD_LIBRARY in path.parents else _USER
