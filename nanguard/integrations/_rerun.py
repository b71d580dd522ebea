"""What it takes to run a trainer's step a second time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn.parallel import DistributedDataParallel


class Rerun:
    """Calls `run`. The guard reads `written`, the user's method, to tell what a step draws on."""

    def __init__(self, run: Callable[..., Any], written: Callable[..., Any]) -> None:
        self._run = run
        self.__wrapped__ = getattr(written, "__func__", written)
        self.__self__ = getattr(written, "__self__", None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


@contextlib.contextmanager
def on_this_rank(wrapper: Any) -> Iterator[None]:
    """Keeps DDP from averaging a replay's gradients: its buckets may hold the real ones."""
    if not isinstance(wrapper, DistributedDataParallel):
        yield
        return
    broadcasting, wrapper.require_forward_param_sync = wrapper.require_forward_param_sync, False
    try:
        with wrapper.no_sync():
            yield
    finally:
        wrapper.require_forward_param_sync = broadcasting


def ignore(*args: Any, **kwargs: Any) -> None:
    """Stands in for a logging method."""
