"""Records a NumPy computation, by running a rewritten copy of the user's functions."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, MethodType, TracebackType
from typing import Any

import numpy as np

from nanguard.backends.numpy._operations import axes_of, neutral_name
from nanguard.backends.numpy._rewrite import rewritten
from nanguard.backends.numpy._values import Values, is_tracked
from nanguard.core.evidence import Role
from nanguard.core.shield import Shield
from nanguard.core.sites import current_site, is_user_file
from nanguard.core.tree import leaves
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Remap, Trace

_local = threading.local()


def active() -> Recorder | None:
    return getattr(_local, "recorder", None)


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    with Recorder([], Shield()) as recorder, np.errstate(all="ignore"):
        recorder.values.name_inputs((args, kwargs))
        for _, result in leaves(traced(fn)(*args, **kwargs), strict=False):
            recorder.target(Role.LOSS, result)
    if recorder.trace is None:
        raise RuntimeError("the NumPy recorder failed; the warning above says why")
    return recorder.trace


class Recorder:
    """With `undo`, leaving it reverts every in-place write that it saw."""

    def __init__(self, params: Sequence[Any], shield: Shield, *, undo: bool = False) -> None:
        self.trace: Trace | None = Trace("numpy")
        self.values = Values(self.trace, params)
        self._shield = shield
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] | None = [] if undo else None

    def __enter__(self) -> Recorder:
        self._outer, _local.recorder = active(), self
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        _local.recorder = self._outer
        for array, before in reversed(self._overwritten or ()):
            array[...] = before

    def target(self, role: Role, array: Any) -> None:
        with self._recording():
            if self.trace is not None:
                self.trace.target(role, self.values.of(array))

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
        with self._recording():
            inputs = [self.values.of(each) for each in operands]
        result = function(*args, **kwargs)
        with self._recording():
            outputs = [written] if before is not None else _arrays_in(result)
            passed_through = before is None and any(result is each for each in operands)
            if self.trace is not None and inputs is not None and outputs and not passed_through:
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

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._shield.warn("the tracer", error)
            self.trace = None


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


_OPERATORS = {
    "Add": ("add", operator.add, operator.iadd),
    "Sub": ("subtract", operator.sub, operator.isub),
    "Mult": ("multiply", operator.mul, operator.imul),
    "Div": ("divide", operator.truediv, operator.itruediv),
    "FloorDiv": ("floor_divide", operator.floordiv, operator.ifloordiv),
    "Mod": ("remainder", operator.mod, operator.imod),
    "Pow": ("power", operator.pow, operator.ipow),
    "MatMult": ("matmul", operator.matmul, operator.imatmul),
    "USub": ("negative", operator.neg, None),
    "BitAnd": ("elementwise", operator.and_, operator.iand),
    "BitOr": ("elementwise", operator.or_, operator.ior),
    "BitXor": ("elementwise", operator.xor, operator.ixor),
    "LShift": ("elementwise", operator.lshift, operator.ilshift),
    "RShift": ("elementwise", operator.rshift, operator.irshift),
}
_BUILTINS = (float, abs, sum, min, max, pow, round)
_NUMERIC_PACKAGES = ("numpy", "scipy", "math")
_WRITE_TO_FIRST = ("copyto", "fill", "put", "putmask", "place", "fill_diagonal", "at", "sort")


def _run(name: str, function: Any, *args: Any, written: Any = None) -> Any:
    recorder = active()
    if recorder is None or not all(map(is_tracked, args[:1])):
        return function(*args)
    return recorder.run(name, function, args, {}, written)


class _Indexed:
    def __init__(self, container: Any) -> None:
        self._container = container

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        name = "take" if any(isinstance(each, np.ndarray | list) for each in keys) else "move"
        return _run(name, operator.getitem, self._container, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _run("setitem", operator.setitem, self._container, key, value, written=self._container)


class _Hook:
    """What rewritten code calls. Outside a recording it only does what the code asked for."""

    key = np.s_
    indexed = _Indexed

    def operate(self, operation: str, *operands: Any) -> Any:
        name, function, _ = _OPERATORS[operation]
        return _run(name, function, *operands)

    def update(self, operation: str, current: Any, value: Any) -> Any:
        name, _, function = _OPERATORS[operation]
        return _run(name, function, current, value, written=current)

    def update_item(self, operation: str, container: _Indexed, key: Any, value: Any) -> None:
        container[key] = self.update(operation, container[key], value)

    def update_attribute(self, operation: str, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, self.update(operation, getattr(owner, name), value))

    def attribute(self, owner: Any, name: str) -> Any:
        return _run(name, operator.attrgetter(name), owner)

    def callee(self, function: Any) -> Any:
        return traced(function)


_HOOK = _Hook()


def traced(function: Any) -> Any:
    """What to call in place of `function`, so that the active recorder sees its work."""
    recorder = active()
    if recorder is None:
        return function
    if isinstance(function, functools.partial):
        return functools.partial(traced(function.func), *function.args, **function.keywords)
    if isinstance(function, MethodType) and _is_users(function.__func__):
        return MethodType(traced(function.__func__), function.__self__)
    if not isinstance(function, type) and _is_users(type(function).__call__):
        return MethodType(traced(type(function).__call__), function)
    if _is_users(function):
        return rewritten(function, _HOOK) or _as_one_operation(recorder, function)
    return _as_one_operation(recorder, function) if _is_numeric(function) else function


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename)


def _is_numeric(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ndarray | np.generic | np.ufunc):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in _NUMERIC_PACKAGES or any(function is each for each in _BUILTINS)


def _as_one_operation(recorder: Recorder, function: Any) -> Callable[..., Any]:
    name, owner = getattr(function, "__name__", "call"), getattr(function, "__self__", None)
    first: tuple[Any, ...] = ()
    if isinstance(owner, np.ndarray | np.generic):
        function, first = getattr(type(owner), name), (owner,)

    def call(*args: Any, **kwargs: Any) -> Any:
        args = first + args
        if function is sum and args:  # a generator must be drawn before its items can be inputs
            args = (list(args[0]), *args[1:])
        writes = args and name in _WRITE_TO_FIRST and function is not np.sort
        written = args[0] if writes else kwargs.get("out")
        return recorder.run("add_n" if function is sum else name, function, args, kwargs, written)

    return call
