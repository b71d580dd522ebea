import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nanguard import Policy
from nanguard.backends.numpy import Guard

ROOT = Path(__file__).parents[2]
FRAMEWORKS = ("torch", "jax", "tensorflow", "keras", "_dynet", "dynet", "pyopencl", "scipy")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_the_package_and_the_numpy_adapter_import_no_framework():
    done = python(
        "import sys; from nanguard import *; import nanguard.backends.numpy\n"
        f"print(scan([1.0]).finite, [name for name in {FRAMEWORKS} if name in sys.modules])"
    )
    assert done.stdout == "True []\n", done.stderr


@pytest.mark.parametrize(
    ("module", "extra"),
    [(f"backends.{name}", name) for name in ("torch", "jax", "tensorflow", "dynet")]
    + [(f"integrations.{name}", name) for name in ("lightning", "transformers", "keras")],
)
def test_an_adapter_without_its_framework_names_the_extra(module, extra):
    hidden = (*FRAMEWORKS, "tf_keras", "lightning", "pytorch_lightning", "transformers")
    done = python(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))\nimport nanguard.{module}"
    )
    assert f'pip install ".[{extra}]"' in done.stderr.splitlines()[-1]


def test_objects_that_the_first_release_pickled_still_load():
    saved = pickle.loads((ROOT / "tests/fixtures/objects_v1.pickle").read_bytes())
    incident, found = saved["incident"], saved["incident"].diagnosis
    assert saved["policy"] == Policy(action="raise", patience=3, rollbacks=1)
    assert saved["error"].incident == incident and "loss is NaN" in str(saved["error"])
    assert (incident.tensors[0].nan, found.cause, found.samples) == (1, "domain", None)
    assert "domain" in str(found)
    assert pickle.loads(pickle.dumps(incident)) == incident


def test_a_state_dict_of_version_1_still_loads():
    saved = json.loads((ROOT / "tests/fixtures/state_dict_v1.json").read_text())
    guard, weights = Guard(), np.zeros(2)
    guard.load_state_dict(saved)
    step = guard.protect(lambda: float("nan"), weights)
    assert guard.state_dict() == saved
    step()
    assert [each.step for each in guard.incidents] == [70, 80]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ([], "no version"),
        ({"version": 99}, "upgrade nanguard"),
        ({"version": 1, "optimizers": [{"step": 3}], "incidents": []}, "damaged"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(state, message):
    guard = Guard()
    guard.protect(lambda: 1.0, np.zeros(2))()
    before = guard.state_dict()
    with pytest.raises(ValueError, match=message):
        guard.load_state_dict(state)
    assert guard.state_dict() == before


def test_users_text_cannot_drive_the_terminal(messages):
    params = {"\x1b[2Jw\nfake": np.zeros(2)}
    Guard().protect(lambda: next(iter(params.values())).fill(np.nan), params)()
    assert r"\x1b[2Jw\nfake" in messages()[0]
    assert "\x1b" not in messages()[0]
