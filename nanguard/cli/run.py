"""`nanguard run`: guards an unmodified script or command."""

from __future__ import annotations

import argparse
import atexit
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from nanguard.cli import command, launch
from nanguard.core.incident import NonFiniteError
from nanguard.core.policy import ACTIONS, SPIKE_ACTIONS, Policy
from nanguard.guard import run
from nanguard.guard.run import LIMITS, RunSettings
from nanguard.reporting.console import say
from nanguard.runner import ending, install

_POLICY_FLAGS = ("action", "spike", "rollbacks", "snapshot_every", *LIMITS)


def configure(parser: argparse.ArgumentParser) -> None:
    default = Policy()
    parser.usage = "nanguard run [options] (script.py | -m module | command) [args ...]"
    add = parser.add_argument
    add("--out", metavar="DIR", help="write the incident log, history and bad batches here")
    add("--action", choices=ACTIONS, help=f"for a bad step ({default.action})")
    add("--spike", choices=SPIKE_ACTIONS, help=f"for a spike ({default.spike})")
    for flag, meaning in (
        ("patience", "stop after this many bad steps in a row (5, and a minute with no good one)"),
        ("rollbacks", f"how often to restore a snapshot before stopping ({default.rollbacks})"),
        ("snapshot-every", f"steps between snapshots ({default.snapshot_every})"),
    ):
        add(f"--{flag}", type=int, metavar="N", help=meaning)
    add(
        "--max-bad-fraction",
        type=float,
        metavar="F",
        help="stop when more than this share of the last 100 steps were bad (only warn)",
    )
    add("--no-replay", action="store_true", help="never run a bad step again to explain it")
    tracing = parser.add_mutually_exclusive_group().add_argument
    tracing("--trace", action="store_const", const=0, dest="trace_from", help="trace every step")
    tracing("--trace-from", type=_step, metavar="STEP", help="trace from this step on")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help="the script or command, and its arguments")


def execute(args: argparse.Namespace) -> int:
    is_module = args.module is not None
    # Taken from the raw words, since argparse drops a script's own `--`.
    words = _command_words(args.arguments, args.module, args.script)
    if not words:
        args.parser.error("name a script, a command, or a module with -m")
    try:
        program = None if is_module else command.find_command(words[0])
        if not (is_module or program or Path(words[0]).exists()):
            raise ValueError(f"can't open file {words[0]!r}: no such file, and no such command")
        settings = _settings(args, shlex.join(["-m"] * is_module + words))
    except (OSError, ValueError) as error:
        args.parser.error(str(error))
    outcome = _Outcome(settings)
    atexit.register(outcome.finish)
    install.start(settings)
    if program is None:
        return _run_here(words, is_module, outcome)
    try:
        status = command.run_command(program, words)
    except OSError as error:
        args.parser.error(f"can't run {words[0]!r}: {error.strerror}")
    if status < 0:
        outcome.finish()
        return command.die_of(-status)
    return outcome.status_for(status)


def _settings(args: argparse.Namespace, words: str) -> RunSettings:
    given = {name: value for name in _POLICY_FLAGS if (value := getattr(args, name)) is not None}
    return RunSettings(
        Policy(**given, replay=not args.no_replay),
        None if args.out is None else str(Path(args.out).resolve()),
        args.trace_from,
        words,
        _make_scratch_folder(),
        unset_limits=tuple(name for name in LIMITS if name not in given),
    )


def _command_words(arguments: list[str], module: list[str] | None, script: list[str]) -> list[str]:
    if module is not None:
        return arguments[arguments.index("-m") + 1 :] if "-m" in arguments else module + script
    script = script[1:] if script[:1] == ["--"] else script
    return arguments[len(arguments) - len(script) :]


def _run_here(words: list[str], is_module: bool, outcome: _Outcome) -> int:
    try:
        (launch.run_module if is_module else launch.run_script)(words[0], words[1:])
    except SystemExit as request:
        ending.on_uncaught(request)
        own = ending.status_of(request.code)
        if (status := outcome.status_for(own)) == own:
            raise
        return status
    except BaseException as error:
        ending.on_uncaught(error)
        if not (isinstance(error, NonFiniteError) and error.incident is not None):
            launch.print_traceback(error)
        status = outcome.status_for(1, error)
        if isinstance(error, KeyboardInterrupt):
            sys.excepthook = lambda *_: None  # Python ends by SIGINT, as callers expect.
            raise
        return status
    return outcome.status_for(0)


class _Outcome:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._ended_well = False

    def status_for(self, own: int, error: BaseException | None = None) -> int:
        self._ended_well = not own
        return ending.exit_status(own, error)

    def finish(self) -> None:
        """At exit, since threads and workers may still train when the last line has run."""
        if os.getpid() != self._pid:
            return
        asked_for_help = not {"-h", "--help"}.isdisjoint(shlex.split(self._settings.command))
        explained = not self._ended_well or asked_for_help or run.happened("message")
        if not (run.happened("update") or explained):
            say(
                "no update was seen, so nothing was guarded. A NumPy step needs a Guard of its own."
            )
        if self._settings.scratch is not None:
            shutil.rmtree(self._settings.scratch, ignore_errors=True)


def _make_scratch_folder() -> str | None:
    try:
        return tempfile.mkdtemp(prefix="nanguard-")
    except OSError:
        return None


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a step is a whole number from 0 up, not {text!r}")
    return int(text)
