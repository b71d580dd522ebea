"""Deliberate infinities, unusual types, headers that lie, and memory."""

import io
import json
import pickle
import tracemalloc

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_savers import COUNTS, values

INF, NAN = float("inf"), float("nan")
CAUSAL = np.triu(np.full((5, 5), -INF), 1)


@pytest.mark.parametrize(
    ("name", "array", "deliberate"),
    [
        ("blocks.0.attn.bias", CAUSAL, True),
        ("alibi", CAUSAL - np.arange(5), True),
        ("logit_mask", [1, -INF, 0.5], True),
        ("observer.min_val", INF, True),
        ("callbacks.EarlyStopping.best_score", -INF, True),
        ("opt_state.2.value", INF, True),
        ("mask", [0, -INF, NAN], False),
        ("mask", [0, -INF, INF], False),
        ("best_score", NAN, False),
        ("best_model.bias", [INF, INF], False),
        ("fc.bias", [0.3, -INF, 0.1], False),
        ("mask_head.weight", [0, -INF, -INF], False),
        ("loss", -INF, False),
        ("fc.bias", [-INF] * 4, False),
        ("fc.bias", [0, -INF, 0, -INF], False),
        ("linear/b", [[0, -INF, 0]], False),
        ("params.query.bias", np.diag([-INF] * 4), False),
        ("best_bias", [-INF, -INF], False),
        ("mask_head_bias", [0, -INF], False),
        ("mask_token", [0, -INF], False),
        ("layers/dense/vars/1", [0, -INF, -INF], False),
        ("lora_B", [[0, -INF, 0], [0, 0, 0]], False),
        ("arr_0", np.full((4, 4), -INF), False),
        ("window", CAUSAL + np.tril(np.full((5, 5), -INF), -3), True),
        ("attn.masked_bias", -INF, True),
    ],
)
def test_deliberate_infinities(name, array, deliberate, scan_one, tmp_path):
    np.savez(tmp_path / "file.npz", **{name: array})
    status, record = scan_one(tmp_path / "file.npz")
    assert status == (0 if deliberate else 1)
    assert [each["name"] for each in record["deliberate" if deliberate else "bad"]] == [name]


@pytest.mark.parametrize(
    "dtype", [np.float16, np.longdouble, np.complex64, ml_dtypes.bfloat16, [("x", "f4")]]
)
def test_npy_dtypes(dtype, scan_one, tmp_path):
    np.save(tmp_path / "w.npy", values(poisoned=True).astype(dtype))
    assert scan_one(tmp_path / "w.npy")[1]["bad"] == [{"name": "w", "shape": [8, 6], **COUNTS}]


def test_bytes_of_an_unrecorded_type_are_not_called_clean(scan_one, tmp_path):
    np.save(tmp_path / "w.npy", np.full(3, NAN).astype(ml_dtypes.float8_e4m3fn))
    assert scan_one(tmp_path / "w.npy")[0] == 2


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16])
def test_safetensors_dtypes(dtype, scan_one, tmp_path):
    contents = {"w": np.array([1, NAN]).astype(dtype), "empty": np.zeros(0), "one": np.array(1.0)}
    safetensors.numpy.save_file(contents, tmp_path / "file")
    status, record = scan_one(tmp_path / "file")
    assert (status, record["tensors"], record["bad"][0]["nan"]) == (1, 3, 1)


def test_every_array_of_an_equinox_file_is_read(scan_one, tmp_path):
    import equinox

    equinox.tree_serialise_leaves(tmp_path / "model.eqx", [values(), 3, values(poisoned=True)])
    assert [bad["name"] for bad in scan_one(tmp_path / "model.eqx")[1]["bad"]] == ["array 2"]


