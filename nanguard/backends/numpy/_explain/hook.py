"""What rewritten code calls in place of its operators and functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from nanguard.backends.numpy._explain.recorder import NumpyRecorder
from nanguard.backends.numpy._explain.rewrite import rewritten
from nanguard.backends.numpy._explain.values import is_tracked
from nanguard.core.sites import is_user_file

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
    recorder = NumpyRecorder.current()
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
    """Outside a recording it only does what the code asked for."""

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

    def iterate(self, items: Any) -> Any:
        is_batch = type(items) is np.ndarray and items.ndim > 0
        return map(_Indexed(items).__getitem__, range(len(items))) if is_batch else items

    def callee(self, function: Any) -> Any:
        if function is zip or function is enumerate:
            return lambda *args, **kwargs: function(*map(self.iterate, args), **kwargs)
        return traced(function)


_HOOK = _Hook()


def traced(function: Any) -> Any:
    """What to call in place of `function`, so that the active recorder sees its work."""
    recorder = NumpyRecorder.current()
    if recorder is None:
        return function
    if isinstance(function, functools.partial):
        return functools.partial(traced(function.func), *function.args, **function.keywords)
    if isinstance(function, MethodType) and _is_users(function.__func__):
        return MethodType(traced(function.__func__), function.__self__)
    if not isinstance(function, type) and _is_users(type(function).__call__):
        return MethodType(traced(type(function).__call__), function)
    if _is_users(function):
        copy = rewritten(function, _HOOK, recorder.trial)
        return copy or functools.partial(recorder.run_unseen, function)
    return _as_one_operation(recorder, function) if _is_numeric(function) else function


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename)


def _is_numeric(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(function, np.ufunc) or isinstance(owner, np.ndarray | np.generic | np.ufunc):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in _NUMERIC_PACKAGES or any(function is each for each in _BUILTINS)


def _as_one_operation(recorder: NumpyRecorder, function: Any) -> Callable[..., Any]:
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
