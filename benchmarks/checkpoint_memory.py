"""Peak memory of `nanguard scan` on 2 GiB checkpoints: `python -m benchmarks.checkpoint_memory`.

Each holds 32 float32 tensors of 64 MiB. A tiny file of the same format gives the cost of imports.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

FORMATS = ("safetensors", "torch", "torch legacy", "npz", "keras", "tensorflow", "flax", "orbax")
TENSORS, SIDE = 32, 4096


def save(name: str, folder: Path, side: int) -> None:
    arrays = {f"w{index}": np.full((side, side), index + 1, np.float32) for index in range(TENSORS)}
    if name == "safetensors":
        from safetensors.numpy import save_file

        save_file(arrays, folder / "model")
    elif name.startswith("torch"):
        import torch

        state = {key: torch.from_numpy(array) for key, array in arrays.items()}
        torch.save(state, folder / "model", _use_new_zipfile_serialization=name == "torch")
    elif name == "npz":
        np.savez(folder / "model", **arrays)
    elif name == "keras":
        import keras

        layers = [keras.layers.Dense(side, kernel_initializer="ones") for _ in arrays]
        keras.Sequential([keras.Input((side,)), *layers]).save(folder / "model.keras")
    elif name == "tensorflow":
        import tensorflow as tf

        variables = {key: tf.Variable(array) for key, array in arrays.items()}
        tf.train.Checkpoint(**variables).write(str(folder / "model"))
    elif name == "flax":
        from flax.serialization import to_bytes

        (folder / "model").write_bytes(to_bytes(arrays))
    else:
        import orbax.checkpoint as ocp

        # Orbax compresses, and constants would leave next to nothing to read.
        noise = np.random.default_rng(0).random((side, side), np.float32)
        ocp.PyTreeCheckpointer().save(folder / "model", dict.fromkeys(arrays, noise))


def peak_mib(name: str, side: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # A child starts with its parent's peak, so this process must stay small.
        saver = multiprocessing.Process(target=save, args=(name, Path(folder), side))
        saver.start()
        saver.join()
        command = [sys.executable, "-m", "nanguard", "scan", folder]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        raise SystemExit(f"the scan of {name} failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


if __name__ == "__main__":
    print("| format | tiny file, MiB | 2 GiB file, MiB |\n|---|---|---|")
    for name in sys.argv[1:] or FORMATS:
        print(f"| {name} | {peak_mib(name, 4):.0f} | {peak_mib(name, SIDE):.0f} |", flush=True)
