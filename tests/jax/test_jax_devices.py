"""Several devices decide alike, and the incident names the one that had the bad row."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from nanguard.backends.jax import _versions


def test_sharded_jit_shard_map_and_pmap():
    script = Path(__file__).with_name("jax_on_devices.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    actions = ["skip", "skip", "rollback"]
    # Row 5 of 8 is the second row of the third device.
    assert json.loads(done.stdout) == {
        "sharded_jit": [1, 2, "bad-input", [5], actions],
        "explicit": [1, 2, "bad-input", [5], actions],
        "shard_map": [1, 2, "bad-input", [1], actions],
        "pmap": [1, 2, "bad-input", [1], actions],
    }, done.stderr


@pytest.mark.skipif(_versions.has_own_pmap(), reason="this pmap is not reported across processes")
def test_processes_skip_roll_back_and_stop_together():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    script = Path(__file__).with_name("jax_in_processes.py")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        ranks = [
            subprocess.Popen([sys.executable, script, rank, address], **pipes) for rank in "01"
        ]
        for rank in ranks:
            stack.callback(rank.kill)
        outputs = [rank.communicate(timeout=300) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    first, second = (json.loads(out.splitlines()[-1]) for out, _ in outputs)
    assert first == second
    actions = ["skip", "skip", "rollback", "skip", "raise"]
    assert first[0] == [
        list(each) for each in zip([1, 3, 4, 6, 7], [0, 1, 1, 1, 1], actions, strict=True)
    ]
    assert ["rolled back\n  found" in errors for _, errors in outputs] == [False, True]
