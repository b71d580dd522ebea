"""Runs all that needs a GPU, within eight minutes, and writes one JSON file of results.

It needs a checkout, PyTorch and pytest, and uses JAX, CuPy and `cuda-core` where they are
installed. It installs and downloads nothing, and works in a temporary copy of the checkout.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("torch", "jax", "cupy", "cuda-core", "optax", "flax", "lightning", "transformers")
LONGEST_OUTPUT = 60_000  # characters of each job
TRAINER_TESTS = "not (nanguard_run or probe_fires)"  # Those choose the CPU themselves.


class Job(NamedTuple):
    name: str
    arguments: list[str]  # for Python
    needs: tuple[str, ...] = ("torch",)  # modules
    alone: float = 0  # the seconds that it may take with the machine to itself, as timings need


def jobs(stand_in: bool, workers: int) -> list[Job]:
    device = ["--device", "standin" if stand_in else "cuda"]
    pytest = ["-m", "pytest", "-q", "-rfEs", "--tb=short", "--show-capture=log", *device]
    pytest += [] if stand_in else ["-m", "gpu or not gpu"]
    zoo = ["benchmarks/zoo/on_device.py", f"--jobs={workers}", *["--stand-in"] * stand_in]
    jax_zoo = ["benchmarks/zoo/score.py", f"--jobs={workers}", "jax"]
    kernels = [*pytest, "tests/scan/test_scan_kernels.py", "-m", "gpu"]
    second, jax = "--zoo=benchmarks/zoo/second", ("jax", "optax", "flax")

    def benchmark(name: str, seconds: float) -> Job:
        start = "import sys; sys.path.append('tests/fakecuda'); import fakecuda; " * stand_in
        start += f"from benchmarks import {name}, __main__ as table; "
        rows = f"[print(table.format_row(row), flush=True) for row in {name}.run()]"
        return Job(name, ["-c", start + rows], alone=seconds)

    def trainer(name: str) -> Job:
        tests = f"tests/integrations/test_{name}_callback.py"
        return Job(
            name,
            [*pytest, tests, "-k", TRAINER_TESTS + " and not checkpoint" * stand_in],
            ("torch", name),
        )

    return [
        Job("build", ["setup.py", "-q", "build_ext", "--inplace"], ("setuptools",), alone=40),
        benchmark("scan_cuda", 50),
        benchmark("step_cuda", 130),
        Job("device", [*pytest, "tests/device"]),
        Job("contract_torch", [*pytest, "--adapter=torch", "tests/contract"]),
        Job("zoo_torch", zoo),
        Job("zoo_jax", jax_zoo, jax),
        Job("contract_jax", [*pytest, "--adapter=jax", "tests/contract"], jax),
        *[Job("kernel_properties", kernels, ("torch", "hypothesis", "cuda.core"))] * (not stand_in),
        *[Job("ranks", [*pytest, "tests/ranks", "-m", "gpu"])] * (not stand_in),
        Job("zoo_torch_second", [*zoo, second]),
        Job("zoo_jax_second", [*jax_zoo, second], jax),
        trainer("lightning"),
        trainer("transformers"),
        Job("doctor", ["-m", "nanguard", "doctor"]),
    ]


def execute(job: Job, folder: Path, deadline: float) -> dict[str, Any]:
    if missing := [name for name in job.needs if not is_installed(name)]:
        return {"outcome": f"not run: no {missing[0]}"}
    start = time.monotonic()
    allowed = min(job.alone or deadline - start, deadline - start)
    if allowed <= 0:
        return {"outcome": "not run: out of time"}
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH")))),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The jobs share the GPU.
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *job.arguments],
            cwd=folder,
            env=os.environ | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(allowed) else "finished"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()[-LONGEST_OUTPUT:].splitlines()
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "output": output}


def is_installed(module: str) -> bool:
    try:
        return util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def describe(stand_in: bool) -> dict[str, Any]:
    device = "the stand-in" if stand_in else "no GPU was found"
    if not stand_in and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        device = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    installed = {each.name: each.version for each in metadata.distributions()}
    versions = {name: each for name, each in installed.items() if str(name).startswith(PACKAGES)}
    return {"device": device, "python": platform.python_version(), "packages": versions}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    parser.add_argument("--stand-in", action="store_true", help="rehearse on tests/fakecuda")
    parser.add_argument("--only", nargs="+", metavar="JOB", help="run these jobs only")
    parser.add_argument("--seconds", type=float, default=460, help="the time for all jobs")
    args = parser.parse_args()
    deadline, cores = time.monotonic() + args.seconds, min(os.cpu_count() or 1, 16)
    known = jobs(args.stand_in, workers=max(1, cores // 5))
    names = [job.name for job in known]
    if unknown := set(args.only or ()).difference(names):
        parser.error(f"no job is named {min(unknown)}; there are {', '.join(names)}")
    chosen = [job for job in known if job.name in (args.only or names)]
    results = describe(args.stand_in) | {"jobs": {}}

    def record(job: Job, result: dict[str, Any]) -> None:
        results["jobs"][job.name] = result
        args.results.write_text(json.dumps(results, indent=1))  # Each time, in case we are killed.
        last = "".join(result.get("output", ())[-1:])
        print(f"{job.name:18} {result['outcome']:12} {last[:120]}", flush=True)

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "nanguard")
        shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
        for job in chosen:
            if job.alone:
                record(job, execute(job, folder, deadline))
        together = [job for job in chosen if not job.alone]
        with ThreadPoolExecutor(max(1, cores // 2)) as pool:
            running = [pool.submit(execute, job, folder, deadline) for job in together]
            for job, future in zip(together, running, strict=True):
                record(job, future.result())
    bad = ("failed", "out of time", "not run: out of time")
    return int(any(each["outcome"] in bad for each in results["jobs"].values()))


if __name__ == "__main__":
    sys.exit(main())
