"""An explanation ends in time, loses no signal, and never costs the record of its incident."""

import json
import signal
import time

import numpy as np
import pytest

from nanguard.backends.numpy import Guard
from nanguard.diagnosis import limits
from nanguard.guard.step import replaying


def bad_step(folder, in_replay):
    """Runs one bad step, whose replay calls `in_replay` after it has spoilt the weights."""
    guard, weights = Guard(out=folder), np.ones(2)

    def step():
        weights[:] = np.nan
        if replaying():
            in_replay(weights)
        return weights.sum()

    guard.protect(step, weights)()
    return weights


def logged(folder):
    return [json.loads(each) for each in (folder / "incidents.jsonl").read_text().splitlines()]


def test_a_signal_is_handled_after_the_state_is_back(tmp_path):
    spoilt, seen = [], []
    keep = spoilt.append  # A replay would put the list itself back.

    def send(weights):
        keep(weights)
        signal.raise_signal(signal.SIGUSR1)

    def handler(*_):
        seen.append(spoilt[0].tolist())

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        bad_step(tmp_path, send)
    finally:
        assert signal.signal(signal.SIGUSR1, before) is handler
    assert seen == [[1.0, 1.0]]


def test_an_interrupted_explanation_leaves_the_incident_in_the_log(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bad_step(tmp_path, interrupt)
    assert [each["action"] for each in logged(tmp_path)] == ["skip"]


def test_the_log_has_the_incident_during_the_replay_and_once_after_it(tmp_path):
    during = []
    keep = during.extend

    def look(_):
        keep(logged(tmp_path))
        with (tmp_path / "incidents.jsonl").open("a") as log:
            print('{"step": "of another process"}', file=log)

    bad_step(tmp_path, look)
    assert [(each["step"], each["diagnosis"]) for each in during] == [(0, None)]
    ours, other = logged(tmp_path)
    assert ours["diagnosis"]["cause"] and other["step"] == "of another process"


def test_a_slow_explanation_says_so_and_is_given_up(tmp_path, monkeypatch, messages):
    monkeypatch.setattr(limits, "TIME_LIMIT", 0.2)
    monkeypatch.setattr(limits, "_NOTICEABLE", 0.0)

    def dawdle(weights):
        while len(messages()) < 1 or weights.sum() is not None:
            time.sleep(0.01)

    assert bad_step(tmp_path, dawdle).tolist() == [1.0, 1.0]
    assert messages()[0].startswith("nanguard: explaining step 0")
    assert "given up: it took more than 0.2 seconds" in messages()[1]
