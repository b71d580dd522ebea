"""Explains an exception or an exit that a NaN has caused. Any other gets no word."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import re
import traceback
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain import notices, tracing
from nanguard.backends.tensorflow._explain.flight.selection import TensorId
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.core.scan import measure
from nanguard.core.sites import Site, site_among
from nanguard.diagnosis import limits
from nanguard.diagnosis.blame import find_origins, looks_deliberate
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.console import say

_ABOUT_NUMBERS = re.compile(
    r"(?<![a-z])(is_?)?(nans?|infs?|(non-?|in)?finite|infinity)(?![a-z])|Condition x|invertible|"
    r"assertion failed|Expected '.*' to be true|Cholesky|positive.definite|converge|diverge",
    re.IGNORECASE,
)
_ABOUT_SHAPES = re.compile(r"\b(shape|size|rank|ndim|len|dtype|isinstance|None)\b")
_MISTAKES = (LookupError, NameError, AttributeError, TypeError, OSError, MemoryError)
_LATEST = 200  # operations, among which the failed check is looked for


def is_about_numbers(error: BaseException) -> bool:
    """TensorFlow's messages quote a stack, in indented lines that say nothing of the error."""
    lines = (each for each in str(error).splitlines()[:2000] if not each.startswith("  "))
    return any(_ABOUT_NUMBERS.search(each[:2000]) for each in lines)


class Evidence:
    """What the statements that failed were looking at: values that they name, and their lines."""

    def __init__(self, error: BaseException) -> None:
        self.values: dict[str, Any] = {}
        self.lines: set[tuple[str, int]] = set()
        self.site: Site | None = None
        by_message = is_about_numbers(error)
        if isinstance(error, _MISTAKES) or not isinstance(error, Exception | SystemExit):
            return
        places = list(traceback.walk_tb(error.__traceback__))[::-1]
        entries = [(frame.f_code.co_filename, line, "") for frame, line in places]
        self.site = site = site_among(entries)
        # The innermost line outside the frameworks, and for an installed package also the user's.
        wanted = {each[:2] for each in (site, site and site.inside) if each}
        for (frame, line), entry in zip(places, entries, strict=True):
            if entry[:2] in wanted:
                self._add(frame, line, by_message, isinstance(error, SystemExit))

    def _add(self, frame: FrameType, line: int, by_message: bool, exits: bool) -> None:
        file = frame.f_code.co_filename
        *outer, statement = _statements_around(file, line) or [None]
        tests: list[Any] = [each.test for each in outer[-1:] if isinstance(each, ast.If)]
        if isinstance(statement, ast.Assert):
            tests = [statement.test]
        elif not (exits or isinstance(statement, ast.Raise)):
            tests = [getattr(statement, "value", None)] if by_message else []
        for test in filter(None, tests):
            if by_message or not _ABOUT_SHAPES.search(ast.unparse(test)):
                self.lines.update((file, at) for at in range(test.lineno, test.end_lineno + 1))
                self.values.update(_bad_values(test, frame))

    def is_at(self, site: Site | None) -> bool:
        return any(each and each[:2] in self.lines for each in (site, site and site.inside))


class _Traced(Replayable):
    """Only a trace can tell whether a NaN is behind an error, so it comes before the notice."""

    def __init__(self, trace: Trace, source: Replayable, site: Site | None) -> None:
        self._trace, self._source, self._site = trace, source, site

    def recorded(self) -> Trace:
        return self._trace

    def batch(self) -> Any:
        return self._source.batch()

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        site = self._site
        if diagnosis.file or site is None:
            return self._source.complete(diagnosis)
        return replace(diagnosis, file=site.short_file, line=site.line, source=site.source)


def explain_error(supervisor: Supervisor, error: BaseException) -> None:
    if not supervisor.policy.replay or (isinstance(error, SystemExit) and not error.__traceback__):
        return
    chain = list(_chain(error))
    evidence = next((it for it in map(Evidence, chain) if it.lines), Evidence(error))
    failed = next(filter(None, map(notices.failed_call, chain)), None)
    if failed is not None and any(is_about_numbers(each) for each in chain):
        source = failed(supervisor, (), _mark_failure)
    else:
        source = _from_log(supervisor, evidence)
    if source is None:
        return
    slow = functools.partial(say, "looking for a NaN behind this error")
    with contextlib.suppress(limits.Abandoned), tracing.log_paused(), limits.limited(slow):
        trace = source.replay()
        faults = _faults(trace) if trace else []
        if trace and faults:
            exits = isinstance(error, SystemExit)
            ended = "the script exits" if exits else f"{type(error).__name__} is raised"
            traced = _Traced(trace, source, evidence.site)
            supervisor.notice(
                f"{ended} over a non-finite value", Measurements(faults=faults), traced
            )


def _from_log(supervisor: Supervisor, evidence: Evidence) -> Replayable | None:
    log, everything = tracing.current_log(), tracing.logged_step(supervisor, [])
    if not evidence.lines or log is None or everything is None:
        return None
    goals = list(evidence.values.values())
    if log.bad_read is not None and any(
        np.ndim(each) == 0 and not tf.is_tensor(each) for each in goals
    ):
        goals = [each for each in goals if tf.is_tensor(each)] or [log.bad_read]
    for entry in everything.logged[-_LATEST:]:
        if evidence.is_at(entry.caller.stack.site):
            goals += [TensorId(each) for each in (*entry.inputs, *entry.outputs) if each]
    step = tracing.logged_step(supervisor, [(Role.LOSS, goals)])
    if step is None or not step.goals:
        return None
    # What a skipped step has returned was reported with that step.
    reported = any(each.bad_steps for each in list(supervisor.trackers.values()))
    return None if reported and not step.uses_weights() else step


def _mark_failure(recorder: Any, result: Any, error: Exception | None) -> None:
    """A compiled call has failed, and now its replay has."""
    if error is not None:
        evidence = Evidence(error)
        recorder.target(Role.LOSS, list(evidence.values.values()))
        for record in recorder.trace.records[-_LATEST:]:
            for value in (*record.inputs, *record.outputs) if evidence.is_at(record.site) else ():
                recorder.trace.target(Role.LOSS, value)


def _faults(trace: Trace) -> list[Fault]:
    """The first bad target, unless all that is wrong with them is a mask."""
    bad = [value for _, value in trace.targets if value.marks is not None]
    if all(map(looks_deliberate, find_origins(bad))):
        return []
    return [Fault(Role.CHECK, bad[0].name or "the value", bad[0].stats)]


def _statements_around(file: str, line: int) -> list[Any]:
    """The outermost first."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    statements = (each for each in ast.walk(tree) if isinstance(each, ast.stmt))
    return [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]


def _bad_values(expression: ast.AST, frame: FrameType) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(expression):
        value: Any = _value_of(node, frame)
        if (variable := internals.as_variable(value)) is not None:
            value = variable
        if isinstance(value, tf.Variable) or internals.tensor_id(value) is not None:
            is_inexact = value.dtype.is_floating
        else:
            is_array = isinstance(value, np.ndarray | np.generic)
            is_inexact = type(value) is float or (is_array and value.dtype.kind == "f")
        if is_inexact and not measure(value).finite:
            yield ast.unparse(node), value


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """Of a name or an attribute, without running any code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, frame)
        return None if inspect.ismodule(owner) else inspect.getattr_static(owner, node.attr, None)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
