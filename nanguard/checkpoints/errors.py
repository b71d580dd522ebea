"""Why a checkpoint could not be checked."""

from __future__ import annotations

import importlib
from types import ModuleType


class UnreadableError(Exception):
    """A file, or a part of it, could not be checked. The message gives the cause."""


def truncated(name: str, missing: int) -> UnreadableError:
    return UnreadableError(
        f"truncated: the header claims {missing:,} more bytes for {name} than the file holds"
    )


def require(module: str, purpose: str) -> ModuleType:
    """Import a format's library, or say which extra brings it."""
    extra = "tensorflow" if module == "tensorflow" else "checkpoints"
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnreadableError(
            f"reading {purpose} needs {module} ({error}). Install the extra nanguard[{extra}]: "
            f'in the clone of nanguard, run  pip install ".[{extra}]"'
        ) from error


def describe_error(error: Exception) -> str:
    if isinstance(error, UnreadableError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "missing: no such file or folder"
    if isinstance(error, OSError) and error.strerror:
        return f"cannot be read: {error.strerror}"
    if isinstance(error, MemoryError):
        return "a header claims more than fits in memory"
    return f"truncated or damaged: {type(error).__name__}: {str(error)[:200]}"
