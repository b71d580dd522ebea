import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nanguard.core.incident import Diagnosis, Incident
from nanguard.reporting.log import append_incident
from nanguard.reporting.report.reading import Folder

FIXTURES = Path(__file__).parents[1] / "fixtures"


def incident(step, **fields):
    return Incident(step=step, framework="numpy", kind="nonfinite", action="skip", **fields)


def records(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def test_lines_are_strict_json_whatever_they_hold(tmp_path):
    diagnosis = Diagnosis(rows=[np.int64(3)], source='"\n\u2028\udc80')
    append_incident(tmp_path, 0, incident(1, diagnosis=diagnosis, growth={"w": [1.0, np.inf]}))
    (record,) = records(tmp_path / "incidents.jsonl")
    assert record["growth"] == {"w": [1.0, None]}
    assert (record["diagnosis"]["rows"], record["diagnosis"]["source"]) == ([3], diagnosis.source)


def test_the_file_is_the_writers_and_the_field_is_the_culprits(tmp_path):
    append_incident(tmp_path / "new", 2, incident(1, rank=1))
    assert records(tmp_path / "new" / "incidents.rank2.jsonl")[0]["rank"] == 1


def test_a_line_cut_by_a_kill_does_not_swallow_the_next(tmp_path):
    append_incident(tmp_path, 0, incident(1))
    with (tmp_path / "incidents.jsonl").open("a") as log:
        log.write('{"version": 1, "st')
    append_incident(tmp_path, 0, incident(3))
    folder = Folder(tmp_path)
    assert [each.step for each in folder.recordings[0].incidents] == [1, 3]
    assert "line 2" in folder.notes[0]


def test_a_full_disk_leaves_no_half_line(tmp_path):
    append_incident(tmp_path, 0, incident(1))
    before = (tmp_path / "incidents.jsonl").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_incident(tmp_path, 0, incident(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (tmp_path / "incidents.jsonl").read_bytes() == before


WRITER = """
import pathlib, sys
from nanguard.core.incident import Incident
from nanguard.reporting.log import append_incident
for step in range(200):
    fields = dict(framework="numpy", kind="spike", action="warn", found="x" * 20000)
    append_incident(pathlib.Path(sys.argv[1]), 0, Incident(step=step, **fields))
"""


def test_processes_share_a_log(tmp_path):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    steps = [record["step"] for record in records(tmp_path / "incidents.jsonl")]
    assert sorted(steps) == sorted([*range(200)] * 3)


def test_a_folder_of_version_1_still_reads():
    folder = Folder(FIXTURES / "run_v1")
    (recording,) = folder.recordings
    first = recording.incidents[0]
    assert (folder.notes, first.step, first.diagnosis.rows) == ([], 3, [1])
    assert first.tensors[0].nan == 1
    assert recording.curves["loss"].first.tolist() == [0, 1, 2, 3, 4]
    assert np.isnan(recording.curves["loss"].mean).tolist() == [False, False, False, True, False]
