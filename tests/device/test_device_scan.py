"""Scans of tensors on a GPU, by torch's operations and by the CUDA kernel."""

import math

import numpy as np
import pytest
import torch

import nanguard
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._arrays.device import CUDA, Detail
from nanguard.kernels import cuda

VALUES, FIGURES = np.float32([[3, math.nan], [-math.inf, 4]]), (1, 0, 1, 4, 5)
DTYPES = [torch.half, torch.bfloat16, torch.float, torch.double]


@pytest.fixture(autouse=True, params=["operations", pytest.param("kernel", marks=pytest.mark.gpu)])
def method(request, monkeypatch):
    """Loading the kernel has it scan the bit patterns of its self-test."""
    if request.param == "kernel":
        pytest.importorskip("cuda.core")
        monkeypatch.setenv(cuda.SWITCH, "1")
        assert cuda.trusted_kernel(CUDA, 0)


def assert_figures(found, expected):
    figures = found.nan, found.posinf, found.neginf, found.absmax, found.norm
    assert figures == pytest.approx(tuple(expected), rel=1e-4)


def test_dtypes_and_layouts():
    tensor = torch.tensor(VALUES, device="cuda")
    kinds = [tensor.to(dtype) for dtype in (*DTYPES, torch.float8_e5m2)]
    kinds += [tensor.T, torch.view_as_complex(tensor), tensor.cpu(), tensor.repeat(2, 1)[1:3]]
    for _, stats in nanguard.scan(kinds).items():
        assert_figures(stats, FIGURES)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_pattern(dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(dtype)
    parts = [every, *every.view(-1, 512)[1::5]]
    on_host = nanguard.scan(parts).items()
    for (_, found), (_, expected) in zip(
        nanguard.scan([each.cuda() for each in parts]).items(), on_host, strict=True
    ):
        assert_figures(found, expected)


@pytest.mark.parametrize("detail", Detail)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_detail_tells_huge_values_from_inf(dtype, detail):
    huge = torch.finfo(dtype).max / 4
    rows = [[huge] * 4, [1, math.inf], [math.inf, math.nan], [3, 4], []]
    tensors = [torch.tensor(row, dtype=dtype, device="cuda") for row in rows]
    (found,), _ = collect([scan_later("abcde", tensors, detail)])
    assert found.bad == ["b", "c"]
    assert (found["a"].norm, found["d"].norm) == pytest.approx((2 * huge, 5), rel=1e-2)
    assert (found.nan, found.posinf) == (1, 2)


def test_counting_takes_little_memory(meter):
    tensor = torch.full((1 << 23,), math.nan, device="cuda")
    with meter() as used:
        assert nanguard.scan(tensor).nan == tensor.numel()
    assert used.peak <= tensor.nbytes / 10


def test_launching_does_not_wait(meter):
    tensors = [torch.ones(100, device="cuda") for _ in range(100)]
    with meter() as used:
        pending = scan_later(["w"] * 100, tensors)
        norm = pending.norm
    assert used.syncs == 0
    assert collect([pending])[0][0].norm == pytest.approx(100) == float(norm)


@pytest.mark.gpu
def test_a_sparse_tensor():
    assert_figures(nanguard.scan(torch.tensor(VALUES, device="cuda").to_sparse()), FIGURES)


@pytest.mark.gpu
def test_the_scan_is_ordered_on_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.ones(4096, 4096, device="cuda")
        for _ in range(20):  # long enough to be unfinished, and to overflow
            tensor = tensor @ tensor
        assert nanguard.scan(tensor).posinf == tensor.numel()


@pytest.mark.gpu
def test_more_than_32_bits_of_elements():
    tensor = torch.zeros((1 << 32) + 4, dtype=torch.half, device="cuda")
    tensor[-4:] = torch.tensor(VALUES).flatten()
    assert_figures(nanguard.scan(tensor), FIGURES)


@pytest.mark.gpu
def test_cupy():
    array = pytest.importorskip("cupy").asarray(VALUES)
    for _, stats in nanguard.scan([array, array.T[::-1], array.view("c8")]).items():
        assert_figures(stats, FIGURES)
