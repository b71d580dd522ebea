"""`nanguard run` runs a script as `python` would."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

NANGUARD = [sys.executable, "-m", "nanguard"]
IDENTITY = """
import sys
print(sys.argv, __name__, __file__, sys.path[0], sys.modules["__main__"].__dict__ is globals())
print(__spec__ and __spec__.name, "numpy" in sys.modules)
"""
TRAINING = """
import numpy as np
from nanguard.backends.numpy import Guard

def train(bad_steps, **options):
    weights = np.ones(2)
    step = Guard(**options).protect(lambda loss: loss, weights)
    for loss in [1.0] + [float("nan")] * bad_steps:
        step(loss)
"""


def call(command, folder, **options):
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    "target", [["pkg/tool.py"], ["-m", "pkg.tool"], ["-m", "pkg"], ["pkg"]], ids=" ".join
)
def test_a_script_sees_what_it_would_under_python(tmp_path, target):
    (tmp_path / "pkg").mkdir()
    for name in ("tool", "__main__"):
        (tmp_path / "pkg" / f"{name}.py").write_text(IDENTITY)
    words = [*target, "--", "--out", "-m", "a b", "--trace"]
    guarded = call([*NANGUARD, "run", "--action", "warn", *words], tmp_path)
    assert guarded.stdout == call([sys.executable, *words], tmp_path).stdout != ""
    assert "no update was seen" in guarded.stderr


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("1 / 0", 1, 'most recent call last):\n  File "{}", line 1'),
        ("def", 1, "SyntaxError"),
        ("import nanguard; nanguard.check(float('nan'))", 1, "NonFiniteError"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_the_exit_status_is_the_scripts(run_script, tmp_path, source, status, said):
    done = run_script(source)
    assert done.returncode == status
    assert said.format(tmp_path / "train.py") in done.stderr


def test_a_guard_of_the_script_follows_the_flags_and_writes_to_both_folders(run_script, tmp_path):
    done = run_script(TRAINING + "train(9, out='own')", "--out", "run", "--patience", "2")
    assert done.returncode == 3
    assert "Traceback" not in done.stderr
    assert "2 incidents in this run: 1 skipped, 1 stopped the run" in done.stderr
    for folder in ("own", "run"):
        lines = (tmp_path / folder / "incidents.jsonl").read_text().splitlines()
        assert [json.loads(line)["action"] for line in lines] == ["skip", "raise"]


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("exit(7)", 7), ("1 / 0", 1)])
def test_a_stop_that_the_script_catches_leaves_the_status_to_it(run_script, ending, status):
    caught = "try: train(9, policy=Policy())\nexcept FloatingPointError: pass\n"
    assert run_script(f"from nanguard import Policy{TRAINING}{caught}{ending}").returncode == status


@pytest.mark.parametrize(("bad_steps", "status"), [(1, 0), (9, 3)])
def test_spawned_workers_are_guarded(run_script, tmp_path, bad_steps, status):
    launch = f"""
        import multiprocessing, sys
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=train, args=[{bad_steps}])
            worker.start()
            worker.join()
            sys.exit(worker.exitcode)
    """
    done = run_script(TRAINING + textwrap.dedent(launch), "--out", "run")
    assert done.returncode == status
    assert "no update was seen" not in done.stderr
    assert (tmp_path / "run" / "incidents.jsonl").read_text()


def test_a_worker_still_gets_the_installations_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    (tmp_path / "train.py").write_text(
        "import subprocess as s, sys; s.run([sys.executable, '-c', ''])"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = call([*NANGUARD, "run", "train.py"], tmp_path, env=environment)
    assert done.stdout.split() == ["customised"] * 2


def test_a_framework_that_cannot_be_patched_is_a_loud_error(run_script, tmp_path):
    (tmp_path / "torch.py").write_text("version = 0")
    done = run_script(
        "import contextlib\nwith contextlib.suppress(Exception): import torch\n"
        "import torch; print('unprotected')"
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "could not install its guard in torch" in done.stderr


def test_a_jax_that_cannot_be_patched_stops_only_a_script_that_trains_with_it(run_script, tmp_path):
    for name in ("jax", "optax"):
        (tmp_path / f"{name}.py").write_text("version = 0")
    done = run_script(
        "import sys; sys.modules['tensorflow'] = sys\nimport jax; print('in passing')\nimport optax"
    )
    assert (done.returncode, done.stdout) == (1, "in passing\n")
    assert "could not install its guard in jax" in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "can't open file 'missing.py'"),
        (["--max-bad-fraction", "2", "."], "max_bad_fraction must be"),
        (["--patience", "0", "."], "patience must be"),
        (["--trace-from", "-1", "."], "whole number"),
    ],
)
def test_bad_usage_names_the_cause(tmp_path, words, message):
    done = call([*NANGUARD, "run", *words], tmp_path)
    assert done.returncode == 2
    assert message in done.stderr


def test_the_demo_dies_without_the_guard_and_survives_with_it(tmp_path):
    done = call([*NANGUARD, "demo"], tmp_path)
    assert done.returncode == 0
    assert [line.split()[-1] for line in done.stdout.splitlines()] == ["NaN", "finite"]
    assert "step 24 skipped" in done.stderr
    assert "scores = np.exp(inputs @ weights)" in done.stderr
