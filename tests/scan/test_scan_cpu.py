"""The scan of host memory: dtypes and layouts, threads, memory, the build and the fallback."""

import os
import pickle
import shutil
import struct
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
from scan_reference import INF, NAN, assert_figures

import nanguard
from nanguard.backends.numpy import _arrays
from nanguard.core.scan import measure, to_numpy
from nanguard.kernels import _cpu, cpu, figures, formats

VALUES, FIGURES = [3, NAN, -4, INF, -INF, -INF], (1, 1, 2, 4, 5)
SMALL_FLOATS = [name for name in dir(ml_dtypes) if name.startswith(("float8", "float6", "float4"))]


def scan_with_threads(arrays, threads):
    return _cpu.scan(arrays, (np.ndarray,), formats.OF_NUMPY, threads)


def test_the_extension_is_built_and_trusted():
    assert cpu.scan_path().method.startswith("C extension")


@pytest.mark.usefixtures("either_cpu_path")
class TestOnEitherPath:
    @pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "longdouble"])
    def test_byte_orders_and_long_double(self, dtype):
        array = np.array(VALUES * 100, dtype)
        assert_figures(nanguard.scan(array), (100, 100, 200, 4, 50))
        assert_figures(measure(array[::-1][:6]), FIGURES)

    @pytest.mark.parametrize("dtype", ["<c8", ">c8", "<c16", ">c16", "clongdouble"])
    def test_a_complex_element_counts_as_its_parts(self, dtype):
        array = np.array([complex(*VALUES[at : at + 2]) for at in (0, 2, 4)], dtype)
        assert_figures(nanguard.scan(array), FIGURES)
        assert_figures(nanguard.scan(array.repeat(2)[::2]), FIGURES)
        assert_figures(nanguard.scan(array[0]), (1, 0, 0, 3, 3))

    @pytest.mark.parametrize("name", SMALL_FLOATS)
    def test_every_pattern_of_a_one_byte_float(self, name):
        array = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
        wide = array.astype(np.float64)
        finite = wide[np.isfinite(wide)]
        counts = np.isnan(wide).sum(), (wide == INF).sum(), (wide == -INF).sum()
        assert_figures(nanguard.scan(array), (*counts, abs(finite).max(), np.linalg.norm(finite)))
        assert to_numpy(array).dtype == np.float32

    @pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
    def test_unaligned_and_read_only_memory(self, dtype):
        array = np.frombuffer(b"x" + np.array(VALUES * 100, dtype).tobytes(), dtype, offset=1)
        assert_figures(nanguard.scan(array), (100, 100, 200, 4, 50))

    def test_empty_arrays_and_scalars(self):
        tree = [np.empty((0, 3)), np.empty((2, 0), "c8"), np.array(3.0), np.float16(-4)]
        assert_figures(nanguard.scan([*tree, ml_dtypes.bfloat16(NAN)]), (1, 0, 0, 4, 5))

    def test_the_total_norm_neither_overflows_nor_underflows(self):
        for scale in (1e300, 1e-300):
            found = nanguard.scan([np.array([3 * scale]), np.array([4 * scale]), np.zeros(3)])
            assert_figures(found, (0, 0, 0, 4 * scale, 5 * scale))

    def test_masked_elements_do_not_count(self):
        assert_figures(nanguard.scan(np.ma.masked_invalid(VALUES)), (0, 0, 0, 4, 5))

    @pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
    def test_sparse_arrays(self, layout):
        sparse = scipy.sparse.coo_array(np.diag(VALUES)).asformat(layout)
        assert_figures(nanguard.scan(sparse), FIGURES)

    def test_duplicates_of_a_sparse_array_add_up_and_stay(self):
        sparse = scipy.sparse.coo_array((np.float32([3e38, 3e38]), ([0, 0], [1, 1])), (2, 2))
        assert nanguard.scan(sparse).posinf == 1
        assert sparse.nnz == 2

    def test_memory_does_not_grow_with_size(self):
        arrays = [np.ones((2048, 2048), dtype) for dtype in ("f4", ">f4")]
        tree = [*arrays, arrays[0].T[::2, ::3], arrays[0].view("c8")]
        nanguard.scan(np.ones(1))
        tracemalloc.start()
        try:
            nanguard.scan(tree)
            assert tracemalloc.get_traced_memory()[1] < 2 << 20
        finally:
            tracemalloc.stop()

    def test_the_callers_error_state_is_no_concern(self):
        with np.errstate(all="raise"):
            assert nanguard.scan(np.array([1e300, 1e-300, NAN])).nan == 1


