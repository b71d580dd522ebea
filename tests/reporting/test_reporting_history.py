import statistics
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanguard.reporting import history as module
from nanguard.reporting.history import MOST_BUCKETS, RECENT_STEPS, History
from nanguard.reporting.report.reading import Folder


def recording_in(folder):
    (recording,) = Folder(folder).recordings
    return recording


def test_a_long_run_stays_small_and_keeps_its_peaks_and_its_end(tmp_path):
    history, start, stop = History(tmp_path, "run", 0, "numpy"), 5000, 305_000
    for step in range(start, stop):
        history.add(step, 1e9 if step == 123_457 else 1 / step, None if step % 2 else 2.0)
    history.flush()
    recording = recording_in(tmp_path)
    loss = recording.curves["loss"]
    peak = loss.high.argmax()
    assert MOST_BUCKETS / 2 <= len(loss.first) <= MOST_BUCKETS
    assert (loss.first[0], loss.last[-1], loss.high[peak]) == (start, stop - 1, 1e9)
    assert loss.first[peak] <= 123_457 <= loss.last[peak]
    assert recording.curves["norm"].mean == pytest.approx(2.0)
    assert recording.recent["loss"].mean.tolist() == [
        1 / s for s in range(stop - RECENT_STEPS, stop)
    ]


# Importing DyNet, as other tests do, makes the whole process flush subnormals to zero.
FIGURES = st.none() | st.floats(allow_nan=False, allow_infinity=False, allow_subnormal=False)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), FIGURES, st.booleans()), min_size=1, max_size=40))
def test_buckets_agree_with_the_steps_in_any_order(tmp_path_factory, steps):
    folder = tmp_path_factory.getbasetemp() / "buckets"
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="raise"):
        patch.setattr(module, "MOST_BUCKETS", 4)
        history = History(folder, "run", 0, "numpy")
        for step, loss, flush in steps:
            history.add(step, loss, sys.float_info.max)
            if flush:
                history.flush()
        history.flush()
    for first, last, low, mean, high in zip(*recording_in(folder).curves["loss"], strict=True):
        losses = [loss for step, loss, _ in steps if first <= step <= last and loss is not None]
        if not losses:
            assert np.isnan([low, mean, high]).all()
            continue
        assert (low, high) == (min(losses), max(losses))
        tolerance = 1e-9 * max(map(abs, losses)) + 1e-300
        assert mean == pytest.approx(statistics.mean(losses), abs=tolerance)


def test_a_killed_run_keeps_most_of_its_history(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    history = History(tmp_path, "run", 0, "numpy")
    for step in range(1000):
        clock[0] += 0.1
        history.add(step, 1.0, 1.0)
    assert recording_in(tmp_path).curves["loss"].last[-1] > 880


def test_a_failed_write_is_not_retried_on_every_step_and_loses_nothing(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(module, "monotonic", lambda: clock[0])
    history = History(tmp_path, "run", 0, "numpy")
    (tmp_path / "history").touch()
    clock[0] = 5.0
    with pytest.raises(FileExistsError):
        history.add(0, 1.0, 1.0)
    history.add(1, 2.0, 1.0)
    (tmp_path / "history").unlink()
    history.flush()
    assert recording_in(tmp_path).curves["loss"].mean.tolist() == [1.0, 2.0]
