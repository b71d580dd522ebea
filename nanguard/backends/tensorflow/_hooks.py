"""Puts a function around one of TensorFlow's own."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

Hook = Callable[..., Any]  # receives the original, then the call's arguments

_ABSENT = object()


def around(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # AutoGraph's mark for its own output. The public `do_not_convert` would also turn it off
    # for every function of the user's that is traced below the hook.
    hooked.autograph_info__ = None  # type: ignore[attr-defined]
    return hooked


def hook_method(owner: Any, name: str, hook: Hook) -> None:
    setattr(owner, name, around(getattr(owner, name), hook))


def hook_function(original: Callable[..., Any], hook: Hook) -> None:
    """Replaces the function in each of the many modules of TensorFlow that offer it."""
    hooked = around(original, hook)
    for module_name, module in list(sys.modules.items()):
        if module is not None and module_name.partition(".")[0] == "tensorflow":
            for name in [name for name, value in vars(module).items() if value is original]:
                setattr(module, name, hooked)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, unseen by objects that track what is assigned to them."""
    put, remove = object.__setattr__, object.__delattr__
    if isinstance(owner, type):
        put, remove = setattr, delattr
    before = vars(owner).get(name, _ABSENT)
    put(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            remove(owner, name)
        else:
            put(owner, name, before)
