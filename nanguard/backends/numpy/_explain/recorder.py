"""Turns the library calls that the hook reports into the records of a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nanguard.backends.numpy._explain.operations import axes_of, neutral_name
from nanguard.backends.numpy._explain.values import Values, is_tracked
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.core.sites import Site, current_site
from nanguard.core.tree import leaves
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Finding, Record, Remap, Trace, Value
from nanguard.guard.replay.recorder import Recorder
from nanguard.remedies.trial import Trial
from nanguard.reporting.failures import WarnOnError

_FLAG_CAUSES = {"divide": "singularity", "overflow": "overflow", "invalid": "domain"}


class NumpyRecorder(Recorder):
    """With `undo`, stopping it reverts every in-place write that it saw."""

    def __init__(
        self, params: Sequence[Any], warn_on_error: WarnOnError | None = None, *, undo: bool = False
    ) -> None:
        super().__init__(Trace("numpy"), warn_on_error)
        self.trial: Trial | None = None  # whose edited functions are to run
        self.unseen_calls = 0  # that have not returned; what they have made is in no record
        self.values = Values(self.trace, params)
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] | None = [] if undo else None
        self._first_error: tuple[str, Site | None] | None = None

    def attach(self, undo: contextlib.ExitStack) -> None:
        """Rewritten code finds the current recorder by itself."""
        undo.callback(self._revert_writes)

    def _revert_writes(self) -> None:
        for array, before in reversed(self._overwritten or ()):
            array[...] = before

    def value_of(self, array: Any) -> Value:
        value = self.values.of(array)
        if value.dtype and value.marks is None and not measure(array).finite:
            return self._blame_unseen(self.trace.record("other", [], [], [array]))
        return value

    def conclude(self, loss: Any, params: Sequence[Any]) -> None:
        if loss is not None:
            self.target(Role.LOSS, loss)
        for _, array in leaves(params):
            if self.values.has_worsened(array):
                self.target(Role.RESULT, array)

    def run(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        written: Any = None,
    ) -> Any:
        """Calls a library function and records it. `written` is an array that it changes."""
        before = written.copy() if isinstance(written, np.ndarray) else None
        if before is not None and self._overwritten is not None:
            self._overwritten.append((written, before))
        op = neutral_name(name, function)
        operands = [each for each in _operands(op, args, kwargs) if is_tracked(each)]
        inputs = None
        with self.own_work():
            inputs = [self.values.of(each) for each in operands]
        result = function(*args, **kwargs)
        with self.own_work():
            outputs = [written] if before is not None else _arrays_in(result)
            passed_through = before is None and any(result is each for each in operands)
            if not self.failed and inputs is not None and outputs and not passed_through:
                site = current_site()
                record = self.trace.record(
                    op,
                    inputs,
                    [before if each is written else each for each in operands],
                    outputs,
                    name=name,
                    site=site and site._replace(call=None),
                    axes=axes_of(op, args, kwargs),
                    remap=_remap(function, args, kwargs) if op in _REMAPPED else None,
                )
                self.values.bind(outputs, record.outputs, in_place=before is not None)
        return result

    def run_unseen(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that has no source, of which NumPy's error flags are all we learn."""
        with np.errstate(divide="log", over="log", invalid="log", call=self):
            self.unseen_calls += 1
            result = self.run(function.__name__, function, args, kwargs)
            self.unseen_calls -= 1
        for record in self.trace.records[-1:]:
            if all(value.marks is None for value in record.inputs):
                self._blame_unseen(record)
        return result

    def write(self, message: str) -> None:
        """Takes NumPy's "Warning: overflow encountered in exp"."""
        self._first_error = self._first_error or (message.strip(), current_site())

    def _blame_unseen(self, record: Record) -> Value:
        detail = "made in code that cannot be traced: it is compiled, or has no source file"
        record.finding = Finding("unknown", detail)
        if self._first_error is not None:
            message, record.site = self._first_error
            words = message.removeprefix("Warning: ")
            record.name = words.split()[-1]
            detail = f"{words}, the first such error in a function that has no source to trace"
            record.finding = Finding(_FLAG_CAUSES[words.split()[0]], detail)
        return record.outputs[0]


_REMAPPED = vocabulary.MOVES - {"reshape", "transpose"}


def _operands(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    # Whole numbers are operands of arithmetic, but elsewhere they are axes and sizes.
    arithmetic = op in vocabulary.ELEMENTWISE and op != "cast"
    for each in () if op == "constant" else (*args, *(v for k, v in kwargs.items() if k != "out")):
        for item in each if isinstance(each, list | tuple) else (each,):
            if arithmetic or not isinstance(item, int):
                yield item


def _arrays_in(result: Any) -> list[Any]:
    items = result if isinstance(result, list | tuple) else (result,)
    return [each for each in items if is_tracked(each) and not isinstance(each, int)]


class _Slot:
    """Stands for a float array in the arguments of a move, so that the array can be freed."""


def _remap(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Remap:
    def substitute(tree: Any, choose: Callable[[Any], Any]) -> Any:
        nested = isinstance(tree, list | tuple)
        return type(tree)(map(choose, tree)) if nested else choose(tree)

    def vacate(item: Any) -> Any:
        inexact = is_tracked(item) and np.asarray(item).dtype.kind in "fc"
        return _Slot if inexact else item

    template = [substitute(each, vacate) for each in (*args, *kwargs.values())]
    count, keywords = len(args), list(kwargs)

    def remap(labels: list[np.ndarray | None]) -> list[Any]:
        queue = iter([each for each in labels if each is not None])
        filled = [substitute(t, lambda i: next(queue) if i is _Slot else i) for t in template]
        named = dict(zip(keywords, filled[count:], strict=True))
        named.pop("dtype", None)
        result = function(*filled[:count], **named)
        return [filled[0]] if result is None else _arrays_in(result)

    return remap
