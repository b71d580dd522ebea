"""What a real guard stores, read back."""

import json
from pathlib import Path

import numpy as np

import nanguard
from nanguard.backends.numpy import Guard
from nanguard.cli.main import main

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_saved_batch_is_explained_and_two_runs_are_reported(tmp_path):
    params = {"w": np.ones(2)}

    def loss_of(x):
        with np.errstate(invalid="ignore"):
            return np.log(x @ params["w"]).mean()

    for _ in range(2):
        guard = Guard(out=tmp_path)
        step = guard.protect(loss_of, params)
        step(np.ones((2, 2)))
        step(np.array([[1.0, 2.0], [1.0, -3.0]]))
    args, kwargs = nanguard.load_batch(tmp_path / guard.incidents[0].batch)
    assert nanguard.explain(loss_of, *args, **kwargs).cause == "domain"
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("return np.log(x @ params[&quot;w&quot;]).mean()") == 4  # and its patch


def test_a_state_of_version_1_still_loads():
    saved = json.loads((FIXTURES / "guard_state_v1.json").read_text())
    guard = Guard()
    guard.load_state_dict(saved)
    guard.protect(lambda: float("nan"), {"w": np.ones(2)})()
    assert [incident.step for incident in guard.incidents] == [2, 4]
