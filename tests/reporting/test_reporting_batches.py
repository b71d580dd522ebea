import collections
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from nanguard.reporting import batches
from nanguard.reporting.batches import MANIFEST, load_batch, save_batch

FIXTURES = Path(__file__).parents[1] / "fixtures"
VALUES = [1.5, float("nan"), -float("inf")]
Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Sample:
    text: str


def round_trip(folder, *args, **kwargs):
    return load_batch(folder / save_batch(folder, "batch", args, kwargs))


def test_nesting_and_plain_values_come_back(tmp_path):
    plain = {1: [None, True, 2**70, 1j], ("a", 2): (-float("inf"), b"\xff", "\udc80"), "type": {}}
    args, kwargs = round_trip(tmp_path, plain, Pair(1, [2]), sample=Sample("hi"), n=np.float32(2))
    assert args == (plain, (1, [2]))
    assert (args[1].y, kwargs["sample"].text, type(kwargs["n"])) == ([2], "hi", np.float32)


def test_numpy_arrays(tmp_path):
    import ml_dtypes

    arrays = [np.array(VALUES, dtype) for dtype in (">f8", np.float16, ml_dtypes.bfloat16)]
    arrays += [np.array(["a"]), np.arange(6).reshape(2, 3).T, np.zeros((0, 2), bool), np.array(1.0)]
    for saved, loaded in zip(arrays, round_trip(tmp_path, *arrays)[0], strict=True):
        assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
        assert loaded.tobytes() == saved.tobytes()


def test_torch_tensors(tmp_path):
    import torch

    tensors = [torch.tensor(VALUES).to(dtype) for dtype in (torch.bfloat16, torch.float64)]
    tensors += [torch.tensor(3), torch.ones(2, requires_grad=True), torch.tensor([True])]
    loaded = round_trip(tmp_path, tensors)[0][0]
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, equal_nan=True)
    assert [each.requires_grad for each in loaded] == [each.requires_grad for each in tensors]


def test_jax_arrays_and_keys(tmp_path):
    import jax

    key, array = jax.random.key(7), jax.numpy.array(VALUES, "bfloat16")
    (loaded_key, loaded), _ = round_trip(tmp_path, key, array)
    assert loaded_key == key
    assert isinstance(loaded, jax.Array)
    assert np.asarray(loaded).tobytes() == np.asarray(array).tobytes()
    array.delete()  # As donation does.
    assert save_batch(tmp_path, "donated", (array,), {}) is None


def test_tensorflow_tensors(tmp_path):
    import tensorflow as tf

    tensors = [tf.constant(VALUES, tf.bfloat16), tf.constant([[1]], tf.int64)]
    for saved, loaded in zip(tensors, round_trip(tmp_path, *tensors)[0], strict=True):
        assert (tf.is_tensor(loaded), loaded.dtype) == (True, saved.dtype)
        assert loaded.numpy().tobytes() == saved.numpy().tobytes()


def test_a_model_and_large_state_beside_the_batch_are_left_out(tmp_path, monkeypatch):
    import torch

    monkeypatch.setattr(batches, "MOST_BYTES", 1000)
    state, loop = {"w": np.zeros(1000)}, []
    loop.append(loop)
    with pytest.warns(UserWarning, match="Linear, dict, list"):
        args, _ = round_trip(tmp_path, torch.nn.Linear(1, 1), state, loop, np.ones(3))
    assert (args[:3], args[3].tolist()) == ((None, None, None), [1, 1, 1])


@pytest.mark.parametrize(
    "args",
    [
        (),
        (object(), 3),
        (np.zeros(1000), np.zeros(3)),
        ({"x": np.zeros(1000)},),
        (np.array([None]),),
    ],
)
def test_nothing_is_written_where_no_batch_would_be_left(args, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "MOST_BYTES", 1000)
    assert save_batch(tmp_path, "batch", args, {}) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"version": 2}, "newer nanguard"),
        ({"args": [{"type": "array", "member": "a", "framework": "os"}]}, "not a framework"),
        ({"args": [{"type": "array", "member": "pickled", "framework": "numpy"}]}, "pickle"),
        ({"args": [{"type": "eval", "items": []}]}, "cannot be read"),
    ],
)
def test_a_file_cannot_name_code(manifest, message, tmp_path):
    text = json.dumps({"version": 1, "kwargs": {}} | manifest).encode()
    members = {MANIFEST: np.frombuffer(text, np.uint8), "a": [1], "pickled": np.array([None])}
    np.savez(tmp_path / "batch.npz", **members)
    with pytest.raises(ValueError, match=message):
        load_batch(tmp_path / "batch.npz")


def test_a_batch_of_version_1_still_loads():
    (batch,), kwargs = load_batch(FIXTURES / "run_v1" / "batches" / "step3.npz")
    assert (batch["x"].tolist(), batch["x"].dtype, kwargs) == ([2, -1], np.float32, {"scale": 0.5})
