"""Sharded engines, and ranks that do not always update together, on two real processes."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SKIPS = [[1, "skip"], [3, "skip"], [5, "skip"]]
CAUSES = [[1, "bad-input"], [1, "bad-input"], [1, "singularity"]]
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="DeepSpeed is not installed")


def launch(folder, *modules):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("rank_jobs.py"), folder, *modules]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as launcher:
        try:
            output, _ = launcher.communicate(timeout=600)
        finally:
            launcher.terminate()  # Unlike a kill, this takes hanging ranks along.
    assert launcher.returncode == 0, output[-8000:]
    found = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert not [text for each in found for text in each["said"] if "protection goes on" in text]
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    modules = ["engine_scenarios", *["deepspeed_scenarios"] * HAS_DEEPSPEED]
    return launch(tmp_path_factory.mktemp("engines"), *modules)


def on_both(ranks, scenario):
    first, second = (each[scenario] for each in ranks)
    assert first == second
    return first


def assert_skipped_together(ranks, scenario, explained=True):
    for seen in (each[scenario] for each in ranks):
        assert seen["same"], "the state is not that of a run without the bad batches"
        assert seen["incidents"] == SKIPS
    assert ranks[0][scenario]["causes"] == [[1, None]] * 3
    assert ranks[1][scenario]["causes"] == (CAUSES if explained else [[1, None]] * 3)


@pytest.mark.parametrize("kind", ["", ", nested", ", original parameters", ", gradients only"])
def test_fsdp1_skips_together_and_explains(ranks, kind):
    assert_skipped_together(ranks, f"fsdp1{kind}")


@pytest.mark.gpu
def test_ddp_on_a_gpu_skips_together_and_explains(tmp_path):
    ranks = launch(tmp_path, "gpu_scenarios")
    for scenario in ("plain", "clipped", "bucket views"):
        assert_skipped_together(ranks, scenario)


def test_install_guards_fsdp1_under_lightning(ranks):
    assert on_both(ranks, "fsdp1 under lightning") == [SKIPS, True]


def test_our_clip_takes_the_norm_of_all_of_fsdp1s_shards(ranks):
    theirs, ours = on_both(ranks, "fsdp1 clip")
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_ranks_that_have_trained_apart_judge_alike_again(ranks):
    assert on_both(ranks, "local steps") == ["spike", *["nonfinite"] * 3]


def test_a_micro_batch_is_not_lost_when_ddp_replaces_its_gradients(ranks):
    assert on_both(ranks, "bucket views") == SKIPS


def test_the_origin_is_the_rank_whose_gradients_were_bad_first(ranks):
    assert [each["averaged twice"] for each in ranks] == [[[1, None]] * 3, CAUSES]


def test_only_a_rank_that_is_surely_the_origin_says_transient(ranks):
    assert ranks[0]["spoiled once"] == [[1, None], [0, "unknown"], [0, "unknown"]]
    assert ranks[1]["spoiled once"] == [[1, "transient"], [0, None], [0, None]]


def test_power_sgd_forgets_a_skipped_step(ranks):
    assert on_both(ranks, "power sgd") == [[step + 4, action] for step, action in SKIPS]


def test_gradients_averaged_by_hand_decide_alone(ranks):
    assert on_both(ranks, "by hand")[0] == [[1, "skip"], [5, "skip"]]
    assert sum("by its gradients alone" in text for text in ranks[0]["said"]) == 1


def test_an_unknown_engine_is_left_alone_with_a_word(ranks):
    assert on_both(ranks, "unknown") == [[], []]
    assert sum("engine that nanguard does not know" in text for text in ranks[0]["said"]) == 2


def test_a_parameter_beside_ddp_is_protected(ranks):
    assert on_both(ranks, "on the side") == [[[1, "skip"]], True]


@needs_deepspeed
def test_deepspeed_skips_together_in_every_setup(ranks):
    setups = [name for name in ranks[0] if name.startswith("stage")]
    assert len(setups) == 11
    for name in setups:
        assert_skipped_together(ranks, name, explained=not name.startswith("stage 3"))


@needs_deepspeed
def test_deepspeeds_loss_scale_falls_for_an_overflow_and_not_for_a_bad_batch(ranks):
    incidents, scales = on_both(ranks, "dynamic scale")
    assert incidents == [[11, "skip"]]
    assert scales[0] > scales[-2] == scales[-1]


@needs_deepspeed
def test_a_stop_reaches_every_rank_of_deepspeed(ranks):
    assert on_both(ranks, "stop") == 1


@needs_deepspeed
def test_deepspeeds_patches_fire(ranks):
    assert on_both(ranks, "probes") == [True] * 3


@needs_deepspeed
@pytest.mark.parametrize(
    ("trainer", "skips"),
    [("accelerate", SKIPS), ("lightning", SKIPS), ("transformers", [[2, "skip"]])],
)
def test_install_guards_deepspeed_under_a_trainer(ranks, trainer, skips):
    for seen in (each[trainer] for each in ranks):
        assert (seen["finite"], seen["incidents"]) == (True, skips)
