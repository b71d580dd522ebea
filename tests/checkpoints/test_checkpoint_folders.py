"""Order, the last clean checkpoint, and what a folder's other files do to the verdict."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest

from nanguard.checkpoints import progress
from nanguard.reporting.batches import save_batch

GOOD, BAD = 1.0, float("nan")


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.write(content) if isinstance(content, bytes) else np.savez(file, w=[content])
    return folder


def statuses(result, folder):
    return {os.path.relpath(each["path"], folder): each["status"] for each in result["checkpoints"]}


def test_natural_order_and_the_last_clean_one(scan_text, tmp_path):
    write(tmp_path, {f"model.epoch-{n}": BAD if n > 10 else GOOD for n in (11, 9, 10, 2, 100)})
    for arguments in ([tmp_path], sorted(tmp_path.iterdir())):
        status, text = scan_text(*arguments)
        rows = [line.split()[1] for line in text.splitlines() if "(npz" in line]
        assert [row.rpartition("-")[2] for row in rows] == ["2", "9", "10", "11", "100"]
        assert (status, text.splitlines()[-1]) == (1, f"last clean: {tmp_path}/model.epoch-10")
        assert "w: 1 NaN in 1 value" in text


def test_a_save_of_several_files_is_clean_only_as_a_whole(scan_json, tmp_path):
    for step, optimizer in ((500, GOOD), (1000, BAD)):
        files = {"model.safetensors": GOOD, "optimizer.pt": optimizer, "config.json": b"{}"}
        write(tmp_path / f"checkpoint-{step}", files)
    (tmp_path / "latest").symlink_to("checkpoint-1000")
    assert scan_json(tmp_path)[1]["last_clean"] == str(tmp_path / "checkpoint-500")
    assert scan_json(tmp_path / "checkpoint-1000")[1]["last_clean"] is None
    weights = tmp_path / "checkpoint-1000" / "model.safetensors"
    assert scan_json(weights)[1]["last_clean"] == str(weights)  # Its folder was not read.


def test_a_folder_named_by_its_job_is_not_one_save(scan_json, tmp_path):
    folder = write(tmp_path / "48213", {"best.pt": GOOD, "last.pt": BAD})
    assert scan_json(folder)[1]["last_clean"] == str(folder / "best.pt")


def test_files_that_are_no_checkpoints_are_listed_and_do_not_fail(scan_json, tmp_path):
    others = {"train.log": b"loss nan", "epoch-1.png": b"\x89PNG\r\n", "tokenizer.model": b"\n\x0e"}
    write(tmp_path, {"epoch-1.pt": GOOD, ".git/objects.bin": b"?", "empty.txt": b"", **others})
    save_batch(tmp_path, "step3", (np.array([BAD]),), {})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(".")
    status, result = scan_json(tmp_path)
    assert statuses(result, tmp_path) == {"epoch-1.pt": "clean"}
    assert (status, len(result["passed_over"])) == (0, len(others) + 3)


@pytest.mark.parametrize("content", [b"", b"garbage", bytes(100), b"PK\3\4cut"])
@pytest.mark.parametrize("name", ["last.CKPT", "model.epoch-2", "run_2.state"])
def test_a_broken_checkpoint_among_good_ones(name, content, scan_json, tmp_path):
    status, result = scan_json(write(tmp_path, {"run_1.state": GOOD, name: content}))
    assert statuses(result, tmp_path) == {"run_1.state": "clean", name: "unreadable"}
    assert (status, result["last_clean"]) == (2, str(tmp_path / "run_1.state"))


def test_each_unreadable_argument_gets_its_cause(scan_json, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    write(tmp_path, {"bad": BAD, "empty": b"", "text": b"hello", "pointer": pointer})
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    status, result = scan_json(tmp_path / "absent", *tmp_path.iterdir())
    errors = {os.path.split(each["path"])[1]: each["error"] for each in result["checkpoints"]}
    assert (status, errors.pop("bad")) == (2, None)
    causes = ["no such file", "empty", "no checkpoint", "regular file", "LFS", "unknown format"]
    assert all(cause in error for cause, error in zip(causes, errors.values(), strict=True))


def test_a_missing_shard_is_noticed_without_an_index(scan_json, tmp_path):
    write(tmp_path / "step-1", {f"model-0000{n}-of-00003.bin": GOOD for n in (1, 3)})
    status, result = scan_json(tmp_path)
    assert (status, result["last_clean"]) == (2, None)
    assert statuses(result, tmp_path)["step-1/model-00002-of-00003.bin"] == "unreadable"


def test_an_index_names_a_shard_that_is_gone(scan_one, tmp_path):
    index = b'{"weight_map": {"w": "a.bin", "v": "b.bin"}}'
    status, record = scan_one(write(tmp_path, {"a.bin": GOOD, "model.index.json": index}))
    assert (status, record["error"]) == (2, "b.bin: missing: no such file or folder")


def test_an_unfinished_orbax_save(scan_one, tmp_path):
    (tmp_path / "7.orbax-checkpoint-tmp").mkdir()
    assert "unfinished" in scan_one(tmp_path)[1]["error"]


def test_names_cannot_drive_the_terminal(scan_text, tmp_path):
    np.savez(tmp_path / "a\x1b[2J.npz", **{"w\x1b[31m\n": [BAD]})
    text = scan_text(tmp_path)[1]
    assert "\x1b" not in text
    assert r"w\x1b[31m\n: 1 NaN" in text


def test_a_closed_pipe_keeps_the_exit_status(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nanguard", "scan", write(tmp_path, {"a.pt": GOOD})]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_progress_appears_only_on_long_work(monkeypatch, tmp_path):
    clock, stream = [0.0], io.StringIO()
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    shown = progress.Progress(2, stream)
    with shown.on(tmp_path / "big.pt"):
        for clock[0] in (0.5, 2.0, 2.1):
            shown.update(7)
    assert stream.getvalue() == "scanning 1 of 2, at tensor 8: big.pt\n"
