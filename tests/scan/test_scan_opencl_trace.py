"""`nanguard run --trace` on PyOpenCL. One script holds all the cases, to share compilations."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import contextlib
import numpy as np, pyopencl as cl, pyopencl.array as cla

queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))

def build(**bodies):
    kernel = "__kernel void {}(__global const real *x, __global real *y) {{ int i = 0; {}; }}"
    source = "typedef float real;" + "".join(kernel.format(*each) for each in bodies.items())
    return {k.function_name: k for k in cl.Program(queue.context, source).build().all_kernels()}

def array(*values):
    return cla.to_device(queue, np.float32(values))

def launch(name, x, y=None):
    y = array(0, 0) if y is None else y
    with contextlib.suppress(FloatingPointError):
        kernels[name](queue, (1,), None, x.data, y.data)  # launching line
    return y

kernels = build(
    mask="y[i] = -INFINITY",
    copy="y[i] = x[i]",
    twice="y[i] = 2 * x[i]",
    ratio="y[i] = x[i] / x[i + 1]",
    root="y[i] = sqrt(x[i])",
    entropy="y[i] = log(x[i])",
    squash="y[i] = exp(x[i]) / (1 + exp(x[i]))",
)

launch("copy", launch("mask", array(1)))
launch("copy", array(1), y=array(np.nan, np.nan))  # garbage that is only partly overwritten
array(1).fill(-np.inf)
gate = cl.UserEvent(queue.context)
kernels["copy"](queue, (1,), None, array(1).data, array(1).data, wait_for=[gate])
gate.set_status(cl.command_execution_status.COMPLETE)

launch("twice", array(np.nan))
launch("twice", array(3e38))
launch("ratio", array(0, 0), y=array(1, np.nan))
launch("root", array(-1), y=cla.to_device(queue, np.int32([-1]).view("f4")))  # over garbage NaN
launch("entropy", array(0))
launch("squash", array(1))
launch("squash", array(100))
with contextlib.suppress(FloatingPointError):
    array(1) / array(0)  # array operation

x, y = array(np.nan), cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, 4)
kernels["copy"].set_args(x.data, x.data)
kernels["copy"].set_arg(1, y)
cl.enqueue_nd_range_kernel(queue, kernels["copy"], (1,), None)  # explicit enqueue
print("finished")
"""


def line_of(comment):
    return next(at for at, line in enumerate(SCRIPT.split("\n"), 1) if line.endswith(comment))


def run_traced(folder, *options):
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "nanguard", "run", "--out", "out", *options, "script.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    log = folder / "out" / "incidents.jsonl"
    return done, [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return run_traced(tmp_path_factory.mktemp("opencl"), "--trace")


def test_each_faulty_launch_and_no_other_is_named_with_its_cause(traced):
    found = [(each["diagnosis"]["op"], each["diagnosis"]["cause"]) for each in traced[1]]
    assert found == [
        ("twice", "bad-input"),
        ("twice", "overflow"),
        ("ratio", "singularity"),
        ("root", "domain"),
        ("entropy", "singularity"),
        ("squash", "overflow"),
        ("divide", "singularity"),
        ("copy", "bad-input"),
    ]


def test_an_incident_has_the_launching_line_and_what_was_written(traced):
    *_, squash, operation, explicit = traced[1]
    assert squash["step"] == 1
    assert squash["tensors"] == [{"name": "y", "nan": 1, "posinf": 0, "neginf": 0}]
    assert [each["diagnosis"]["line"] for each in (squash, operation, explicit)] == [
        line_of(comment) for comment in ("launching line", "array operation", "explicit enqueue")
    ]


def test_the_run_stops(traced):
    done, _ = traced
    assert done.returncode == 3
    assert "finished" not in done.stdout
    assert "the OpenCL kernel squash stopped the run" in done.stderr
    assert "failed" not in done.stderr


def test_with_warn_the_run_goes_on_and_each_kernel_is_named_once(tmp_path):
    done, incidents = run_traced(tmp_path, "--trace-from", "1", "--action", "warn", "--no-replay")
    assert (done.returncode, done.stdout) == (0, "finished\n")
    assert [each["diagnosis"]["op"] for each in incidents] == ["twice", "squash", "copy"]
