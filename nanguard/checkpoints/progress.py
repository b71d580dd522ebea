"""Shows that a long scan is alive. A quick one shows nothing."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TextIO

from nanguard.core.incident import printable

_QUIET_START = 1.0
_WAIT_ON_TERMINAL, _WAIT_IN_LOG = 0.2, 5.0


class Progress:
    """One line that is redrawn on a terminal; in a log, a new line every few seconds."""

    def __init__(self, total: int, stream: TextIO) -> None:
        self._total, self._stream = total, stream
        self._on_terminal = stream.isatty()
        self._due = monotonic() + _QUIET_START
        self._number, self._name, self._drawn = 0, "", 0

    @contextmanager
    def on(self, path: Path) -> Iterator[None]:
        self._number += 1
        self._name = printable(path.name)
        try:
            self.update(0)
            yield
        finally:
            if self._drawn:
                self._redraw("")

    def update(self, tensors: int) -> None:
        if monotonic() < self._due:
            return
        self._due = monotonic() + (_WAIT_ON_TERMINAL if self._on_terminal else _WAIT_IN_LOG)
        text = f"scanning {self._number} of {self._total}, at tensor {tensors + 1}: {self._name}"
        if self._on_terminal:
            self._redraw(text[: shutil.get_terminal_size().columns - 1])
        else:
            print(text, file=self._stream, flush=True)

    def _redraw(self, text: str) -> None:
        print(f"\r{text:<{self._drawn}}\r", end="", file=self._stream, flush=True)
        self._drawn = len(text)
