import pytest
import scan_kernel_runners

from nanguard.kernels import cpu


@pytest.fixture(scope="session")
def queue():
    import pyopencl as cl

    return cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))


@pytest.fixture(scope="session")
def cuda_kernel_on_the_host(tmp_path_factory):
    return scan_kernel_runners.cuda_kernel_on_the_host(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["extension", "no extension"])
def either_cpu_path(request, monkeypatch):
    if request.param == "no extension":
        monkeypatch.setattr(cpu, "_load", lambda: (None, 1, cpu.ScanPath("cpu", "NumPy")))
