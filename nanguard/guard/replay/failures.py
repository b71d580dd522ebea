"""Finds what a failed statement was looking at, and reports it if a NaN is behind that."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import numpy as np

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

Reader = Callable[[Any], Any]  # gives a variable's value as an array of floats, or None

ABOUT_NUMBERS = re.compile(
    r"(?<![a-z])(is_?)?(nans?|infs?|(non-?|in)?finite|infinity)(?![a-z])|invalid (values|numeric)|"
    r"between 0 and 1|positive.definite|Cholesky|invertible|ill-conditioned|infeasible|"
    r"converge|diverge|"
    # An assertion inside a graph or a kernel is always about the values of arrays.
    r"device-side assert|Condition x|assertion failed: \[|Expected '.*' to be true",
    re.IGNORECASE,
)
ABOUT_SHAPES = re.compile(r"\b(shape|size|rank|n?dim|len|dtype|device|isinstance|None)\b")
_MISTAKES = (LookupError, NameError, AttributeError, TypeError, OSError, MemoryError)


def is_about_numbers(error: BaseException) -> bool:
    """TensorFlow's messages quote a stack, in indented lines that say nothing of the error."""
    lines = (each for each in str(error).splitlines()[:2000] if not each.startswith("  "))
    named = any(ABOUT_NUMBERS.search(each[:2000]) for each in lines)
    return named and not isinstance(error, _MISTAKES)


def host_floats(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray | np.generic)
    return value if type(value) is float or (is_array and value.dtype.kind == "f") else None


class Evidence:
    """What the statements that failed were looking at: values that they name, and their lines."""

    def __init__(self, error: BaseException, read: Reader = host_floats) -> None:
        self._read = read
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
            tests = [statement] if by_message and hasattr(statement, "value") else []
        for test in filter(None, tests):
            if by_message or not ABOUT_SHAPES.search(ast.unparse(test)):
                self.lines.update((file, at) for at in range(test.lineno, test.end_lineno + 1))
                self.values.update(_bad_values(test, frame, self._read))

    def is_at(self, site: Site | None) -> bool:
        return any(each and each[:2] in self.lines for each in (site, site and site.inside))


def evidence_in(error: BaseException, read: Reader = host_floats) -> Evidence:
    """That of the first of its causes to have any."""
    found = [Evidence(each, read) for each in causes_of(error)]
    return next((each for each in found if each.lines), found[0])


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


def notice_failure(
    supervisor: Supervisor, error: BaseException, evidence: Evidence, source: Replayable
) -> None:
    """The targets of the source's trace are what the failed statement was looking at."""
    slow = functools.partial(say, "looking for a NaN behind this error")
    with contextlib.suppress(limits.Abandoned), limits.limited(slow):
        trace = source.replay()
        faults = _faults(trace) if trace else []
        if trace and faults:
            exits = isinstance(error, SystemExit)
            ended = "the script exits" if exits else f"{type(error).__name__} is raised"
            traced = _Traced(trace, source, evidence.site)
            supervisor.notice(
                f"{ended} over a non-finite value", Measurements(faults=faults), traced
            )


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


def _bad_values(expression: ast.AST, frame: FrameType, read: Reader) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(expression):
        array = read(_value_of(node, frame))
        if array is not None and not measure(array).finite:
            yield ast.unparse(node), array


def _value_of(node: ast.AST, frame: FrameType) -> Any:
    """Of a name or an attribute, without running any code."""
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return None
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, frame)
        return None if inspect.ismodule(owner) else inspect.getattr_static(owner, node.attr, None)
    return None


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
