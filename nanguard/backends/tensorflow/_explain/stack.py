"""What the call stack says about an operation: the user's line, and the phase."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.sites import Site, is_user_file, site_among

Entry = tuple[str, int, str]  # file, line, function

_LIBRARY, _WRAPPER, _DIFFERENTIATING, _OPTIMIZER, _INSTALLED, _GENERATED, _USER = range(1, 8)
# Decorators that stand between the user's line and the function that it called.
_WRAPPER_FILES = frozenset(
    "traceback_utils.py dispatch.py deprecation.py weak_tensor_ops.py tf_export.py".split()
)
_UPDATE_FUNCTIONS = frozenset({"apply", "apply_gradients", "_get_current_learning_rate"})
_DIFFERENTIATING_FILES = frozenset(
    each.co_filename
    for each in (internals.DERIVATIVE, internals.CUSTOM_DERIVATIVE, internals.BACKPROPAGATION)
)

_NEAR_FRAMES = 8
_NO_VARIABLES: Mapping[int, tf.Variable] = {}

_files: dict[str, int] = {}
_variables: weakref.WeakValueDictionary[int | None, tf.Variable] = weakref.WeakValueDictionary()


@dataclass(slots=True)
class Stack:
    """`entries` are of the innermost pass: for a derivative, only the user's own one counts."""

    entries: Sequence[Entry] = ()
    backward: bool = False
    updating: bool = False
    derivative: int | None = None  # the key of the operation that is being differentiated
    instruction: tuple[CodeType, int] | None = None  # the user's

    @property
    def site(self) -> Site | None:
        return site_among(self.entries)


def read_stack(frame: FrameType | None, whole: bool = True) -> Stack:
    """Unless `whole`, it stops at the user's line, and so may not learn the phase.

    The flight recorder calls this for every operation, so it keeps only the frames of a `Site`.
    """
    entries: list[Entry] = []
    stack, called = Stack(entries), None
    while frame is not None:
        code = frame.f_code
        kind = _files.get(code.co_filename) or _kind_of_file(code.co_filename)
        if kind == _LIBRARY:
            called = code
        elif kind == _WRAPPER:
            pass
        elif kind == _DIFFERENTIATING:
            if code is internals.DERIVATIVE or code is internals.CUSTOM_DERIVATIVE:
                stack.backward, stack.derivative = True, internals.derivative_key(frame)
                break
            if code is internals.BACKPROPAGATION:
                stack.backward = True
                break
            called = code
        elif kind == _OPTIMIZER:
            stack.updating |= code.co_name in _UPDATE_FUNCTIONS
            called = code
        elif stack.instruction is None:
            if called is not None:
                entries.append((called.co_filename, 0, called.co_name))
            entry, called = (code.co_filename, frame.f_lineno or 0, code.co_name), None
            if kind == _GENERATED:
                entry = internals.autograph_origins().get(entry[:2], entry)
            entries.append(entry)
            if kind == _USER or (kind == _GENERATED and is_user_file(entry[0])):
                stack.instruction = code, frame.f_lasti
                if not whole:
                    break
        frame = frame.f_back
    return stack


def read_traceback(traceback: Iterable[Entry]) -> Stack:
    """Likewise for the stack, innermost first, on which a graph's operation was made."""
    entries: list[Entry] = []
    stack = Stack(entries)
    for file, line, function in traceback:
        if function == internals.GRAPH_BACKPROPAGATION:
            stack.backward = True
            break
        kind = _files.get(file) or _kind_of_file(file)
        stack.updating |= kind == _OPTIMIZER and function in _UPDATE_FUNCTIONS
        if kind != _WRAPPER:
            entries.append((file, line, function))
    return stack


def _kind_of_file(file: str) -> int:
    parts = PurePath(file).parts or ("",)
    if parts[-1].startswith("__autograph_generated_file"):
        kind = _GENERATED
    elif is_user_file(file):
        kind = _USER
    elif site_among([(file, 0, "")]) is not None:
        kind = _INSTALLED
    elif file in _DIFFERENTIATING_FILES:
        kind = _DIFFERENTIATING
    elif {"tensorflow", "keras", "tf_keras"}.isdisjoint(parts):
        kind = _LIBRARY
    elif parts[-1] in _WRAPPER_FILES:
        kind = _WRAPPER
    elif "optimizers" in parts[-3:] or parts[-3:-1] == ("python", "training"):
        kind = _OPTIMIZER
    else:
        kind = _LIBRARY
    _files[file] = kind
    return kind


class Caller(NamedTuple):
    """All that is known of an eager operation only while it is running."""

    stack: Stack
    scope: str
    taping: bool
    variables: Mapping[int, tf.Variable]  # behind the handles among its inputs, by position
    custom: tuple[str, int] | None = None  # see `custom_gradient_call`
    graph: Any = None  # of the compiled function that it calls


def read_caller(
    op_type: str, inputs: Sequence[Any], frame: FrameType, scope: str, whole: bool = True
) -> Caller:
    stack, taping = read_stack(frame, whole), internals.is_taping()
    if internals.is_pure(op_type):
        custom = internals.custom_gradient_call(frame) if op_type == "Identity" else None
        return Caller(stack, scope, taping, _NO_VARIABLES, custom)
    graph = internals.called_graph(op_type, frame) if internals.is_function(op_type) else None
    taping = taping or internals.is_taped_function(op_type)
    behind = (
        (position, variable_behind(each, frame, graph))
        for position, each in enumerate(inputs)
        if each.dtype is tf.resource
    )
    variables = {position: variable for position, variable in behind if variable is not None}
    return Caller(stack, scope, taping, variables, None, graph)


def variable_behind(handle: Any, frame: FrameType | None, graph: Any = None) -> tf.Variable | None:
    key = internals.id_of(handle)
    if key not in _variables:
        near = getattr(graph, "variables", ()) if graph is not None else _locals_near(frame)
        for variable in map(internals.as_variable, near):
            if variable is not None:
                _variables[internals.tensor_id(variable.handle)] = variable
    return _variables.get(key)


def _locals_near(frame: FrameType | None) -> Iterator[Any]:
    """A variable is an argument, or `self`, in one of the few frames nearest to its operation."""
    for _ in range(_NEAR_FRAMES):
        if frame is None:
            return
        for each in list(frame.f_locals.values()):
            yield from each[:_NEAR_FRAMES] if type(each) in (list, tuple) else (each,)
        frame = frame.f_back
