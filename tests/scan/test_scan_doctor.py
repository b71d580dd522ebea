"""`nanguard doctor` lists each library's devices, and survives a library that is broken."""

import importlib
import re

import numpy as np
import pytest

from nanguard.cli import doctor
from nanguard.cli.main import main
from nanguard.core.frameworks import Device
from nanguard.kernels.selftest import ScanPath


@pytest.mark.parametrize("library", ["numpy", "torch", "jax", "tensorflow", "dynet", "pyopencl"])
def test_every_device_of_every_library_passes(library, queue, monkeypatch):
    importlib.import_module(library)
    # A second platform may be installed that cannot compile for this processor at all.
    monkeypatch.setattr("pyopencl.get_platforms", lambda: [queue.device.platform])
    devices = list(
        importlib.import_module(f"nanguard.backends.{doctor._LIBRARIES[library]}").devices()
    )
    assert devices
    for device in devices:
        assert (device.path.failure, doctor._test(device)) == (None, None)


def test_a_device_that_loses_nan_fails():
    assert "NaN and Inf gave" in doctor._test(Device(ScanPath("", ""), np.nan_to_num))


def test_the_table_and_the_exit_status(monkeypatch, tmp_path, capsys):
    libraries = {"numpy": "numpy._arrays", "absent_library": ""}
    monkeypatch.setattr(doctor, "_LIBRARIES", libraries)
    monkeypatch.setattr(doctor, "_PATCHED", {"numpy": "guard.sandbox"})
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert re.search(rf"numpy +{np.__version__} +cpu +C extension .* passed", printed)
    assert re.search("absent_library +not installed", printed)
    assert "Patched in Python when a step is replayed:\n  sys.stdout\n" in printed

    (tmp_path / "broken.py").write_text("raise ImportError('no libfoo')")
    (tmp_path / "crashing.py").write_text("import signal; signal.raise_signal(signal.SIGKILL)")
    monkeypatch.syspath_prepend(tmp_path)
    libraries.update(broken="", crashing="")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "broken: ImportError: no libfoo" in printed
    assert "crashing: the test was killed by a signal" in printed
