"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.reachable import ReachableNames


def trace_call(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Trace | None:
    owner = getattr(fn, "__self__", None)
    within_reach = [fn, owner, *args, *kwargs.values(), *ReachableNames(fn).values()]
    recorder = TorchRecorder(each for each in within_reach if isinstance(each, torch.nn.Module))
    recorder.inputs(args, kwargs)
    with recorder:
        result = fn(*args, **kwargs)
    recorder.outputs(result)
    return recorder.result()
