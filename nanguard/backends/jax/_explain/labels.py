"""Names a step's arguments by the script's variables, where a wrapper has hidden their names."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import jax

from nanguard.backends.jax._compile.pairs import dotted
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._leaves import key_name
from nanguard.core.sites import is_user_file

_LONGEST = 256  # A longer list is a data set, and not worth opening.


def label_arguments(program: Program, args: Sequence[Any]) -> None:
    """Call it at the program's first call, from the thread that makes it."""
    ins = program.plan.graph.ins
    unnamed = {id(args[at]): ins[at] for at in program.data if args and not dotted(ins[at].name)}
    frame = inspect.currentframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    for name, value in list(frame.f_locals.items()) if frame and unnamed else ():
        for path, leaf in _leaves(value):
            if (slot := unnamed.get(id(leaf))) is not None:
                label = ".".join([name, *map(key_name, path)])
                slot.label = min(label, slot.label or label, key=lambda each: each.count("."))
    for plan in program.plan.walk():
        for node, bodies in plan.bodies.items():
            for slot, source in zip(bodies[-1].graph.ins[::-1], node.ins[::-1], strict=False):
                slot.label = source.label


def _leaves(value: Any) -> list[tuple[Any, Any]]:
    def is_long(node: Any) -> bool:
        return type(node) in (list, tuple, dict) and len(node) > _LONGEST

    try:
        return jax.tree_util.tree_leaves_with_path(value, is_long)
    except Exception:  # keys that cannot be sorted, or a cycle
        return []
