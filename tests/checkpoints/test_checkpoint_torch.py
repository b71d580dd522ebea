"""PyTorch's files are read without torch.load, so they are compared with what torch says."""

import collections
import dataclasses
import enum
import os
import pathlib
import pickle
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from checkpoint_savers import values
from hypothesis import given, settings
from hypothesis import strategies as st

from nanguard.checkpoints.formats import identify

NAN = float("nan")
both_formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Stage(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class State:
    stage: Stage
    average: torch.Tensor


class Subclass(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "first second")


class Calls:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


def save(contents, path, zipped=True, **options):
    torch.save(contents, path, _use_new_zipfile_serialization=zipped, **options)
    return path


def nan_counts(record):
    return {bad["name"]: bad["nan"] for bad in record["bad"]}


DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2),
]
SLICES = st.builds(slice, st.integers(0, 3), st.integers(0, 8), st.integers(1, 3))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(DTYPES), SLICES, SLICES, *[st.booleans()] * 3)
def test_any_view_has_torchs_counts(tmp_path_factory, dtype, rows, columns, turn, expand, zipped):
    view = torch.from_numpy(values(poisoned=True)).to(dtype)[rows, columns]
    view = view.T if turn else view
    view = view.expand(3, *view.shape) if expand else view
    path = save({"view": view}, tmp_path_factory.getbasetemp() / "view.pt", zipped)
    wide = view.real.double() if view.is_complex() else view.double()
    expected = tuple(int(mask.sum()) for mask in (wide.isnan(), wide.isposinf(), wide.isneginf()))
    found = [tensor.stats[:3] for tensor in identify(path).read(path)]
    assert found == ([expected] if view.numel() else [])


@both_formats
def test_tensors_are_found_in_any_container(zipped, scan_one, tmp_path):
    def bad():
        return torch.tensor([NAN, 1.0])

    contents = {
        "state": State(Stage.TRAIN, bad()),
        "pair": Pair(None, bad()),
        "queue": collections.deque([bad()]),
        "default": collections.defaultdict(list, {3: [bad()]}),
        "parameter": torch.nn.Parameter(bad()),
        "subclass": bad().as_subclass(Subclass),
        "sparse": bad().to_sparse(),
        "numpy": np.array([NAN], np.float16),
        "objects": np.array([None, np.array([NAN])], dtype=object),
        "keyed": {bad(): "a tensor as a key"},
        "meta": torch.empty(3, device="meta"),
    }
    contents["loop"] = contents
    status, record = scan_one(save(contents, tmp_path / "file", zipped))
    assert (status, record["error"]) == (1, None)
    names = list(nan_counts(record))
    assert names[:2] == ["state.average", "pair.1"]
    assert [name.split(".")[0] for name in names[2:]] == [*list(contents)[2:-3], "(unnamed)"]


@both_formats
def test_a_whole_pickled_model_has_its_state_dict_names(zipped, scan_one, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4)
    model = torch.nn.Sequential(layer, torch.nn.BatchNorm1d(2))
    layer.linear1.weight.data[0, :2] = model[1].running_var[0] = NAN
    status, record = scan_one(save(model, tmp_path / "file", zipped))
    assert (status, nan_counts(record)) == (1, {"0.linear1.weight": 2, "1.running_var": 1})


@both_formats
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("way", ["system", "eval", "open", "popen", "touch", "save"])
def test_code_in_a_file_is_never_run(zipped, protocol, way, scan_one, tmp_path):
    marker = tmp_path / "marker"
    payload = {
        "system": Calls(os.system, f"touch {marker}"),
        "eval": Calls(eval, f"open({str(marker)!r}, 'w')"),
        "open": Calls(open, str(marker), "w"),
        "popen": Calls(subprocess.Popen, ["touch", str(marker)]),
        "touch": Calls(pathlib.Path.touch, marker),
        "save": Calls(torch.save, 1, str(marker)),
    }[way]
    contents = {"weight": torch.ones(2), "payload": payload}
    status, record = scan_one(save(contents, tmp_path / "file", zipped, pickle_protocol=protocol))
    assert (status, marker.exists()) == (2, False)
    assert "nothing was run" in record["error"]


def test_code_in_pickles_outside_torch_files_is_never_run(scan_json, tmp_path):
    payload = Calls(open, str(tmp_path / "marker"), "w")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(payload))
    np.save(tmp_path / "objects.npy", np.array([payload]))
    np.savez(tmp_path / "objects.npz", config=np.array([payload]), weight=[NAN])
    status, result = scan_json(tmp_path)
    assert (status, (tmp_path / "marker").exists()) == (2, False)
    assert all("pickle" in record["error"] for record in result["checkpoints"])
    assert [len(record["bad"]) for record in result["checkpoints"]] == [0, 1, 0]


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in members.items():
            new.writestr(name, data)
    return path


def test_a_recompressed_file_from_a_big_endian_machine(scan_one, tmp_path):
    def swap(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "u2").byteswap().tobytes() if "/data/" in name else data

    path = save({"w": torch.tensor([NAN, 1, NAN]).bfloat16()}, tmp_path / "file.pt")
    assert nan_counts(scan_one(rewritten(path, swap))[1]) == {"w": 2}


def test_a_tensor_larger_than_its_storage(scan_one, tmp_path):
    path = save({"w": torch.ones(100)}, tmp_path / "file.pt")
    status, record = scan_one(rewritten(path, lambda n, data: data[:8] if "/data/" in n else data))
    assert status == 2
    assert "392 more bytes for w" in record["error"]


@pytest.mark.parametrize("kept", [None, -100])
def test_archives_in_a_row_are_not_judged_by_one(kept, scan_one, tmp_path):
    parts = [save(torch.tensor([x]), tmp_path / "part.pt").read_bytes() for x in (NAN, 1.0)]
    (tmp_path / "__0_0.distcp").write_bytes(b"".join(parts)[:kept])
    assert scan_one(tmp_path / "__0_0.distcp")[0] == 2
