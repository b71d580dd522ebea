"""`scan --json` is a released format. The fixture is what nanguard 0.1.0 printed for its folder."""

import json
from pathlib import Path

FIXTURE = Path(__file__).parents[1] / "fixtures" / "scan_v1"


def assert_has_all_of(new, old):
    if isinstance(old, dict):
        for key, value in old.items():
            assert_has_all_of(new[key], value)
    elif isinstance(old, list):
        for new_item, old_item in zip(new, old, strict=True):
            assert_has_all_of(new_item, old_item)
    else:
        assert (new.replace("\\", "/") if isinstance(new, str) else new) == old


def test_todays_output_has_all_of_version_1(scan_json, monkeypatch):
    monkeypatch.chdir(FIXTURE)
    status, result = scan_json("run")
    assert status == 2
    assert_has_all_of(result, json.loads(Path("output.json").read_text()))
