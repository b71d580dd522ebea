"""Takes nanguard's frames out of the tracebacks of errors that are not its own."""

from __future__ import annotations

import inspect
from types import TracebackType

from nanguard.core.incident import NonFiniteError
from nanguard.core.sites import is_own_file, is_user_file


def hide_own_frames(error: BaseException, wrapped: object = None) -> None:
    """Call it in the `except` clause of a wrapper around `wrapped`, before a bare `raise`.

    Frames go only where the error came through `wrapped` or the user's code below them, so a
    failure of nanguard's own keeps its trail. Python 3.10 puts the wrapper's own frame back.
    """
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    inner = getattr(inspect.unwrap(wrapped), "__code__", None) if callable(wrapped) else None
    kept: TracebackType | None = None
    foreign = isinstance(error, NonFiniteError)
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        foreign = foreign or code is inner or is_user_file(code.co_filename)
        if not (foreign and is_own_file(code.co_filename)):
            entry.tb_next = kept
            kept = _after_detour(entry) or entry
    error.__traceback__ = kept


def _after_detour(entry: TracebackType) -> TracebackType | None:
    """A function of PyTorch's reaches the flight recorder by a dispatcher, and is called again."""
    dispatcher = entry.tb_next
    if dispatcher is None or dispatcher.tb_frame.f_code.co_name != "handle_torch_function":
        return None
    again = dispatcher.tb_next
    return again if again and again.tb_frame.f_code is entry.tb_frame.f_code else None
