"""What the adapter keeps for each thread."""

from __future__ import annotations

import threading
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays.deferred import Pending
from nanguard.core.stats import ScanResult
from nanguard.guard.replay.recorder import Recorder

inside_backward = _internals.inside_backward

_NO_FLIGHT = SimpleNamespace(inside=False, awake=False, open=None, compiled=None)


class Clipping(NamedTuple):
    """One call of `clip_by_global_norm`."""

    gradients: list[weakref.ref[torch.Tensor]]  # An id would pass to the next new tensor.
    before: ScanResult | Pending  # their scan


class _Thread(threading.local):
    def __init__(self) -> None:
        # Set during an update, so that `super().step()` and a wrapper's inner optimizer pass.
        self.updating = False
        self.passes = 0  # backward passes so far
        self.fed_pass = -1  # the last of them that reached an optimizer
        self.updates = self.unfed_updates = 0  # by optimizers; the second with no pass before
        self.by_hand: Any = None  # this thread's `by_hand.passes.Passes`
        self.unscaled: list[torch.Tensor] = []  # losses that went through a GradScaler
        self.clips = 0  # calls of `clip_by_global_norm` so far
        self.recent_clips: list[Clipping] = []

        # `_protect` writes none of these.
        self.flight: Any = _NO_FLIGHT  # the flight recorder, once this thread has needed one
        self.flight_end: object = None  # stops that when the thread ends
        self.player: Any = None  # of the replay that is running
        self.arguments: Any = None  # of the watched step or the trainer's step that began last
        self.watching = False  # whether a watched step is running
        self.recorder: Recorder | None = None  # of the real steps, while they are traced
        self.tracer: object = None  # the `Tracer` that starts and stops that recorder
        self.tracer_waits = False  # for training to go on after an evaluation


thread = _Thread()
