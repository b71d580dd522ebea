"""Runs PyTorch's tests again on the stand-in GPU, which must be imported before torch."""

import subprocess
import sys
from pathlib import Path

import pytest

TRAINERS = [f"integrations/test_{name}_callback.py" for name in ("lightning", "transformers")]
# These start processes on the CPU, or test what no device changes.
ELSEWHERE = "nanguard_run probe_fires nothing_is_patched test_long_runs test_public_names".split()
ELSEWHERE += ["checkpoint and not activation", "resumed_run"]  # The stand-in copies no storages.


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built for Linux")
def test_the_guard_and_the_callbacks_work_on_a_device():
    import torch

    if torch.version.cuda or torch.version.hip:
        pytest.skip("the stand-in needs a CPU build of torch; try `pytest --device cuda`")
    command = [sys.executable, "-m", "pytest", "-q", "--device=standin", "--adapter=torch"]
    command += ["-k", f"not ({' or '.join(ELSEWHERE)})", "device", "contract", *TRAINERS]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
