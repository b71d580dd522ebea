"""Keras chooses its backend once, so each of the others needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The tests that run code of a backend's own.
ONLY = [
    "test_a_bad_batch_leaves_no_mark_on_the_model_or_its_metrics",
    "test_a_bad_gradient_is_explained_and_logged_wherever_the_callback_stands",
    "test_a_stop_reaches_the_caller_and_leaves_a_usable_model",
    "test_rollback_tames_a_rate_that_is_too_high",
    "test_a_loss_scalers_overflows_are_its_own_but_a_bad_batch_is_not",
    "test_a_skip_restores_the_state_of_a_stateful_layer",
    "test_backup_and_restore_resumes_the_guard",
    "test_install_is_slow_to_stop_a_fit_and_uninstall_lets_go_of_the_model",
]
SCRIPT = """
import pickle

import keras
import numpy as np

from nanguard.integrations.keras import GuardCallback


def make_model():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


x, y = np.ones((12, 3), "float32"), np.ones((12, 1), "float32")
x[6] = np.nan
options = dict(batch_size=4, shuffle=False, verbose=0)

fitted = make_model()
fitted.train_on_batch(x[4:8], y[4:8])
history = fitted.fit(x, y, **options).history
assert history["nanguard/bad_steps"] == [2.0], history
copied = pickle.loads(pickle.dumps(fitted))

own, callback = make_model(), GuardCallback()
own.fit(x, y, callbacks=[callback], **options)
assert len(callback.guard.incidents) == 1

for model in (fitted, copied, own):
    assert all(np.isfinite(each).all() for each in model.get_weights())
"""


@pytest.fixture(autouse=True)
def quick_compilation(monkeypatch):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_callback_on_another_backend(backend):
    suite = Path(__file__).with_name("test_keras_callback.py")
    tests = [f"{suite}::{name}" for name in ONLY]
    tests.append(str(suite.with_name("test_keras_explain.py")))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests],
        env={**os.environ, "KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert done.returncode == 0, done.stdout[-6000:]


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_run_attaches_the_callback_and_guards_nothing_twice(
    backend, run_script, tmp_path, monkeypatch
):
    monkeypatch.setenv("KERAS_BACKEND", backend)

    done = run_script(SCRIPT, "--out", "out")

    assert done.returncode == 0, done.stderr[-6000:]
    log = [json.loads(each) for each in (tmp_path / "out/incidents.jsonl").read_text().splitlines()]
    assert [(each["step"], each["framework"]) for each in log] == [
        (step, backend) for step in (0, 2, 1)
    ]
    found = log[0]["diagnosis"]
    assert (found["cause"], found["rows"]) == ("bad-input", [2])
