"""Plain pickles: what they hold, and the limits on what they may ask for."""

import bz2
import collections
import dataclasses
import gzip
import io
import lzma
import pickle
import zipfile

import numpy as np
import pytest
import torch
from checkpoint_savers import values

from nanguard.checkpoints import budget

NAN = float("nan")
every_protocol = pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))

Moments = collections.namedtuple("Moments", "mu nu")


@dataclasses.dataclass
class State:
    params: object
    note: str = "\N{SNOWMAN}" * 2000


@pytest.fixture
def scan_bytes(scan_one, tmp_path):
    def run(data):
        (tmp_path / "file").write_bytes(data)
        return scan_one(tmp_path / "file")

    return run


def found(result):
    status, record = result
    assert (status, record["error"]) == (1, None)
    return {bad["name"]: bad["nan"] for bad in record["bad"]}


@every_protocol
@pytest.mark.parametrize("shape", [(8, 6), (80, 60)], ids=["short", "left in the file"])
def test_arrays_of_each_library_in_each_protocol(protocol, shape, scan_bytes):
    import jax.numpy as jnp

    bad = values(True, shape)
    contents = {
        "state": State({"w": bad.astype(">f8"), "ids": np.arange(3), "names": np.array(["a"])}),
        "columns": np.asfortranarray(bad),
        "turned": np.stack([bad, bad]).transpose(1, 0, 2),
        "jax": Moments(jnp.asarray(bad, jnp.bfloat16), jnp.zeros(0)),
        "torch": collections.OrderedDict(w=torch.nn.Parameter(torch.tensor(bad))),
        "view": torch.tensor(bad).half()[:2, 1],
        "rest": [{1, 2}, frozenset("a"), 1 << 200, b"", bytearray(3), 1j, np.float32(1), range(2)],
    }
    expected = {"state.params.w": 2, "columns": 2, "turned": 4, "torch.w": 2, "view": 1}
    counts = found(scan_bytes(pickle.dumps(contents, protocol)))
    assert counts.pop("jax.0") == 2
    assert counts == expected


@every_protocol
@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: (3, 0.5, a), lambda a: [a], State])
def test_any_first_object_shows_a_pickle(protocol, wrap, scan_bytes):
    assert list(found(scan_bytes(pickle.dumps(wrap(values(True)), protocol))).values()) == [2]


def test_the_classes_of_flax_and_optax(scan_bytes):
    import jax
    import optax
    from flax import core, nnx

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.bias[...] = model.bias[...] * NAN
    params = core.freeze({"dense": {"kernel": model.bias[...] + 1}})
    contents = {
        "nnx": nnx.state(model),
        "linen": params,
        "opt_state": optax.adamw(0.1).init(params),
        "key": jax.random.PRNGKey(0),
    }
    result = scan_bytes(pickle.dumps(contents))
    assert found(result) == {"nnx.bias": 2, "linen.dense.kernel": 2}
    assert result[1]["tensors"] == 5


def test_tensorflows_tensors_and_variables(scan_bytes):
    import tensorflow as tf

    data = pickle.dumps([tf.constant([NAN]), tf.Variable([NAN, NAN])])
    assert list(found(scan_bytes(data)).values()) == [1, 2]


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_compressed_pickles_in_a_row(library, scan_bytes):
    data = pickle.dumps({"a": values()}) + pickle.dumps({"b": values(True)})
    assert found(scan_bytes(library.compress(data))) == {"b": 2}


def test_a_python_2_pickle(scan_bytes):
    data = (
        b"cnumpy.core.multiarray\n_reconstruct\np0\n(cnumpy\nndarray\np1\n(I0\ntp2\nS'b'\np3\ntp4\n"
        b"Rp5\n(I1\n(L300L\ntp6\ncnumpy\ndtype\np7\n(S'f4'\np8\nI0\nI1\ntp9\nRp10\n(I3\nS'<'\np11\n"
        b"NNNI-1\nI-1\nI0\ntp12\nbI00\nS'" + rb"\x00\x00\xc0\x7f" * 300 + b"'\np13\ntp14\nb."
    )
    assert np.isnan(pickle.loads(data, encoding="latin1")).sum() == 300
    assert found(scan_bytes(data)) == {"array": 300}


