"""Which files make one save, and which is the last clean one, in the layouts that people use."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

NAN = float("nan")
OPAQUE = bytes(range(256)) * 40

# The files of the save at step {0}; and the path that stands for it.
LAYOUTS = {
    "deepspeed": (
        "global_step{0}/mp_rank_00_model_states.pt "
        "global_step{0}/layer_01-model_00-model_states.pt "
        "global_step{0}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt "
        "global_step{0}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
        "global_step{0}",
    ),
    "transformers with deepspeed": (
        "checkpoint-{0}/model-00001-of-00002.safetensors checkpoint-{0}/model-00002-of-00002."
        "safetensors checkpoint-{0}/global_step{0}/zero_pp_rank_0_mp_rank_00_model_states.pt",
        "checkpoint-{0}",
    ),
    "megatron": (
        "iter_00{0}/mp_rank_00_000/model_optim_rng.pt iter_00{0}/mp_rank_00_001/model_optim_rng.pt",
        "iter_00{0}",
    ),
    "verl": (
        "global_step_{0}/actor/model_world_size_2_rank_0.pt "
        "global_step_{0}/actor/model_world_size_2_rank_1.pt global_step_{0}/critic/hf/lora/a.bin",
        "global_step_{0}",
    ),
    "llama": ("{0}/consolidated.00.pth {0}/consolidated.01.pth", "{0}"),
    "folders for ranks": ("step_{0}/0/model.pt step_{0}/1/model.pt", "step_{0}"),
    "ranks above steps": ("rank0/step{0}.pt rank1/step{0}.pt", "rank0/step{0}.pt"),
    "ranks above folders": ("rank0/step{0}/model.pt rank1/step{0}/model.pt", "rank0/step{0}"),
    "rank suffix": ("ckpt_step{0}_rank0.pt ckpt_step{0}_rank1.pt", "ckpt_step{0}_rank0.pt"),
    "rank prefix": ("rank0_{0}.pt rank1_{0}.pt", "rank0_{0}.pt"),
    "composer": ("ep1-ba{0}-rank0.pt ep1-ba{0}-rank1.pt", "ep1-ba{0}-rank0.pt"),
    "bare rank": ("step{0}.0.pt step{0}.1.pt", "step{0}.0.pt"),
    "bare rank after a bare step": ("model_{0}_0.pt model_{0}_1.pt", "model_{0}_0.pt"),
    "shards": ("m{0}-00001-of-00002.bin m{0}-00002-of-00002.bin", "m{0}-00001-of-00002.bin"),
    "roles": ("adam_{0}.pt model_{0}.pt optimizer_{0}.pt", "model_{0}.pt"),
    "gan": ("{0}_net_D.pth {0}_net_G.pth", "{0}_net_D.pth"),
    "folders for roles": ("model/{0}.pt optimizer/{0}.pt", "model/{0}.pt"),
    "any folder": ("v{0}/model.pt v{0}/optimizer.pt v{0}/ema.pt", "v{0}/model.pt"),
    "lightning with deepspeed": (
        "epoch=1-step={0}.ckpt/checkpoint/mp_rank_00_model_states.pt "
        "epoch=1-step={0}.ckpt/checkpoint/zero_pp_rank_0_mp_rank_00_optim_states.pt",
        "epoch=1-step={0}.ckpt",
    ),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else pickle.dumps({"w": np.full(4, content)})
        (folder / name).write_bytes(data)


def lay_out(folder, layout):
    """Clean saves at steps 10 and 20. Returns the files of the second, and the paths of both."""
    files, name = LAYOUTS[layout]
    write(folder, dict.fromkeys(f"{files.format(10)} {files.format(20)}".split(), 1.0))
    return files.format(20).split(), str(folder / name.format(10)), str(folder / name.format(20))


@every_layout
@pytest.mark.parametrize("fault", [NAN, b"", OPAQUE], ids=["nan", "empty", "unknown"])
def test_any_one_file_spoils_its_save(layout, fault, scan_json, tmp_path):
    files, first, second = lay_out(tmp_path, layout)
    status, result = scan_json(tmp_path)
    assert (status, result["last_clean"], len(result["saves"])) == (0, second, 2)
    for name in files:
        write(tmp_path, {name: fault})
        assert scan_json(tmp_path)[1]["last_clean"] == first
        by_name = scan_json(*(path for path in tmp_path.rglob("*") if path.is_file()))[1]
        assert "10" in str(Path(by_name["last_clean"]).relative_to(tmp_path))
        write(tmp_path, {name: 1.0})


@every_layout
def test_a_save_that_was_cut_off_between_files(layout, scan_json, tmp_path):
    files, first, second = lay_out(tmp_path, layout)
    for name in files:
        (tmp_path / name).unlink()
        expected = second if "optimizer" in name else first  # The weights are whole without it.
        assert scan_json(tmp_path)[1]["last_clean"] == expected, name
        write(tmp_path, {name: 1.0})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("params.xyz", OPAQUE[:20]),
        ("blob", OPAQUE),
        ("arrays/0.0", OPAQUE),
        ("weights.json", json.dumps([NAN] * 100).encode()),
        ("params.pkl", pickle.dumps({"w": [NAN] * 100})),
        ("params.pkl.zst", b"\x28\xb5\x2f\xfd"),
        ("model.safetensors.index.json", b'{"metadata": {"tot'),
        ("__0_0.distcp", b""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("folder", ["step_200", "200", "out"])
def test_unread_weights_beside_a_small_array(name, content, folder, scan_json, tmp_path):
    write(tmp_path / folder, {name: content, "input_mean.npy": 0.0})
    status, result = scan_json(tmp_path)
    assert (status, result["last_clean"]) == (2, None)


def test_what_lies_around_saves_neither_fails_nor_wins(scan_json, tmp_path):
    others = {
        "args.pkl": pickle.dumps({"lr": 1}),
        "sample.png": OPAQUE,
        "tokenizer.json": b"{}" * 999,
    }
    write(tmp_path / "epoch_1", {"model.pt": 1.0, "params.json": b"{}", "uuid": b"\0\1", **others})
    write(tmp_path, {"stats.npy": 1.0, "zeta.pkl": 1.0, "rng_state.pth": 1.0, "train.db": OPAQUE})
    status, result = scan_json(tmp_path)
    assert (status, result["last_clean"]) == (0, str(tmp_path / "epoch_1"))
    write(tmp_path, {"epoch_1/model.pt": NAN})
    assert scan_json(tmp_path)[1]["last_clean"] is None


@pytest.mark.parametrize(
    ("clean", "bad"),
    [
        ("good.pt", "bad.pt"),
        ("model_a.pt", "model_b.pt"),
        ("best_model.pt", "last_model.pt"),
        ("lora_rank8.pt", "lora_rank16.pt"),
        ("model_1_10.pt", "model_1_20.pt"),
        ("run1/step5.pt", "run2/step5.pt"),
        ("seed0_step5.pt", "seed1_step5.pt"),
        ("epoch100/step5.pt", "epoch100/step6.pt"),
    ],
)
def test_separate_saves_are_not_joined(clean, bad, scan_json, tmp_path):
    write(tmp_path, {clean: 1.0, bad: NAN})
    assert scan_json(tmp_path)[1]["last_clean"] == str(tmp_path / clean)


@pytest.mark.parametrize(
    ("files", "scanned", "doubt"),
    [
        ("a_rank0.pt a_rank1.pt", "a_rank0.pt", "a_rank1.pt belongs to it"),
        ("a_rank0.pt a_rank2.pt", "", "none for rank 1"),
        ("tmp-checkpoint-5/model.pt", "", "unfinished"),
        ("step_5/optimizer.pt step_5/rng_state.pth", "", "no file of weights"),
    ],
)
def test_a_doubt_is_stated(files, scanned, doubt, scan_json, scan_text, tmp_path):
    write(tmp_path, dict.fromkeys(files.split(), 1.0))
    result = scan_json(tmp_path / scanned)[1]
    assert result["last_clean"] is None
    assert doubt in result["saves"][0]["doubt"]
    assert scanned or doubt in scan_text(tmp_path)[1]


def test_the_current_folder_is_a_save_too(scan_json, tmp_path, monkeypatch):
    write(tmp_path / "step_5", {"student.pt": NAN, "teacher.pt": 1.0})
    monkeypatch.chdir(tmp_path / "step_5")
    assert scan_json(".")[1]["last_clean"] is None
    assert scan_json("student.pt", "teacher.pt")[1]["last_clean"] is None


RANK = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,))
for step in (1, 2, 3):
    mine = torch.ones(4, 3)
    mine[0, : rank + 1] = 1.0 if step == 1 else torch.nan
    state = {"w": DTensor.from_local(mine, mesh, [Shard(0)]), "b": torch.ones(2), "step": step}
    dcp.save(state, checkpoint_id=f"{folder}/step_{step}", use_collectives=step < 3)
dist.destroy_process_group()
"""


def test_a_distributed_checkpoint_of_two_ranks(scan_json, scan_one, tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, tmp_path, rank]) for rank in "01"]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    status, result = scan_json(tmp_path)
    assert (status, result["last_clean"]) == (1, str(tmp_path / "step_1"))
    bad = [{"name": "w", "shape": [8, 3], "nan": 3, "posinf": 0, "neginf": 0}]
    assert [each["bad"] for each in result["checkpoints"]] == [[], bad, bad]
    assert scan_one(tmp_path / "step_2/__0_0.distcp")[1]["bad"] == bad
    for lost in ("step_1/__1_0.distcp", "step_2/.metadata", "step_3/__1.metadata"):
        (tmp_path / lost).unlink()
        status, record = scan_one((tmp_path / lost).parent)
        assert (status, "missing" in record["error"]) == (2, True)
