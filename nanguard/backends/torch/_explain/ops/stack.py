"""What the Python frames of an operation say about it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from nanguard.backends.torch._internals import tracing as internals
from nanguard.backends.torch._internals.flight import FUNCTION_APPLY, runs_compiled_function
from nanguard.core.sites import Site, is_user_file, site_among

_TORCH = Path(torch.__file__).parent
_OTHER, _USER, _MODULE, _FUNCTION, _OPTIMIZER, _CHECKPOINT, _COMPILER, _INSTALLED = range(8)


@dataclass(slots=True)
class Stack:
    site: Site | None = None
    module: FrameType | None = None  # the innermost call of a module
    root: FrameType | None = None  # and the outermost
    function: FrameType | None = None  # the innermost call of a custom autograd function
    optimizer: bool = False
    checkpoint: bool = False
    compiled: bool = False


EMPTY = Stack()  # autograd's engine ran the operation itself


def replayed_call(function: Any, args: Any, kwargs: Any) -> Any:
    """Makes a logged call again. Its frame shows where the replay's own frames begin."""
    return function(*args, **kwargs)


def read_stack(start: FrameType | None, outer: Sequence[tuple[str, int, str]] = ()) -> Stack:
    """Reads outward, but not beyond autograd's engine: the line that began backward is no clue.

    In a replay, `outer` has the frames that first made the call.
    """
    if start is None or start.f_code is internals.ENGINE_CALL:
        return EMPTY
    stack = Stack()
    frames: list[FrameType] = []
    installed: list[FrameType] = []
    frame: FrameType | None = start
    while frame is not None and (code := frame.f_code) is not internals.ENGINE_CALL:
        if code is replayed_call.__code__:
            stack.site = stack.site or _site([*installed, *frames[-1:]], outer)
            return stack
        kind = _kind_of(code.co_filename)
        if stack.site is None:
            frames.append(frame)
        if code is FUNCTION_APPLY or code is internals.FUNCTION_BACKWARD:
            stack.function = stack.function or frame
        elif kind == _OTHER:
            pass
        elif kind == _USER:
            # Finding a frame's line is slow, so only those that matter are passed on.
            stack.site = stack.site or _site([*installed, *frames[-2:]])
        elif kind == _INSTALLED:
            if code.co_name != "__torch_function__":  # A tensor's class only passes the call on.
                installed = installed or frames[-2:]
        elif code is internals.MODULE_CALL:
            stack.module, stack.root = stack.module or frame, frame
        else:
            stack.optimizer |= kind == _OPTIMIZER
            stack.checkpoint |= kind == _CHECKPOINT
            stack.compiled |= kind == _COMPILER and runs_compiled_function(frame)
        frame = frame.f_back
    stack.site = stack.site or _site(installed)
    return stack


def in_optimizer(frame: FrameType | None) -> bool:
    """Whether the frame itself runs one of PyTorch's optimizers."""
    return frame is not None and _kind_of(frame.f_code.co_filename) == _OPTIMIZER


def _site(frames: list[FrameType], outer: Sequence[tuple[str, int, str]] = ()) -> Site | None:
    lines = [(each.f_code.co_filename, each.f_lineno or 0, each.f_code.co_name) for each in frames]
    return site_among([*lines, *outer])


@functools.cache
def _kind_of(file: str) -> int:
    path = Path(file)
    if is_user_file(file):
        return _USER
    if site_among([(file, 0, "")]) is not None:
        return _INSTALLED
    if _TORCH / "optim" in path.parents:
        return _OPTIMIZER
    return {
        Path(internals.MODULE_CALL.co_filename): _MODULE,
        Path(internals.FUNCTION_BACKWARD.co_filename): _FUNCTION,
        _TORCH / "utils" / "checkpoint.py": _CHECKPOINT,
        _TORCH / "_dynamo" / "eval_frame.py": _COMPILER,
    }.get(path, _OTHER)
