"""`nanguard.install` in front of other people's training code. Run it with `tox -e libraries`."""

import random

import library_runs as runs
import numpy as np
import pytest
import torch

import nanguard

BAD = 37

# What the diagnosis must know of the bad sample: its index in the data set, or its row.
LIBRARIES = {
    runs.skorch: "sample",
    runs.ignite: "sample",
    runs.metric_learning: "sample",
    runs.diffusers: "sample",
    runs.peft: "sample",
    runs.geometric: "sample",
    runs.gpytorch: "sample",
    runs.pyro: "sample",
    runs.stable_baselines: "row",  # It draws from a replay buffer.
    runs.numpyro: "row",  # It is given slices of an array.
}
each_library = pytest.mark.parametrize("run", LIBRARIES, ids=lambda run: run.__name__)


def train(run, bad=False):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    features = np.random.randn(runs.SAMPLES, runs.FEATURES).astype(np.float32)
    if bad:
        features[BAD, 3] = np.nan
    return run(features)


@each_library
def test_a_healthy_run_has_the_same_bits_and_no_alarm(run, messages):
    plain, incidents = train(run), []
    nanguard.install(on_incident=incidents.append)
    try:
        guarded = train(run)
    finally:
        nanguard.uninstall()
    assert (incidents, messages()) == ([], [])
    for name, weights in plain.items():
        if isinstance(weights, torch.Tensor):
            assert torch.equal(weights, guarded[name]), name
        else:  # A compiled graph may fuse differently with a guard in it.
            np.testing.assert_allclose(weights, guarded[name], rtol=1e-5)


@each_library
def test_one_bad_sample_ruins_the_run_without_a_guard(run):
    try:
        assert not nanguard.scan(train(run, bad=True)).finite
    except RuntimeError as error:  # A library may meet its dead weights, and give up.
        assert "NaN" in str(error)


@each_library
def test_one_bad_sample_is_survived_and_explained_at_once(run, installed):
    assert nanguard.scan(train(run, bad=True)).finite
    nanguard.uninstall()  # A compiled step's incidents may wait until here.
    found = installed[0].diagnosis
    assert found.cause == "bad-input"
    assert found.file.endswith("library_runs.py")
    if LIBRARIES[run] == "sample":
        assert found.samples == [BAD]
    else:
        assert found.samples is None and 1 <= len(found.rows) <= 2
