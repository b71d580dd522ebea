"""The CUDA kernel compiles without a GPU. `pytest -m gpu tests/scan` runs it on one."""

import numpy as np
import pytest
import torch
from scan_kernel_runners import HOST_MEMORY
from scan_reference import INF, NAN, assert_figures

import nanguard
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._arrays.device import CUDA
from nanguard.kernels import cuda, device, selftest

VALUES, FIGURES = np.float32([[3, NAN], [-INF, 4]]), (1, 0, 1, 4, 5)


@pytest.mark.parametrize("architecture", ["oldest", 80, 90])
def test_the_kernel_compiles(architecture):
    from cuda.bindings import nvrtc

    if architecture == "oldest":
        architecture = min(each for each in nvrtc.nvrtcGetSupportedArchs()[1] if each >= 70)
    cubin = bytes(cuda.compile_for(f"sm_{architecture}").code)
    assert cubin.startswith(b"\x7fELF")
    assert f".text.{device.KERNEL_NAME}\0".encode() in cubin


def test_the_host_side_passes_the_self_test(cuda_kernel_on_the_host):
    selftest.verify(cuda_kernel_on_the_host.scan_patterns)


def test_the_kernel_is_opt_in_and_one_that_cannot_run_gives_one_warning(monkeypatch, caplog):
    absent_gpu = 1000
    monkeypatch.delenv(cuda.SWITCH, raising=False)
    assert cuda.trusted_kernel(HOST_MEMORY, absent_gpu) is None
    assert cuda.scan_path(HOST_MEMORY, absent_gpu).failure is None
    assert not caplog.text
    monkeypatch.setenv(cuda.SWITCH, "1")
    assert cuda.trusted_kernel(HOST_MEMORY, absent_gpu) is None
    assert cuda.scan_path(HOST_MEMORY, absent_gpu).failure
    assert caplog.text.count("NumPy operations scan instead") == 1


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.fixture(autouse=True, params=["0", "1"], ids=["operations", "kernel"])
    def method(self, request, monkeypatch):
        monkeypatch.setenv(cuda.SWITCH, request.param)
        assert bool(cuda.trusted_kernel(CUDA, 0)) == (request.param == "1")

    def test_dtypes_and_layouts(self):
        tensor = torch.tensor(VALUES, device="cuda")
        kinds = [tensor.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.float8_e5m2)]
        kinds += [
            tensor.double().T,
            torch.view_as_complex(tensor),
            tensor.to_sparse(),
            tensor.cpu(),
        ]
        for _, stats in nanguard.scan([*kinds, tensor.repeat(2, 1)[1:3]]).items():
            assert_figures(stats, FIGURES)

    def test_the_scan_is_ordered_on_the_callers_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.ones(4096, 4096, device="cuda")
            for _ in range(20):  # long enough to be unfinished, and to overflow
                tensor = tensor @ tensor
            assert nanguard.scan(tensor).posinf == tensor.numel()

    def test_launching_does_not_wait(self):
        tensors = [torch.ones(100, device="cuda") for _ in range(100)]
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = scan_later(["w"] * 100, tensors)
            norm = pending.norm
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert collect([pending])[0][0].norm == pytest.approx(100) == float(norm)

    def test_more_than_32_bits_of_elements(self):
        tensor = torch.zeros((1 << 32) + 4, dtype=torch.half, device="cuda")
        tensor[-4:] = torch.tensor(VALUES).flatten()
        assert_figures(nanguard.scan(tensor), FIGURES)

    def test_cupy(self):
        import cupy

        array = cupy.asarray(VALUES)
        for _, stats in nanguard.scan([array, array.T[::-1], array.view("c8")]).items():
            assert_figures(stats, FIGURES)
