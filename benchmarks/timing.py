"""Interleaved timing: whatever disturbs the machine falls on all the contenders alike."""

from __future__ import annotations

import multiprocessing
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

_SHORTEST_SAMPLE = 0.002  # seconds; quicker functions are timed in batches
_TURN, _PAUSE = 0.04, 0.005  # seconds; in the pause, the last process's threads stop spinning
_clock = time.process_time if os.environ.get("BENCHMARK_CLOCK") == "cpu" else time.perf_counter

Step = Callable[[], object]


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

    def sample(name: str, calls: int) -> float:
        function, start = contenders[name], _clock()
        for _ in range(calls):
            function()
        return (_clock() - start) / calls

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


def means_apart(
    makers: Mapping[str, Callable[[], Step]], *, seconds: float, starts: int = 5
) -> dict[str, float]:
    """The seconds a call of each maker's step, for contenders that patch their whole process.

    Each gets a new process, and they take short turns until each has worked for about `seconds`.
    All of that time counts, since a cost may come in bursts. Memory lies differently in each new
    process, so the result is the median of several `starts`, as ratios to the first contender.
    """
    runs = [_run_apart(makers, seconds) for _ in range(starts)]
    first = next(iter(makers))
    unit = statistics.median(each[first] for each in runs)
    return {name: unit * statistics.median(it[name] / it[first] for it in runs) for name in makers}


def _run_apart(makers: Mapping[str, Callable[[], Step]], seconds: float) -> dict[str, float]:
    context = multiprocessing.get_context("forkserver")
    pipes, processes = {}, []
    for name, make in makers.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_take_turns, args=(make, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes[name].recv()

    def turn(name: str, calls: int) -> float:
        time.sleep(_PAUSE)
        pipes[name].send(calls)
        return pipes[name].recv()

    order, shuffle = list(makers), random.Random(0).shuffle
    quickest = min(turn(name, 1) for name in order)
    calls = max(1, round(_TURN / quickest))
    rounds, totals = max(3, round(seconds / (calls * quickest))), dict.fromkeys(order, 0.0)
    for _ in range(rounds):
        shuffle(order)
        for name in order:
            totals[name] += turn(name, calls) / (rounds * calls)
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(0)
        process.join()
    return totals


def _take_turns(make: Callable[[], Step], pipe: Connection) -> None:
    step = make()
    step()
    pipe.send(None)
    while calls := pipe.recv():
        start = _clock()
        for _ in range(calls):
            step()
        pipe.send(_clock() - start)
