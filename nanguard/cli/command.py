"""Runs a command as a child process, and passes on its signals and its exit status."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_KEYBOARD = ("SIGINT", "SIGQUIT")


def find_command(word: str) -> str | None:
    """The program that `word` names, unless it is a Python script to run in this process."""
    path = Path(word)
    if path.is_file():
        with path.open("rb") as file:
            first = file.readline(200)
        foreign = first.startswith(b"#!") and b"python" not in first
        binary = b"\0" in first and not first.startswith(b"PK")  # Python runs zip files.
        is_program = (foreign or binary) and path.suffix != ".py" and os.access(path, os.X_OK)
        return str(path.absolute()) if is_program else None
    return None if (path / "__main__.py").exists() else shutil.which(word)


def run_command(program: str, words: list[str]) -> int:
    """The status is negative where a signal ended the command."""
    early: list[int] = []
    child: subprocess.Popen[bytes] | None = None

    def forward(number: int, frame: object) -> None:
        if child is None:
            early.append(number)
        # A terminal sends these to the whole foreground group, and twice is not the same as once.
        elif not (signal.Signals(number).name in _FROM_KEYBOARD and _in_foreground()):
            child.send_signal(number)

    for each in signal.Signals:
        if each.name in _FORWARDED and signal.getsignal(each) is not signal.SIG_IGN:
            signal.signal(each, forward)
    child = subprocess.Popen([program, *words[1:]], close_fds=False)
    for number in early:
        child.send_signal(number)
    return child.wait()


def die_of(number: int) -> int:
    """Ends this process by the signal that ended the command, as its caller expects."""
    with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    return 128 + number


def _in_foreground() -> bool:
    with contextlib.suppress(AttributeError, OSError), open("/dev/tty") as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