@pytest.mark.parametrize("protocol", [2, 4])
def test_checkpoints_held_as_bytes_are_read_or_refused(protocol, saved, scan_bytes):
    for name in ("flax", "torch", "torch_legacy", "pickle", "pickle_gzip"):
        data = pickle.dumps({"inner": io.BytesIO(saved(name, True).read_bytes())}, protocol)
        (where,) = found(scan_bytes(data))
        assert where.startswith("inner.")
    for name in ("npz", "npy", "safetensors"):
        status, record = scan_bytes(pickle.dumps([saved(name, True).read_bytes()], protocol))
        assert (status, "not read" in record["error"]) == (2, True)


def test_long_lists_of_numbers_are_cheap(scan_bytes, monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 100_000)
    contents = {"losses": [*map(float, range(100_000)), *range(100_000), values(True)]}
    assert found(scan_bytes(pickle.dumps(contents))) == {"losses.200000": 2}


def laughs(levels):
    """A tuple of two of the one before, `levels` times over."""
    return b")" + b"2\x86" * levels


def test_sharing_and_colliding_keys_cost_no_more_than_their_size(scan_bytes, monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 100_000)
    assert scan_bytes(b"\x80\x02" + laughs(200) + b".")[0] == 0
    keys = (pickle.dumps(n * ((1 << 61) - 1), 2)[2:-1] + b"N" for n in range(40_000))
    assert scan_bytes(b"\x80\x02}(" + b"".join(keys) + b"u.")[0] == 0


def within_itself(levels):
    data = pickle.dumps(values())
    for _ in range(levels):
        data = pickle.dumps(data)
    return data[2:-1]


BOMBS = {
    "nested key": (b"})" + b"\x85" * 20_000 + b"Ns", "a key"),
    "nested tuples": (b")" + b"\x85" * 20_000, "nested"),
    "nested lists": (b"]" * 2001 + b"a" * 2000, "nested"),
    "nested objects": (b"ca\nB\nq\x00" + b"h\x00" * 2000 + b")" + b"R\x85" * 2000, "nested"),
    "shared key": (b"}" + laughs(200) + b"Ns", "a key"),
    "shared member": (b"\x8f(" + laughs(200) + b"\x90", "a key"),
    "one key many times": (b"}(" + laughs(11) + b"q\x00N" + b"h\x00N" * 100 + b"u", "steps"),
    "opcodes": (b"N0" * 60_000 + b"N", "steps"),
    "marks": (b"(" * 120_000 + b"N", "steps"),
    "pickles": (b"N." * 10_000 + b"N", "steps"),
    "files": (within_itself(6), "files within files"),
    "bytes": (b"\x8e" + (1 << 62).to_bytes(8, "little"), "claims"),
    "bytearray": (b"\x96" + (1 << 40).to_bytes(8, "little"), "claims"),
    "text": (b"X\xff\xff\xff\x7f", "claims"),
    "integer": (b"\x8b\xff\xff\xff\x7f", "truncated"),
    "digits": (b"L" + b"9" * 100_000 + b"L\n", "damaged"),
    "memo": (b"Np" + b"9" * 30 + b"\n", "damaged"),
    "extension": (b"\x82\x01", "extension"),
}


@pytest.mark.parametrize("name", BOMBS)
@pytest.mark.parametrize("zipped", [False, True])
def test_a_pickle_past_a_limit_is_refused(name, zipped, scan_bytes, monkeypatch):
    monkeypatch.setattr(budget, "STEPS", 100_000)
    body, cause = BOMBS[name]
    data = b"\x80\x04" + body + b"."
    if zipped:
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            # An archive holds one pickle, where a plain file may hold many.
            archive.writestr("a/data.pkl", pickle.dumps(data) if name == "pickles" else data)
        data = file.getvalue()
    status, record = scan_bytes(data)
    assert status == 2
    assert cause in record["error"]


def test_values_may_not_expand_without_end(scan_bytes, monkeypatch):
    monkeypatch.setattr(budget, "BYTES", 1 << 20)
    storage = torch.zeros(1 << 14)
    for contents, status in (
        ([storage[at:] for at in range(100)], 2),
        (storage.unfold(0, 1 << 13, 1), 2),
        ([storage.detach() for _ in range(100)], 0),  # Tied weights.
    ):
        torch.save(contents, file := io.BytesIO())
        assert scan_bytes(file.getvalue())[0] == status
    assert "expands" in scan_bytes(gzip.compress(pickle.dumps(np.zeros(1 << 20))))[1]["error"]
