"""What the call stack says about an operation: the user's line, the Keras layer, the phase."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from types import FrameType

from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.sites import Site, site_among

Entry = tuple[str, int, str]  # file, line, function

_PLAIN, _WRAPPER, _LAYER, _UPDATE = range(4)
# Decorators that stand between the user's line and the function that it called.
_WRAPPER_FILES = frozenset(
    "traceback_utils.py dispatch.py deprecation.py weak_tensor_ops.py tf_export.py".split()
)
_UPDATE_FUNCTIONS = frozenset({"apply", "apply_gradients", "_get_current_learning_rate"})


@dataclass(slots=True)
class Stack:
    """`site` is of the innermost pass: for a derivative, only the user's own derivative counts."""

    site: Site | None = None
    layer: str | None = None
    backward: bool = False
    updating: bool = False
    derivative: int | None = None  # the key of the operation that is being differentiated


def read_stack(frame: FrameType | None) -> Stack:
    stack = Stack()
    entries: list[Entry] = []
    origins = internals.autograph_origins()
    while frame is not None and not stack.backward:
        code = frame.f_code
        kind = _kind(code.co_filename, code.co_name)
        if code is internals.DERIVATIVE or code is internals.CUSTOM_DERIVATIVE:
            stack.backward, stack.derivative = True, internals.derivative_key(frame)
        elif code is internals.BACKPROPAGATION:
            stack.backward = True
        elif kind == _LAYER and stack.layer is None:
            layer = frame.f_locals["self"]
            stack.layer = getattr(layer, "path", None) or layer.name
        elif kind == _UPDATE:
            stack.updating = True
        if kind != _WRAPPER:
            place = (code.co_filename, frame.f_lineno or 0)
            entries.append(origins.get(place) or (*place, code.co_name))
        frame = frame.f_back
    stack.site = site_among(entries)
    return stack


def read_traceback(traceback: Iterable[Entry]) -> Stack:
    """Likewise for the stack, innermost first, on which a graph's operation was made."""
    stack = Stack()
    entries: list[Entry] = []
    for file, line, function in traceback:
        if function == internals.GRAPH_BACKPROPAGATION:
            stack.backward = True
            break
        kind = _kind(file, function)
        stack.updating |= kind == _UPDATE
        if kind != _WRAPPER:
            entries.append((file, line, function))
    stack.site = site_among(entries)
    return stack


@functools.lru_cache(maxsize=8192)
def _kind(file: str, function: str) -> int:
    parts = PurePath(file).parts
    if {"tensorflow", "keras", "tf_keras"}.isdisjoint(parts):
        return _PLAIN
    if parts[-1] in _WRAPPER_FILES:
        return _WRAPPER
    if function == "__call__" and parts[-2:] in (("layers", "layer.py"), ("losses", "loss.py")):
        return _LAYER
    in_optimizer = "optimizers" in parts[-3:] or parts[-3:-1] == ("python", "training")
    return _UPDATE if in_optimizer and function in _UPDATE_FUNCTIONS else _PLAIN
