"""Starting nanguard the way people start things: a command, `install`, `--version`."""

import importlib.metadata
import os
import signal
import subprocess
import sys

import pytest

NANGUARD = [sys.executable, "-m", "nanguard"]
TRAINING = """
import sys, numpy as np
from nanguard.backends.numpy._supervisor import NumpySupervisor
from nanguard.guard.automatic import automatic_supervisor

step = automatic_supervisor(NumpySupervisor).protect(lambda loss: loss, np.ones(2))
for loss in [1.0] + [float("nan")] * int(sys.argv[1]):
    step(loss)
unflushed = open("result", "w")
unflushed.write("kept")
sys.exit(int(sys.argv[2]))
"""


def call(command, folder):
    environment = {**os.environ, "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, env=environment)


def make_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("words", [["fit"], ["./job.sh"], [sys.executable, "bin/fit"]])
@pytest.mark.parametrize(("bad_steps", "own", "status"), [(1, 0, 0), (9, 7, 7), (9, 0, 3)])
def test_a_command_is_guarded_and_keeps_its_status(tmp_path, words, bad_steps, own, status):
    make_program(tmp_path / "bin/fit", f"#!{sys.executable}{TRAINING}")
    make_program(tmp_path / "job.sh", '#!/bin/sh\nfit "$@"\n')
    done = call([*NANGUARD, "run", "--out", "o", *words, str(bad_steps), str(own)], tmp_path)
    assert done.returncode == status, done.stderr
    assert len((tmp_path / "o/incidents.jsonl").read_text().splitlines()) == bad_steps
    assert "no update was seen" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "logged"), [(["--patience", "3"], 3), (["--max-bad-fraction", "0.1"], 11)]
)
def test_a_limit_that_is_given_is_exact(tmp_path, flags, logged):
    (tmp_path / "train.py").write_text(TRAINING)
    done = call([*NANGUARD, "run", *flags, "--out", "o", "train.py", "40", "0"], tmp_path)
    assert done.returncode == 3
    assert len((tmp_path / "o/incidents.jsonl").read_text().splitlines()) == logged


@pytest.mark.parametrize(("handler", "status"), [("exit(9)", 9), (None, -signal.SIGTERM)])
def test_a_signal_reaches_the_command(handler, status):
    source = f"signal.signal(signal.SIGTERM, lambda *_: {handler})" if handler else "pass"
    source = f"import signal, time\n{source}\nprint(flush=True); time.sleep(60)"
    command = [*NANGUARD, "run", sys.executable, "-c", source]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait(30) == status


@pytest.mark.parametrize(("bad_steps", "own", "status"), [(1, 0, 0), (9, 7, 7), (9, 0, 3)])
def test_install_gives_the_status_of_run(tmp_path, bad_steps, own, status):
    (tmp_path / "train.py").write_text(f"import nanguard; nanguard.install(){TRAINING}")
    done = call([sys.executable, "train.py", str(bad_steps), str(own)], tmp_path)
    assert (done.returncode, (tmp_path / "result").read_text()) == (status, "kept")


@pytest.mark.parametrize("source", ["1 / 0", "exit(2)"])
def test_a_script_that_fails_for_its_own_reasons_gets_no_word(run_script, source):
    assert "nanguard" not in run_script(source).stderr.replace("/nanguard", "")


def test_the_version(tmp_path):
    expected = f"nanguard {importlib.metadata.version('nanguard')}\n"
    assert call([*NANGUARD, "--version"], tmp_path).stdout == expected


def test_a_stub_named_like_a_framework_is_left_alone(run_script):
    done = run_script("""
        import sys, types, nanguard
        sys.modules["tensorflow"], sys.modules["keras"] = types.ModuleType("tensorflow"), None
        nanguard.install(nanguard.Policy())
        print("went on")
    """)
    assert (done.returncode, done.stdout) == (0, "went on\n"), done.stderr
