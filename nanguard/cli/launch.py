"""Runs a script or module in this process as `python` would."""

from __future__ import annotations

import builtins
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from nanguard.core.sites import is_own_file
from nanguard.patching.tracebacks import hide_own_frames


def run_script(path: str, arguments: list[str]) -> None:
    main = _become_main([path, *arguments])
    file = Path(path).absolute()
    if pkgutil.get_importer(str(file)) is not None:  # a folder or zip file with a __main__.py
        _set_first_path(str(file))
        _run_as_main("__main__", alter_argv=False)
        return
    _set_first_path(str(file.resolve().parent))
    main.__dict__.update(
        __file__=str(file), __cached__=None, __loader__=SourceFileLoader("__main__", str(file))
    )
    exec(compile(file.read_bytes(), str(file), "exec", dont_inherit=True), main.__dict__)


def run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments])
    _set_first_path(str(Path.cwd()))
    _run_as_main(name, alter_argv=True)


def print_traceback(error: BaseException) -> None:
    """Prints the script's error through its own hook, without nanguard's frames."""
    hide_own_frames(error)
    entry = error.__traceback__
    while entry is not None and is_own_file(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    sys.excepthook(type(error), error.with_traceback(entry), entry)


def _become_main(argv: list[str]) -> ModuleType:
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.argv[:] = argv
    return main


def _set_first_path(folder: str) -> None:
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder


def _run_as_main(name: str, *, alter_argv: bool) -> None:
    # What `python -m` itself calls. The public `run_module` discards `__main__` on return, which
    # breaks pickling in threads and exit handlers that outlive the module's last line.
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]
