"""Several devices decide alike, and the incident names the one that had the bad row."""

import json
import subprocess
import sys
from pathlib import Path


def test_sharded_jit_shard_map_and_pmap():
    script = Path(__file__).with_name("jax_on_devices.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    actions = ["skip", "skip", "rollback"]
    # Row 5 of 8 is the second row of the third device.
    assert json.loads(done.stdout) == {
        "sharded_jit": [1, 2, "bad-input", [5], actions],
        "shard_map": [1, 2, "bad-input", [1], actions],
        "pmap": [1, 2, "bad-input", [1], actions],
    }, done.stderr
