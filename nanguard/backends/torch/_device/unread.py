"""Steps that the device has decided, and of which the host has yet to hear."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nanguard.backends.torch._arrays.device import split
from nanguard.backends.torch._device.inputs import Inputs
from nanguard.backends.torch._explain.update import StepLog
from nanguard.backends.torch._protect.measure import MeasuredStep, Reading
from nanguard.core.sites import Site
from nanguard.reporting.console import say


class Sent(NamedTuple):
    """The numbers of a `Reading`, and then the device's flag, on their way to the host."""

    numbers: torch.Tensor
    arrival: torch.Event

    @staticmethod
    def start(joined: torch.Tensor) -> Sent:
        numbers, arrival = joined.to("cpu", non_blocking=True), torch.Event(joined.device)
        arrival.record(torch.accelerator.current_stream(joined.device))
        return Sent(numbers, arrival)

    def values(self) -> list[float]:
        """It waits for this step alone. The device goes on with what was launched since."""
        if not self.arrival.query():
            self.arrival.synchronize()
        return self.numbers.tolist()


class UnreadStep(NamedTuple):
    reading: Reading
    sent: Sent
    site: Site | None
    aside: StepLog | None = None  # None for the replay of a graph

    def read(self) -> tuple[MeasuredStep, bool]:
        """The measurements, and whether the device has withheld the update."""
        *values, withheld = self.sent.values()
        step = self.reading.finish(iter(split(values, self.reading.vectors)))
        step.measurements.site = self.site
        return step, bool(withheld)


class Unread:
    """Those of one optimizer, the oldest first."""

    def __init__(self) -> None:
        self.steps: deque[UnreadStep] = deque()
        self.inputs = Inputs()
        self.scratch: dict[object, Scratch] = {}
        self._last: list[Sent] = []
        weakref.finalize(self, _say_if_skipped, self._last).atexit = False

    def add(self, step: UnreadStep) -> None:
        self.steps.append(step)
        self._last[:] = [step.sent]

    def take(self) -> UnreadStep:
        if len(self.steps) == 1:
            self._last.clear()
        return self.steps.popleft()


class Scratch:
    """Chooses between buffers of one dtype and their copies on the device, in three launches."""

    def __init__(self, values: Sequence[torch.Tensor]) -> None:
        self.shapes = [each.shape for each in values]
        sizes = [each.numel() for each in values]
        with torch.inference_mode(False):
            self.old, self.new = (values[0].new_empty(sum(sizes)) for _ in range(2))
        self.old_parts, self.new_parts = (
            [part.view(shape) for part, shape in zip(flat.split(sizes), self.shapes, strict=True)]
            for flat in (self.old, self.new)
        )


def _say_if_skipped(last: list[Sent]) -> None:
    if last and last[0].values()[-1]:
        say("the last update of an optimizer that has since been freed was bad, and was skipped")
