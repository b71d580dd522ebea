import json
import math
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ENGINES = pytest.mark.parametrize("engine", ["ddp", "fsdp"])

SCRIPT = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
for step in range(20):
    x = torch.randn(8, 4)
    if dist.get_rank() == 1 and (step == 2 or step >= 6):
        x[5, 0] = float("nan")
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
"""


def torchrun(folder, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, **pipes) as launcher:
        try:
            output, _ = launcher.communicate(timeout=300)
        finally:
            launcher.terminate()  # unlike a kill, this takes hanging ranks along
    return launcher.returncode, output


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("torch_rank_scenarios.py")
    status, output = torchrun(folder, str(script), str(folder))
    assert status == 0, output
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@ENGINES
def test_all_ranks_skip_together_and_name_the_origin(ranks, engine):
    origins = {1: 1, 2: 0, 4: 1, 5: 1, 6: 1}
    for seen in (each[engine] for each in ranks):
        incidents = seen["faulty"]["incidents"]
        assert {step: rank for step, rank, _, _ in incidents} == origins
        assert {action for *_, action in incidents} == {"skip"}
        assert seen["faulty"]["weights"] == seen["plain"]["weights"]
        assert seen["faulty"]["buffers"] == seen["plain"]["buffers"]


@ENGINES
def test_the_rank_of_origin_explains_a_step_that_holds_collectives(ranks, engine):
    first, second = (each[engine]["faulty"]["causes"][:4] for each in ranks)
    assert first == [None, "bad-input", None, None]
    assert (second[0], second[1], second[3]) == ("bad-input", None, "singularity")


@ENGINES
def test_a_healthy_step_costs_one_collective(ranks, engine):
    plain, guarded = ranks[0][engine]["collectives"]
    assert guarded == plain + 1


@ENGINES
def test_a_raise_reaches_every_rank(ranks, engine):
    assert [each[engine]["stop"] for each in ranks] == [1, 1]
    assert [each[engine]["dead"] for each in ranks] == [[1, None], [1, "bad-parameter"]]


@ENGINES
def test_every_rank_rolls_back(ranks, engine):
    for seen in (each[engine] for each in ranks):
        assert seen["rollback"]["incidents"] == [[2, 1, "nonfinite", "rollback"]]
        assert seen["rollback"]["weights"] == seen["start"]["weights"]


@ENGINES
@pytest.mark.parametrize(
    ("scenario", "incident"),
    [
        ("sanitize", [1, 1, "nonfinite", "sanitize"]),
        ("spike", [66, 1, "spike", "skip"]),
        ("bad part", [1, 1, "nonfinite", "skip"]),
        ("bad part's loss", [1, 1, "nonfinite", "skip"]),
        ("scaler", [1, 1, "nonfinite", "skip"]),
    ],
)
def test_other_decisions_are_shared(ranks, engine, scenario, incident):
    first, second = (each[engine][scenario] for each in ranks)
    assert first["incidents"] == second["incidents"] == [incident]
    assert first["weights"] == second["weights"]
    assert all(map(math.isfinite, first["weights"]))


def test_clipping_takes_the_norm_of_all_shards(ranks):
    for each in ranks:
        assert each["fsdp"]["clip"] == pytest.approx([each["ddp"]["clip"][0], 1e-3], rel=1e-4)


def test_ranks_that_do_not_update_together_do_not_wait_for_each_other(ranks):
    assert [each["uneven"] for each in ranks] == [[[1], True]] * 2
    assert [each["lone"] for each in ranks] == [[], [1]]


def test_torchrun_with_nanguard_run(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    status, output = torchrun(tmp_path, "-m", "nanguard", "run", "--out", "out", "train.py")
    assert status != 0
    assert output.count("nanguard: step 2 (rank 1) skipped") == 1, output
    assert output.count("nanguard: step 10 (rank 1) stopped the run") == 1, output
    for name in ("incidents.jsonl", "incidents.rank1.jsonl"):
        log = [json.loads(line) for line in (tmp_path / "out" / name).read_text().splitlines()]
        assert [(each["step"], each["rank"]) for each in log] == [
            (s, 1) for s in (2, *range(6, 11))
        ]
    assert log[1]["diagnosis"]["cause"] == "bad-input"


def test_a_stop_saves_each_shard_and_all_go_back_if_one_is_dead(ranks):
    for seen in ranks:
        for expected, loaded in seen["saved"]:
            assert loaded == expected
