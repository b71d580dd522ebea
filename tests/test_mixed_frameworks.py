"""One process, four frameworks, one policy and one log."""

import json
import runpy
from pathlib import Path

import dynet_config
import numpy as np
import pytest

import nanguard

if dynet_config.get() is None:
    dynet_config.set(mem=64, random_seed=1)

EXAMPLE = Path(__file__).parents[1] / "examples" / "mixed_frameworks.py"
FRAMEWORKS = ["torch", "jax", "tensorflow", "dynet"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    example, out = runpy.run_path(str(EXAMPLE)), tmp_path_factory.mktemp("mixed")
    example["dy"].renew_cg()
    example["dy"].zeros(4096).forward()  # clears what other tests left in DyNet's memory pool
    return example, out, example["main"](out)


def test_one_log_explains_the_bad_batch_of_each_framework(run):
    example, out, _ = run
    log = [json.loads(line) for line in (out / "incidents.jsonl").read_text().splitlines()]
    assert [each["framework"] for each in log] == FRAMEWORKS
    for incident in log:
        found = incident["diagnosis"]
        assert (incident["step"], incident["action"]) == (example["BAD_STEP"], "skip")
        assert (found["cause"], found["rows"]) == ("bad-input", [example["BAD_ROW"]])
        assert Path(found["file"]).name == EXAMPLE.name


def test_one_scan_covers_the_weights_of_all_and_finds_them_trained(run):
    example, _, weights = run
    result, norm = nanguard.scan(weights), np.linalg.norm(example["TRUE_WEIGHTS"])
    assert result.finite
    for name in ("numpy", "torch", "jax", "tensorflow", "dynet.w"):
        assert result[name].norm == pytest.approx(norm, rel=1e-2)
    assert result.norm == pytest.approx(norm * 5**0.5, rel=1e-2)


def test_one_scan_names_the_bad_array_of_each(run):
    example, *_ = run
    bad = np.array([1.0, np.nan, -np.inf], np.float32)
    model = example["dy"].ParameterCollection()
    tree = {
        "torch": example["torch"].from_numpy(bad),
        "jax": example["jnp"].asarray(bad),
        "tensorflow": example["tf"].constant(bad),
        "dynet": model.parameters_from_numpy(bad),
    }
    result = nanguard.scan(tree)
    assert (result.bad, result.nan, result.neginf) == (FRAMEWORKS, 4, 4)
