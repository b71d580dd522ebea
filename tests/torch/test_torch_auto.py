"""Unmodified scripts under `nanguard run`, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCENARIOS = Path(__file__).with_name("torch_auto_scenarios.py")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    command = [sys.executable, "-m", "nanguard", "run", "--out", "out", str(SCENARIOS)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "protection goes on" not in done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("scenario", "incidents"),
    [
        ("plain_loop", [[1, "loss"]]),
        ("copied_model_and_optimizer", [[1, "loss"]]),
        ("frozen_backbone", [[1, "loss"]]),
        ("bare_parameter", [[0, "group0.0"]]),
        ("scaler", [[1, "loss"]]),
        ("value_clipping", [[0, "1.bias"]]),
        ("subclass_calling_super", [[1, "loss"]]),
        ("wrapper_around_an_optimizer", [[1, "loss"]]),
        ("scripts_own_guard", [[1, "loss"]]),
        ("compiled_model", [[1, "loss"]]),
        ("scripted_model", [[1, "loss"]]),
        ("two_networks", [[1, "loss"], [1, "loss"]]),
        ("pickles_are_plain", []),
        ("optimizers_are_freed", []),
        ("evaluation_on_bad_data", []),
    ],
)
def test_scenario(seen, scenario, incidents):
    assert seen[scenario] == incidents


def test_trace_from_explains_a_fault_in_the_preprocessing(run_script, tmp_path):
    source = """
        import torch

        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(5):
            x = torch.rand(4, 3) + 1
            x[2, 0] = 3 - step
            features = x.log()
            optimizer.zero_grad()
            model(features).mean().backward()
            optimizer.step()
    """
    done = run_script(source, "--out", "out", "--trace-from", "3")
    assert done.returncode == 0, done.stderr
    first = json.loads((tmp_path / "out" / "incidents.jsonl").read_text().splitlines()[0])
    found = [first["diagnosis"][key] for key in ("cause", "line", "rows")]
    assert (first["step"], found) == (3, ["singularity", 9, [2]])
