"""Running a step's Python again takes nothing from the run, and is the step that failed."""

import queue
import sys
import threading

import numpy as np
import pytest

from nanguard.backends.numpy import Guard
from nanguard.guard.replay import barriers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GOOD, BAD = np.array([1.0, 2.0]), np.array([1.0, -1.0])


def diagnosis_of(body, *args):
    guard, weights = Guard(), np.ones(2)
    guard.protect(lambda *given: np.sqrt(body(*given) * weights).sum(), weights)(*args)
    [incident] = guard.incidents
    return incident.diagnosis


class Loader:
    def __init__(self, source):
        self.sources = {"train": source}

    def take(self):
        return next(self.sources["train"])

    def loop(self):
        for each in self.sources["train"]:
            return each
        return None

    def get(self):
        return self.sources["train"].get()

    def hidden(self):
        return next(vars(self)["sources"]["train"])


@pytest.mark.parametrize("method", ["take", "loop", "hidden"])
def test_no_batch_is_taken_from_an_iterator(method):
    batches = iter([BAD, GOOD])
    loader = Loader(batches)
    diagnosis = diagnosis_of(getattr(loader, method))
    assert diagnosis is None if method == "hidden" else diagnosis.cause == "domain"
    assert loader.sources["train"] is batches and len(list(batches)) == 1


def test_a_source_that_cannot_be_stood_in_for_is_left_alone():
    sources = (iter([BAD, GOOD]),)
    assert diagnosis_of(lambda: next(sources[0])) is None
    assert len(list(sources[0])) == 1


def test_a_step_sees_its_loader_as_it_is_and_a_replay_the_same_random_numbers():
    class Shuffled:
        epoch = 0

        def __iter__(self):
            return self

        def __len__(self):
            return 7

        def __next__(self):
            return rng.random(2)

    def body():
        assert isinstance(loader, Shuffled) and len(loader) == 7
        loader.epoch += 1
        (x,) = (each for _, each in zip(range(1), loader, strict=False))
        noted.setdefault("noise", noise := rng.random())
        return x - (noise == noted["noise"])

    rng, loader, noted = np.random.default_rng(0), Shuffled(), {}
    assert diagnosis_of(body).cause == "domain" and loader.epoch == 1


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue])
def test_no_batch_is_taken_from_a_queue(kind):
    batches = kind()
    batches.put(BAD)
    batches.put(GOOD)
    assert diagnosis_of(Loader(batches).get).cause == "domain"
    assert batches.qsize() == 1


def test_the_steps_own_iterators_are_no_obstacle():
    def body():
        parts = iter([GOOD, BAD])
        return next(parts) * next(parts) * next(each for each in [1.0])

    assert diagnosis_of(body).cause == "domain"


def test_a_cursor_and_a_schedule_are_replayed_from_where_they_stood():
    class Schedule:
        def __init__(self):
            self.position, self.rates = 0, []

        def advance(self):
            self.position += 1
            self.rates.append(0.1)
            return [BAD, GOOD][self.position - 1]

    schedule = Schedule()
    assert diagnosis_of(lambda each: each.advance(), schedule).cause == "domain"
    assert (schedule.position, schedule.rates) == (1, [0.1])


def test_a_breakpoint_stops_only_the_real_step(monkeypatch):
    stops = []
    monkeypatch.setattr(sys, "breakpointhook", stops.insert)
    assert diagnosis_of(lambda: breakpoint(0, "stop") or BAD).cause == "domain"
    assert stops == ["stop"]


def test_no_thread_is_started_again(messages):
    started = threading.Semaphore(0)

    def body():
        thread = threading.Thread(target=started.release)
        thread.start()
        thread.join()
        return BAD

    diagnosis_of(body)
    assert started.acquire(False) and not started.acquire(False)
    assert "would start a thread" in messages()[0]


def test_no_file_is_written_again(tmp_path):
    def body():
        with open(tmp_path / "log", "a") as log:  # noqa: PTH123
            log.write("step\n")
        return BAD

    assert diagnosis_of(body).cause == "domain"
    assert (tmp_path / "log").read_text() == "step\n"


def test_every_barrier_is_reached_by_its_probe():
    assert all(each.fires() for each in barriers.PATCHES)
