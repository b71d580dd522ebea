"""The CUDA kernel compiles without a GPU. The tests in `tests/device` run it on one."""

import pytest
from scan_kernel_runners import HOST_MEMORY

from nanguard.kernels import cuda, device, selftest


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
