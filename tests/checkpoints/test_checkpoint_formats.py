"""What must hold for every format, on files that the frameworks saved."""

import random
import shutil
import sys

import pytest
from checkpoint_savers import COUNTS, SAVERS, SHAPE

from nanguard.checkpoints import tensors
from nanguard.checkpoints.readers import dynet

every_format = pytest.mark.parametrize("name", SAVERS)
SEVERAL_FILES = ("sharded", "tensorflow", "orbax", "distributed")
SINGLE_FILES = [name for name in SAVERS if not any(word in name for word in SEVERAL_FILES)]


def copy_of(path, tmp_path):
    shutil.copytree(path.parent, tmp_path / "copy")
    return tmp_path / "copy" / path.name


def data_files(path):
    """The files that hold the values of the checkpoint at `path`."""
    files = [each for each in path.parent.rglob("*") if each.is_file()]
    if path.is_dir() and not (path / ".metadata").exists():
        return [each for each in files if each.parent.name == "d" or each.name[0].isdigit()]
    return [each for each in files if each.suffix not in (".json", ".meta", ".index", "")]


@every_format
def test_a_healthy_checkpoint_is_clean(name, saved, scan_one):
    status, record = scan_one(saved(name, False))
    assert (status, record["status"], record["error"], record["bad"]) == (0, "clean", None, [])
    assert record["tensors"] > 0


@every_format
@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_bad_tensor_is_named_with_its_counts(name, in_pieces, saved, scan_one, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(tensors, "PIECE_BYTES", 20)
        monkeypatch.setattr(dynet, "_PIECE_CHARS", 57)
    status, record = scan_one(saved(name, True))
    assert (status, record["error"]) == (1, None)
    (bad,) = record["bad"]
    # Keras leaves the names of layers out of shards.
    assert ("dense_1" if name == "keras_sharded" else "head") in bad.pop("name")
    assert bad == {"shape": list(SHAPE), **COUNTS}


@every_format
def test_it_is_found_once_in_its_folder(name, saved, scan_one):
    path = saved(name, True)
    status, record = scan_one(path.parent)
    assert (status, record["path"]) == (1, str(path))


@pytest.mark.parametrize("name", SINGLE_FILES)
@pytest.mark.parametrize("new_name", ["model.epoch-5", "OLD.PTH", "notes.txt"])
def test_the_format_is_told_from_content(name, new_name, saved, scan_one, tmp_path):
    shutil.copy(saved(name, True), tmp_path / new_name)
    assert scan_one(tmp_path / new_name)[0] == scan_one(tmp_path)[0] == 1


@every_format
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 0.97])
def test_a_truncated_checkpoint_is_unreadable(name, kept, saved, scan_json, tmp_path):
    path = copy_of(saved(name, False), tmp_path)
    for file in data_files(path):
        file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    for target in (path, path.parent):
        status, result = scan_json(target)
        assert (status, result["last_clean"]) == (2, None)


@pytest.mark.parametrize("name", [name for name in SAVERS if name not in SINGLE_FILES])
def test_a_checkpoint_that_lost_its_data_is_unreadable(name, saved, scan_json, tmp_path):
    path = copy_of(saved(name, False), tmp_path)
    for file in data_files(path):
        file.unlink()
    assert scan_json(path)[0] == scan_json(path.parent)[0] == 2


@pytest.mark.parametrize("name", SINGLE_FILES)
def test_damage_gives_a_verdict_and_never_a_traceback(name, saved, scan_one, tmp_path):
    original, generator = saved(name, False).read_bytes(), random.Random(0)
    for _ in range(20):
        damaged = bytearray(original)
        reach = min(len(damaged), 300)  # Headers and directories lie at the two ends.
        damaged[generator.randrange(-reach, reach)] = generator.randrange(256)
        (tmp_path / "file").write_bytes(damaged)
        status, record = scan_one(tmp_path / "file")
        assert record["status"] == ("clean", "nonfinite", "unreadable")[status]


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("safetensors", "safetensors", "checkpoints"),
        ("keras", "h5py", "checkpoints"),
        ("flax", "msgpack", "checkpoints"),
        ("orbax", "tensorstore", "checkpoints"),
        ("tensorflow", "tensorflow", "tensorflow"),
    ],
)
def test_a_missing_library_names_its_extra(name, module, extra, saved, scan_one, monkeypatch):
    path = saved(name, False)
    monkeypatch.setitem(sys.modules, module, None)
    status, record = scan_one(path)
    assert status == 2
    assert f"nanguard[{extra}]" in record["error"]


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_either_file_names_a_tensorflow_checkpoint(suffix, saved, scan_one):
    prefix = saved("tensorflow", True)
    status, record = scan_one(f"{prefix}{suffix}")
    assert (status, record["path"], record["bad"][0]["name"]) == (1, str(prefix), "head")
