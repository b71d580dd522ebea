#!/usr/bin/env python3
"""Score a zoo's PyTorch scripts with their tensors on a GPU. Other options go to score.py.

A GPU draws other random numbers, so a run that diverges does so at another step than its label's.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAND_IN = HERE.parents[1] / "tests" / "fakecuda"
# Trainers choose their own device, and the last needs cuBLAS to be set up for it.
LEFT_OUT = ("lightning", "transformers", "use_deterministic_algorithms")
# One line, put before the first, since line numbers are part of the labels.
PRELUDE = (
    "import torch; torch.set_default_device('cuda'); "
    "torch.Tensor.numpy = (lambda real: lambda t, **k: real(t.cpu(), **k))(torch.Tensor.numpy); "
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, default=HERE)
    parser.add_argument("--stand-in", action="store_true", help="use tests/fakecuda")
    args, others = parser.parse_known_args()
    left_out = (*LEFT_OUT, "sparse=True") if args.stand_in else LEFT_OUT
    left_out += () if importlib.util.find_spec("tensorboardX") else ("tensorboardX",)
    prelude = "import fakecuda; " * args.stand_in + PRELUDE

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cases").mkdir()
        kept = []
        for truth in json.loads((args.zoo / "truth.json").read_text()):
            name = Path("cases", f"{truth['case']}.py")
            text = (args.zoo / name).read_text()
            if truth["framework"] == "torch" and not any(word in text for word in left_out):
                text = text.replace('"cpu"', '"cuda"').replace("torch.from_numpy", "torch.tensor")
                Path(folder, name).write_text(prelude + text)
                kept.append(truth)
        Path(folder, "truth.json").write_text(json.dumps(kept))
        path = os.pathsep.join(filter(None, (str(STAND_IN), os.environ.get("PYTHONPATH"))))
        command = [sys.executable, str(HERE / "score.py"), "--zoo", folder, *others]
        return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}).returncode


if __name__ == "__main__":
    sys.exit(main())
