"""Explains an exception or an exit that a NaN has caused. Any other gets no word."""

from __future__ import annotations

import contextlib
import dis
import linecache
import math
import re
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.recording import Flight
from nanguard.backends.torch._explain.replay.plan import Setting, is_bad_number
from nanguard.backends.torch._explain.source import LogReplay
from nanguard.backends.torch._protect.parameters import holds_floats
from nanguard.core.incident import NonFiniteError
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.scan import measure
from nanguard.core.sites import is_own_file, locals_of
from nanguard.diagnosis import limits
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.failures import ABOUT_NUMBERS, ABOUT_SHAPES, causes_of, is_about_numbers
from nanguard.guard.replay.log import Entry, Result, line_at
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.console import say

if TYPE_CHECKING:
    from nanguard.backends.torch._explain.replay.traced import StepPlayer

# What `backward` says where the script has put a constant in the place of a bad loss.
_NO_GRAPH = "does not require grad and does not have a grad_fn"
_TESTS = frozenset({"isnan", "isinf", "isfinite", "isposinf", "isneginf"})
_MOST_READS, _NEAR = 8, 15  # and lines between a check and its `raise`


class _CheckReplay(LogReplay):
    """Only a replay can tell whether a NaN is behind the error, so it comes before the notice."""

    error: BaseException

    def recorded(self) -> Trace | None:
        return self.player.trace() if self.player else None

    def new_player(self, *args: Any) -> StepPlayer:
        from nanguard.backends.torch._explain.replay.traced import CheckPlayer

        player = CheckPlayer(*args)
        player.in_error = lambda error: list(_suspects(error).values())
        return player

    def faults(self) -> list[Fault]:
        player: Any = self.traced()
        self.player = player
        if (trace := player.trace()) is None:
            return []
        if player.suspects:
            trace.targets[:] = [(Role.LOSS, each) for each in player.suspects]
        elif not any(each.kind == kinds.BACKWARD for each in self.goals):
            return []
        bad = [value for _, value in trace.targets if value.marks is not None]
        return [Fault(Role.CHECK, "the value", each.stats) for each in bad[:1]]


def explain_error(supervisor: Supervisor, setting: Setting, error: BaseException) -> None:
    flight, chain = setting.flight, list(causes_of(error))
    if any(isinstance(each, NonFiniteError | KeyboardInterrupt | MemoryError) for each in chain):
        return
    error = next(filter(is_about_numbers, chain), error)
    goals = _goals(flight, error, chain)
    log, warn = flight.log.all_entries(), supervisor.warn_on_error
    source = _CheckReplay(setting, log, goals, flight.updated, warn)
    source.frames = [frame for frame, _ in _frames(error)]
    if goals and source.plan.entries[0].number < flight.reported:
        return  # The update that it spoiled has been reported.
    faults: list[Fault] = []
    with limits.limited(lambda: say("looking for a NaN behind this error")):
        if supervisor.policy.replay and source.can_replay():
            with contextlib.suppress(limits.Abandoned):
                faults = source.faults()
        explained = bool(faults)
        if not explained and is_about_numbers(error) and flight.reported < flight.updated:
            found = _suspects(error).items()
            faults = [Fault(Role.CHECK, name, measure(each)) for name, each in found][:1]
        if faults:
            ended = "the script exits" if isinstance(error, SystemExit) else None
            headline = f"{ended or type(error).__name__ + ' is raised'} over a non-finite value"
            supervisor.notice(headline, Measurements(faults=faults), source if explained else None)