def test_figures_hold_after_a_library_switches_subnormals_off():
    was_off = np.array([1], "u4").view("f4").astype("f8")[0] == 0
    torch.set_flush_denormal(True)
    try:
        single, double = (measure(np.full(100, 3, f"u{size}").view(f"f{size}")) for size in (4, 8))
        fallback = cpu.numpy_scan.measure(np.full(100, 3, "u4"), formats.FLOAT32)
        huge = figures.combine([(0, 0, 0, 1e308, 1e308)] * 2)
    finally:
        torch.set_flush_denormal(bool(was_off))
    assert_figures(huge, (0, 0, 0, 1e308, 2**0.5 * 1e308))
    for found in (single, fallback):
        assert_figures(found, (0, 0, 0, 3 * 2.0**-149, 30 * 2.0**-149))
    assert struct.unpack("qq", struct.pack("dd", double.absmax, double.norm)) == (3, 30)


@pytest.fixture(scope="module")
def large():
    array = np.random.default_rng(0).random(1 << 23, np.float32)
    array[::1_000_003] = NAN
    return array


def test_threads_do_not_change_a_bit_of_the_result(large):
    arrays = [large, large[:5], large[::2]]
    assert len({scan_with_threads(arrays, threads) for threads in (1, 2, 5)}) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_scan_with_threads(large):
    expected = scan_with_threads([large], 4)
    child = os.fork()
    if not child:
        os._exit(0 if scan_with_threads([large], 4) == expected else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_other_threads_run_during_a_scan(large):
    finished, ran_meanwhile = [], []
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and ran_meanwhile.append(not finished))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Now only a call that gives the GIL up lets the other thread run.
    try:
        go.set()
        for _ in range(1000):
            if not ran_meanwhile:
                scan_with_threads([large], 1)
        finished.append(True)
    finally:
        sys.setswitchinterval(interval)
    other.join()
    assert ran_meanwhile == [True]


def test_a_scan_holds_on_to_nothing():
    array, other = np.ones(10)[::2], np.ones(3, "c8")
    before = sys.getrefcount(array)
    assert scan_with_threads([array, array], 1)
    assert scan_with_threads([array, other], 1) is None
    assert sys.getrefcount(array) == before


def test_a_result_survives_pickling():
    result = pickle.loads(pickle.dumps(nanguard.scan({"w": np.array(VALUES)})))
    assert_figures(result["w"], FIGURES)


def test_an_extension_that_fails_its_self_test_is_not_used(monkeypatch, caplog):
    real = _cpu.scan
    monkeypatch.setattr(_cpu, "scan", lambda arrays, *rest: real([arrays[0][1:]], *rest))
    cpu._load.cache_clear()
    try:
        for _ in range(2):
            assert_figures(nanguard.scan(np.array(VALUES)), FIGURES)
        assert "NaN and Inf gave" in cpu.scan_path().failure
    finally:
        cpu._load.cache_clear()
    assert caplog.text.count("failed its self-test") == 1


def test_the_build_succeeds_without_a_compiler_and_numpy_scans(tmp_path):
    root = Path(__file__).parents[2]
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(root / "nanguard", tmp_path / "nanguard", ignore=built)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(root / name, tmp_path)
    build = [sys.executable, "setup.py", "-q", "build", "--build-lib", "lib"]
    subprocess.run(build, cwd=tmp_path, env={**os.environ, "CC": "no-compiler"}, check=True)
    code = (
        "import sys; sys.modules['nanguard.kernels._cpu'] = None\n"  # an editable install has one
        "import numpy, nanguard; from nanguard.kernels import cpu, device\n"
        "print(nanguard.scan(numpy.full(3, numpy.nan)).nan, cpu.scan_path().method)\n"
        "assert 'nanguard_scan' in device.source()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "lib", text=True)
    assert printed.startswith("3 NumPy")
    assert not list(tmp_path.rglob("*.so"))


def test_overwrite_restores_dense_and_sparse_arrays():
    dense, sparse = np.arange(6.0)[::2], scipy.sparse.lil_array(np.eye(2))
    saved = [_arrays.duplicate(dense), _arrays.duplicate(sparse)]
    for _ in range(2):
        dense[1], sparse[0, 1] = NAN, NAN
        _arrays.overwrite(dense, saved[0])
        _arrays.overwrite(sparse, saved[1])
        assert dense.tolist() == [0, 2, 4]
        assert sparse.toarray().tolist() == [[1, 0], [0, 1]]