def test_a_flax_array_in_chunks_is_one_tensor(scan_one, tmp_path, monkeypatch):
    from flax import serialization

    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 50)
    (tmp_path / "file").write_bytes(serialization.to_bytes({"w": values(poisoned=True)}))
    assert scan_one(tmp_path / "file")[1]["bad"] == [{"name": "w", "shape": [8, 6], **COUNTS}]


def lying_npy():
    file = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + bytes(16)


def lying_safetensors():
    entry = {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}
    header = json.dumps({"w": entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(16)


def lying_hdf5(**options):
    file = io.BytesIO()
    with h5py.File(file, "w") as opened:
        opened.create_dataset("w", (10**6, 10**6), "f4", **options)
    return file.getvalue()


LIES = {
    "npy": lying_npy(),
    "npy header": b"\x93NUMPY\2\0\xff\xff\xff\xff{}",
    "safetensors": lying_safetensors(),
    "safetensors header": (1 << 60).to_bytes(8, "little") + b'{"w": {}}',
    "hdf5": lying_hdf5(),
    "hdf5 in chunks": lying_hdf5(chunks=(10, 10)),
    "msgpack": b"\x81\xa1w\xc9\xff\xff\xff\xff\x01" + bytes(16),
    "dynet": b"#Parameter# /w {1000000,1000000} 16000000000001 ZERO_GRAD\n+1.00000000e+00 \n",
}


@pytest.mark.parametrize("name", LIES)
def test_a_header_that_claims_more_than_the_file_holds(name, scan_one, tmp_path):
    (tmp_path / "file").write_bytes(LIES[name])
    status, record = scan_one(tmp_path / "file")
    assert status == 2
    assert "truncated" in record["error"] or "claims" in record["error"]


def test_hdf5_links_to_other_files_are_not_followed(scan_one, tmp_path):
    with h5py.File(tmp_path / "file", "w") as file:
        file["w"] = h5py.ExternalLink("other.h5", "w")
    assert "another file" in scan_one(tmp_path / "file")[1]["error"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_a_dynet_model_that_passed_through_an_editor(encoding, newline, saved, scan_one, tmp_path):
    original = saved("dynet", True)
    text = original.read_text().rstrip().replace("\n", newline)
    (tmp_path / "file").write_bytes(text.encode(encoding))
    status, record = scan_one(tmp_path / "file")
    assert (status, record["bad"]) == (1, scan_one(original)[1]["bad"])


def test_dynet_gradients_are_scanned(scan_one, tmp_path):
    import dynet as dy

    model = dy.ParameterCollection()
    weight = model.add_parameters(3, init=0, name="w")
    dy.renew_cg()
    dy.sum_elems(dy.sqrt(weight)).backward()
    model.save(str(tmp_path / "file"))
    assert [bad["name"] for bad in scan_one(tmp_path / "file")[1]["bad"]] == ["/w (gradient)"]


@pytest.mark.parametrize(
    "name", ["npz", "safetensors", "torch", "legacy", "hdf5", "flax", "pickle"]
)
def test_memory_follows_the_largest_tensor(name, scan_one, tmp_path):
    import torch
    from flax import serialization

    path, size = tmp_path / "file.npz", 1 << 18
    arrays = {f"w{index}": np.ones(size // 4, np.float32) for index in range(100)}
    if name == "npz":
        np.savez(path, **arrays)
    elif name == "safetensors":
        safetensors.numpy.save_file(arrays, path)
    elif name == "pickle":
        path.write_bytes(pickle.dumps(arrays))
    elif name == "flax":
        path.write_bytes(serialization.to_bytes(arrays))
    elif name == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
    else:
        state = {key: torch.from_numpy(array) for key, array in arrays.items()}
        torch.save(state, path, _use_new_zipfile_serialization=name == "torch")
    scan_one(path)  # Imports are not the scan's memory.
    tracemalloc.start()
    try:
        assert scan_one(path)[1]["tensors"] == 100
        assert tracemalloc.get_traced_memory()[1] < 20 * size
    finally:
        tracemalloc.stop()