def _goals(flight: Flight, error: BaseException, chain: list[BaseException]) -> list[Entry]:
    entries = [each for each in flight.log.all_entries() if each.number >= flight.updated]
    by_message, by_check = is_about_numbers(error), _is_a_check(error)
    if _NO_GRAPH in str(error):
        reads = [each for each in entries if each.kind & kinds.READS][-_MOST_READS:]
        return [it for it in reads if _tests_numbers(it) or is_bad_number(it.note)]
    if flight.failed is not None and flight.failed[1] in map(id, chain):
        failed = flight.failed[0]
        return [failed] if by_message or (by_check and _suspects(error)) else []
    last = max((it.number for it in entries if it.kind & kinds.OPAQUE), default=-1)
    reads = [each for each in entries if each.number > last and each.kind & kinds.READS]
    reads = [each for each in reads[-_MOST_READS:] if not _is_finite_number(each.note)]
    if not by_message:
        reads = [it for it in reads if by_check and _decides(it, error)]
    passes = [each for each in entries if each.kind == kinds.BACKWARD] if by_message else []
    frames = _frames(error)
    known = (flight.log.find(it) for it in _suspects(error).values()) if by_message else ()
    held = [each.array() for each in known if isinstance(each, Result)] if frames else []
    marks = [flight.mark(torch.Tensor.isnan, (each,), None, kinds.PLAIN) for each in held]
    return [*reads, *filter(None, marks)] or passes


def _decides(read: Entry, error: BaseException) -> bool:
    """Whether the script has read this shortly before it gave up, and it can be about a NaN."""
    lines = [(code, line_at(code, offset)) for code, offset in read.frames]
    near = any(
        code is frame.f_code and 0 <= line - its <= _NEAR
        for frame, line in _frames(error)
        for code, its in lines
    )
    if not near or read.note is not None:
        return near
    return _tests_numbers(read) or _is_assertion_on_values(error)


def _tests_numbers(entry: Entry, depth: int = 4) -> bool:
    name = kinds.name_of(entry.function)
    if name in _TESTS or (name.strip("_") == "ne" and len(set(map(id, entry.args))) == 1):
        return True
    if depth == 0 or entry.kind & kinds.OPAQUE or entry.function is None:
        return False
    makers = (each.entry for each in entry.references() if isinstance(each, Result))
    return any(_tests_numbers(each, depth - 1) for each in makers)


def _suspects(error: BaseException) -> dict[str, torch.Tensor]:
    """The bad tensors of the innermost frame that has any. Those that its line names come first."""
    for depth, (frame, line) in enumerate(_frames(error)):
        tensors = {k: v for k, v in locals_of(frame).items() if issubclass(type(v), torch.Tensor)}
        stats = {name: measure(each) for name, each in tensors.items() if holds_floats(each)}
        bad = [name for name, each in stats.items() if not each.finite]
        words = set(re.findall(r"\w+", _text(frame, line, 2)))
        named = [name for name in bad if name in words]
        if not is_about_numbers(error):
            if named or depth:
                return {name: tensors[name] for name in named}
            continue
        # What holds -inf alone is most often a mask.
        found = named or [it for it in bad if depth == 0 or stats[it].nan or stats[it].posinf]
        if found:
            return {name: tensors[name] for name in sorted(found, key=lambda it: not stats[it].nan)}
    return {}


def _is_a_check(error: BaseException) -> bool:
    """Whether the script itself has chosen to stop."""
    if isinstance(error, SystemExit):
        return True
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if (
        entry is None
        or dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] != "RAISE_VARARGS"
    ):
        return False
    text = _text(entry.tb_frame, entry.tb_lineno, _NEAR)
    return _is_assertion_on_values(error) or ABOUT_NUMBERS.search(text) is not None


def _is_assertion_on_values(error: BaseException) -> bool:
    innermost = _frames(error)[:1]
    texts = [_text(frame, line, 0) for frame, line in innermost]
    return isinstance(error, AssertionError) and not any(map(ABOUT_SHAPES.search, texts))


def _is_finite_number(note: Any) -> bool:
    return type(note) is float and math.isfinite(note)


def _frames(error: BaseException) -> list[tuple[FrameType, int]]:
    """The innermost first."""
    found = traceback.walk_tb(error.__traceback__)
    return [each for each in found if not is_own_file(each[0].f_code.co_filename)][::-1]


def _text(frame: FrameType, line: int, before: int) -> str:
    file = frame.f_code.co_filename
    return "".join(linecache.getline(file, each) for each in range(line - before, line + 1))
