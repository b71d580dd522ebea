"""One suite of bit patterns for every kernel, against exact arithmetic."""

import numpy as np
import pytest
import scan_kernel_runners as runners
from hypothesis import given, settings
from hypothesis import strategies as st
from scan_reference import DTYPES, INF, NAN, assert_figures, awkward_arrays, exact_figures, views_of

from nanguard.kernels import cuda, formats, selftest

KERNELS = [
    "vector C",
    "portable C",
    "NumPy",
    "OpenCL",
    "OpenCL, in groups and with fast-math",
    "CUDA dialect on the host",
    pytest.param("CUDA", marks=pytest.mark.gpu),
]
seeded = settings(max_examples=120, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module", params=KERNELS)
def kernel(request):
    name, fixture = request.param, request.getfixturevalue
    if name == "CUDA":
        from nanguard.backends.torch._arrays.device import CUDA

        return runners.by_cuda(cuda._build(CUDA, 0), CUDA)
    if name == "CUDA dialect on the host":
        return runners.by_cuda(fixture("cuda_kernel_on_the_host"), runners.HOST_MEMORY)
    if name.startswith("OpenCL"):
        build = (1,) if name == "OpenCL" else (16, ["-cl-fast-relaxed-math", "-cl-std=CL1.2"])
        return runners.by_opencl(fixture("queue"), *build)
    return runners.by_numpy if name == "NumPy" else runners.by_extension(name == "vector C")


def assert_exact(kernel, arrays):
    for found, array in zip(kernel(arrays), arrays, strict=True):
        assert_figures(found, exact_figures(array))


def test_the_self_test_patterns(kernel):
    dtypes = {code: DTYPES[name] for name, code in formats.CODES.items()}
    selftest.verify(lambda cases: kernel([case.view.view(dtypes[case.element]) for case in cases]))


@seeded
@given(st.lists(awkward_arrays(), min_size=1, max_size=2))
def test_any_values(kernel, arrays):
    assert_exact(kernel, arrays)


@settings(seeded, max_examples=60)
@given(awkward_arrays().flatmap(views_of))
def test_any_layout(kernel, view):
    assert_exact(kernel, [view])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_pattern(kernel, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])
    assert_exact(kernel, [every, *every.reshape(-1, 512)[::5]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_lone_fault_or_maximum_is_found_at_every_position(kernel, dtype):
    size = 2 * 64 + 5
    for value, expected in [(NAN, (1, 0, 0, 1)), (-INF, (0, 0, 1, 1)), (-2, (0, 0, 0, 2))]:
        rows = np.where(np.eye(size), value, 1).astype(DTYPES[dtype])
        assert {tuple(found[:4]) for found in kernel(list(rows))} == {expected}


@pytest.mark.parametrize("dtype", DTYPES)
def test_large_arrays_do_not_drift(kernel, dtype):
    # Equal terms round the same way at every addition, which is the worst case for a sum.
    array = np.full((1 << 21) + 77, 0.1).astype(DTYPES[dtype])
    array[[5, 1 << 19, -1]] = NAN, INF, -INF
    value = float(array[0])
    rows = array[77:].reshape(-1, 512)[:, :300]
    whole, strided = kernel([array, rows])
    assert_figures(whole, (1, 1, 1, value, value * (array.size - 3) ** 0.5))
    assert_figures(strided, (0, 0, 0, value, value * rows.size**0.5))


def test_counts_beyond_32_bits(kernel):
    repeats = 1 << 33
    array = np.broadcast_to(np.array([NAN, 2], np.float32), (repeats, 2))
    assert_figures(kernel([array])[0], (repeats, 0, 0, 2, 2 * repeats**0.5))
