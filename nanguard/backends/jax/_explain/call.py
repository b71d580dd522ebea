"""Traces one call, for `nanguard.explain`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from nanguard.backends.jax._modes import mode
from nanguard.diagnosis.trace import Trace


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace | None:
    if reason := mode().why_unhooked:
        raise RuntimeError(f"nanguard cannot explain JAX {jax.__version__}: {reason}")
    # Only now, since the recorder does not load on every release.
    recorder = importlib.import_module("nanguard.backends.jax._explain.recorder")
    return recorder.record_call(fn, args, kwargs)
