"""Messages, logs and saved state, and that their failure never costs a run."""

import errno
import json
import os

import pytest
from harness import FAULTS, assert_same, is_finite, poisoned, train

import nanguard
from nanguard import Policy
from nanguard.diagnosis.trace import Trace

MIXED = [0, poisoned(1), 2, poisoned(3), 4]


@pytest.mark.explains
def test_the_log_and_the_callback_get_every_incident(MainRun, tmp_path):
    seen = []
    guard = MainRun.Guard(out=tmp_path / "run", on_incident=seen.append)
    train(MainRun(guard), MIXED)
    assert guard.incidents == seen
    lines = (tmp_path / "run" / "incidents.jsonl").read_text().splitlines()
    records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [(each["version"], each["step"], each["rank"]) for each in records] == [
        (1, 1, 0),
        (1, 3, 0),
    ]
    assert records[0]["diagnosis"]["rows"] == [3]
    assert not nanguard.scan(nanguard.load_batch(tmp_path / "run" / records[0]["batch"])).finite


def test_a_repeat_is_counted_but_not_printed(MainRun, messages):
    guard = MainRun.Guard()
    train(MainRun(guard), MIXED * 3)
    assert len(guard.incidents) == 6
    (message,) = messages()
    assert message.startswith("nanguard: step 1 skipped")


def test_a_resumed_guard_goes_on_counting(MainRun):
    first = MainRun.Guard(Policy(patience=3))
    train(MainRun(first), [0, poisoned(1), poisoned(2)])
    second = MainRun.Guard(Policy(patience=3))
    run = MainRun(second)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    assert second.incidents == first.incidents
    with pytest.raises(nanguard.NonFiniteError) as caught:
        train(run, [poisoned(3)] * 20)
    assert caught.value.incident.step == 3


def survives(Run, guard, messages):
    """Trains through bad batches, and gives the warnings about nanguard's own failure."""
    run = train(Run(guard), MIXED)
    assert [each.step for each in guard.incidents] == [1, 3]
    assert_same(run.state(), train(Run(Run.Guard()), [0, 2, 4]).state())
    return [each for each in messages() if "protection goes on" in each]


@pytest.mark.own_failure
def test_a_raising_callback_costs_one_warning(MainRun, messages):
    (warning,) = survives(MainRun, MainRun.Guard(on_incident=lambda _: 1 / 0), messages)
    assert "ZeroDivisionError" in warning


@pytest.mark.own_failure
def test_an_unwritable_folder_costs_one_warning(MainRun, messages, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    guard = MainRun.Guard(out=tmp_path / "file" / "run")
    (warning,) = survives(MainRun, guard, messages)
    assert "output folder" in warning
    (tmp_path / "file").unlink()  # The guard writes once more when it is freed, in a later test.


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's always-full device")  # noqa: PTH110
@pytest.mark.own_failure
def test_a_full_disk_costs_one_warning(MainRun, messages, tmp_path):
    (tmp_path / "incidents.jsonl").symlink_to("/dev/full")
    (warning,) = survives(MainRun, MainRun.Guard(out=tmp_path), messages)
    assert os.strerror(errno.ENOSPC) in warning


@pytest.mark.own_failure
@pytest.mark.explains
def test_a_broken_recorder_costs_one_warning(MainRun, messages, monkeypatch):
    monkeypatch.setattr(Trace, "record", lambda *_, **__: 1 / 0)
    (warning,) = survives(MainRun, MainRun.Guard(), messages)
    assert "ZeroDivisionError" in warning


def test_replay_can_be_switched_off(MainRun):
    guard = MainRun.Guard(Policy(replay=False))
    run = train(MainRun(guard), [0, FAULTS["gradient"](1)])
    assert is_finite(run)
    (incident,) = guard.incidents
    # DyNet's failed graph is read as it stands, which is no replay.
    assert incident.diagnosis is None or MainRun.framework == "dynet"
