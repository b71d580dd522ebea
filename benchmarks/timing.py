"""Interleaved timing: whatever disturbs the machine falls on all the contenders alike."""

from __future__ import annotations

import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

_SHORTEST_SAMPLE = 0.002  # seconds; quicker functions are timed in batches


class Row(NamedTuple):
    """One line of the table. `target` is the largest acceptable ratio; None is for context."""

    work: str
    peer: str
    seconds: float
    peer_seconds: float
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds


def medians(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 5.0,
    min_rounds: int = 9,
    warmup: int = 3,
) -> dict[str, float]:
    """The median seconds a call of each function, from rounds that call each equally often.

    Rounds go on for about `seconds`. On a busy machine, BENCHMARK_CLOCK=cpu counts the process's
    CPU time instead of the wall clock, which is fair only to single-threaded work.
    """
    clock = time.process_time if os.environ.get("BENCHMARK_CLOCK") == "cpu" else time.perf_counter

    def sample(name: str, calls: int) -> float:
        function, start = contenders[name], clock()
        for _ in range(calls):
            function()
        return (clock() - start) / calls

    order = list(contenders)
    quickest = min(sample(name, 1) for _ in range(max(warmup, 1)) for name in order)
    calls = max(1, round(_SHORTEST_SAMPLE / max(quickest, 1e-6)))
    samples: dict[str, list[float]] = {name: [] for name in order}
    shuffle = random.Random(0).shuffle  # A fixed order would favour whoever finds the cache warm.
    deadline = time.perf_counter() + seconds
    while len(samples[order[0]]) < min_rounds or time.perf_counter() < deadline:
        shuffle(order)
        for name in order:
            samples[name].append(sample(name, calls))
    return {name: statistics.median(times) for name, times in samples.items()}
