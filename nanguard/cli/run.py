"""`nanguard run`: guards an unmodified script."""

from __future__ import annotations

import argparse
import atexit
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from nanguard.cli import launch
from nanguard.core.incident import NonFiniteError
from nanguard.core.policy import ACTIONS, SPIKE_ACTIONS, Policy
from nanguard.guard import install, run
from nanguard.guard.run import RunSettings
from nanguard.reporting.console import say

STOPPED_BY_GUARD = 3


def configure(parser: argparse.ArgumentParser) -> None:
    default = Policy()
    parser.usage = "nanguard run [options] (script.py | -m module) [args ...]"
    add = parser.add_argument
    add("--out", metavar="DIR", help="write the incident log, history and bad batches here")
    add("--action", choices=ACTIONS, default=default.action, help="for a bad step (%(default)s)")
    add("--spike", choices=SPIKE_ACTIONS, default=default.spike, help="for a spike (%(default)s)")
    for flag, meaning in (
        ("patience", "bad steps in a row that roll back or stop the run"),
        ("rollbacks", "how often to restore a snapshot before stopping"),
        ("snapshot_every", "steps between snapshots"),
    ):
        name, value = f"--{flag.replace('_', '-')}", getattr(default, flag)
        add(name, type=int, metavar="N", default=value, help=f"{meaning} (%(default)s)")
    add("--no-replay", action="store_true", help="never run a bad step again to explain it")
    tracing = parser.add_mutually_exclusive_group().add_argument
    tracing("--trace", action="store_const", const=0, dest="trace_from", help="trace every step")
    tracing("--trace-from", type=_step, metavar="STEP", help="trace from this step on")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help="the script and its arguments")


def execute(args: argparse.Namespace) -> int:
    is_module = args.module is not None
    # Taken from the raw words, since argparse drops a script's own `--`.
    words = _command_words(args.arguments, args.module, args.script)
    if not words:
        args.parser.error("name a script, or a module with -m")
    if not is_module and not Path(words[0]).exists():
        args.parser.error(f"can't open file {words[0]!r}: no such file")
    try:
        policy = Policy(
            args.action,
            args.spike,
            args.patience,
            args.rollbacks,
            args.snapshot_every,
            replay=not args.no_replay,
        )
    except ValueError as error:
        args.parser.error(str(error))
    out = None if args.out is None else str(Path(args.out).resolve())
    command = shlex.join(["-m"] * is_module + words)
    settings = RunSettings(policy, out, args.trace_from, command, _make_scratch_folder())
    atexit.register(_finish, settings, os.getpid())
    install.start(settings)
    return _run(settings, words, is_module)


def _command_words(arguments: list[str], module: list[str] | None, script: list[str]) -> list[str]:
    if module is not None:
        return arguments[arguments.index("-m") + 1 :] if "-m" in arguments else module + script
    script = script[1:] if script[:1] == ["--"] else script
    return arguments[len(arguments) - len(script) :]


def _run(settings: RunSettings, words: list[str], is_module: bool) -> int:
    try:
        (launch.run_module if is_module else launch.run_script)(words[0], words[1:])
    except SystemExit as request:
        stopped = _close_guards()
        if not (stopped or (request.code and run.happened_in_a_worker(settings, "stop"))):
            raise
    except BaseException as error:
        own_stop = isinstance(error, NonFiniteError) and error.incident is not None
        if not own_stop:
            launch.print_traceback(error)
        _close_guards()
        if isinstance(error, KeyboardInterrupt):
            sys.excepthook = lambda *_: None  # Python ends by SIGINT, as callers expect.
            raise
        # A worker's stop reaches us wrapped in another error.
        if not (_caused_by_stop(error) or run.happened_in_a_worker(settings, "stop")):
            return 1
    else:
        if not _close_guards():
            return 0
    print(f"nanguard: the guard stopped the run (exit status {STOPPED_BY_GUARD})", file=sys.stderr)
    return STOPPED_BY_GUARD


def _caused_by_stop(error: BaseException | None) -> bool:
    while error is not None and not (isinstance(error, NonFiniteError) and error.incident):
        error = error.__cause__
    return error is not None


def _close_guards() -> bool:
    supervisors = sys.modules.get("nanguard.guard.supervisor")  # Importing it would load NumPy.
    return supervisors is not None and supervisors.close_all()


def _make_scratch_folder() -> str | None:
    try:
        return tempfile.mkdtemp(prefix="nanguard-")
    except OSError:
        return None


def _finish(settings: RunSettings, pid: int) -> None:
    """At exit, since threads and workers may still train when the script's last line has run."""
    if os.getpid() != pid:
        return
    if not (run.happened_here("update") or run.happened_in_a_worker(settings, "update")):
        say(
            "no update was seen, so nothing was guarded. The script never stepped an "
            "optimizer of PyTorch, optax, TensorFlow, Keras or DyNet; a hand-written update needs "
            "a Guard from nanguard.backends."
        )
    if settings.scratch is not None:
        shutil.rmtree(settings.scratch, ignore_errors=True)


def _step(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a step is a whole number from 0 up, not {text!r}")
    return int(text)
