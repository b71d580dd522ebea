"""Seeded fuzzing of the readers. NANGUARD_FUZZ_ROUNDS asks for a longer run."""

import io
import os
import pickle
import pickletools
import random
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nanguard.checkpoints import output
from nanguard.checkpoints.budget import Budget
from nanguard.checkpoints.discovery import Discovery
from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers import pickles
from nanguard.checkpoints.readers.inert import Pickle
from nanguard.checkpoints.saves import group
from nanguard.checkpoints.verdicts import examine

ROUNDS = int(os.environ.get("NANGUARD_FUZZ_ROUNDS", "100"))
OPCODES = [opcode.code.encode("latin1") for opcode in pickletools.opcodes]
EXTREMES = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4), b"9" * 12, b"-1"]
TARGETS = (
    "npy npz npy_of_a_dict safetensors safetensors_sharded torch torch_legacy flax dynet pickle "
    "pickle_protocol0 pickle_gzip pickle_jax pickle_torch torch_distributed"
).split()


def mutate(data, generator):
    data = bytearray(data)
    for _ in range(generator.choice((1, 1, 2, 5))):
        at, other = (generator.randrange(len(data) + 1) for _ in range(2))
        new = generator.choice(
            (
                generator.randbytes(1),
                generator.choice(OPCODES),
                generator.choice(EXTREMES),
                data[other : other + generator.randrange(40)],
            )
        )
        data[at : at + generator.choice((len(new), len(new), 0, 1))] = new
    return bytes(data)


def mutate_archive(data, generator):
    """Damage one member and keep the archive sound, so that the damage reaches the reader."""
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file, "w") as new:
        for at, name in enumerate(old.namelist()):
            new.writestr(name, old.read(name) if at else mutate(old.read(name), generator))
    return file.getvalue()


@pytest.mark.parametrize("name", TARGETS)
def test_damage_gives_a_verdict_in_little_memory(name, saved, tmp_path):
    original, generator = saved(name, True), random.Random(name)
    shutil.copytree(original.parent, tmp_path / "copy")
    path = tmp_path / "copy" / original.name
    files = {
        file: file.read_bytes() for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    }
    assert examine(Discovery([path]).checkpoints[0], int).bad  # This also imports the libraries.
    refused = 0
    tracemalloc.start()
    try:
        for _ in range(ROUNDS):
            file, data = generator.choice(list(files.items()))
            is_archive = name in ("torch", "npz") and generator.random() < 0.7
            file.write_bytes((mutate_archive if is_archive else mutate)(data, generator))
            checkpoints = Discovery([path]).checkpoints
            verdicts = [examine(each, int) for each in checkpoints]
            assert output.describe(verdicts[0])
            assert output.as_json(verdicts, group(checkpoints, verdicts), [])
            problems = "".join(problem for each in verdicts for problem in each.problems)
            assert not any(word in problems for word in ("memory", "RecursionError"))
            refused += bool(problems)
            file.write_bytes(data)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert refused


def test_any_opcodes_give_a_structure_or_a_refusal():
    generator = random.Random(0)
    words = [*OPCODES, *[b"N", b"(", b"]", b"}", b")", b"K\1", b"ca\nB\n", b"q\0", b"h\0"] * 12]
    read = 0
    for _ in range(100 * ROUNDS):
        data = b"".join(generator.choices(words, k=generator.randrange(16))) + b"."
        try:
            Pickle(io.BytesIO(data), Budget(0))
            read += 1
        except UnreadableError:
            pass
    assert read > ROUNDS


ARRAYS = st.builds(
    lambda dtype, size, bad: np.array([np.nan] * bad + [1.0] * size, dtype),
    st.sampled_from(["<f2", ">f4", "<f8", "<c8"]),
    st.sampled_from([0, 3, 600]),
    st.integers(0, 3),
)
FLOATS = st.floats(allow_subnormal=False)  # Importing DyNet makes the process flush those to zero.
KEYS = st.text(max_size=5) | st.integers() | st.tuples(st.integers(), FLOATS) | st.none()
TREES = st.recursive(
    ARRAYS | KEYS | FLOATS | st.binary(max_size=20) | st.frozensets(KEYS, max_size=3),
    lambda trees: st.lists(trees) | st.lists(trees).map(tuple) | st.dictionaries(KEYS, trees),
    max_leaves=12,
)


def arrays_in(tree):
    if isinstance(tree, dict | list | tuple):
        items = tree.values() if isinstance(tree, dict) else tree
        return [array for item in items for array in arrays_in(item)]
    return [tree] if isinstance(tree, np.ndarray) else []


@settings(max_examples=2 * ROUNDS, deadline=None, derandomize=True, database=None)
@given(TREES, st.integers(0, 5))
def test_the_reader_finds_what_pythons_unpickler_would(tree, protocol):
    data = pickle.dumps(tree, protocol)
    expected = [(a.shape, np.isnan(a).sum()) for a in arrays_in(pickle.loads(data))]
    tensors = pickles.Reader(Budget(0)).read_pickle(io.BytesIO(data), "")
    assert [(tensor.shape, tensor.stats.nan) for tensor in tensors] == expected
