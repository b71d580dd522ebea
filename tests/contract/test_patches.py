"""Each patch is a row of a table, fires, and comes off again."""

import importlib
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest
from harness import batch, is_finite, poisoned, train

import nanguard
from nanguard.core.sites import is_own_file

FOLDERS = {"_arrays", "_explain", "_protect"}
FILES = {"__init__", "_auto", "_clip", "_guard", "_internals", "_patches", "_supervisor"}


def test_all_adapters_have_the_same_parts(adapter):
    folder = Path(nanguard.__file__).with_name("backends") / adapter
    assert {each.stem for each in folder.iterdir()} >= FOLDERS | FILES
    assert (folder / "_protect/gate.py").exists()
    assert (folder / "_explain/call.py").exists()


def test_every_probe_fires(adapter):
    if adapter == "numpy":
        pytest.importorskip("pyopencl")  # Its only patches are there, and base installs lack it.
    patches = importlib.import_module(f"nanguard.backends.{adapter}._patches").PATCHES
    assert patches
    assert [each.target for each in patches if each.fires() is False] == []
    assert all(each.reason.endswith(".") for each in patches)


def test_install_guards_what_follows_until_uninstall(adapter, MainRun):
    if adapter == "numpy":
        pytest.skip("a hand-written step has no optimizer to patch")
    seen = []
    for _ in range(2):
        nanguard.install(on_incident=seen.append)
        try:
            assert is_finite(train(MainRun(), [0, poisoned(1), 2]))
        finally:
            nanguard.uninstall()
    assert [each.step for each in seen] == [1, 1]
    try:
        survived = is_finite(train(MainRun(), [0, poisoned(1)]))
    except RuntimeError:  # DyNet's own check
        survived = False
    assert not survived


def test_uninstall_leaves_a_guard_of_the_script_at_work(MainRun):
    guard = MainRun.Guard()
    run = train(MainRun(guard), [0])
    nanguard.install()
    nanguard.uninstall()
    assert is_finite(train(run, [poisoned(1), 2]))
    assert [each.step for each in guard.incidents] == [1]


def test_nothing_is_patched_before_it_is_needed_or_left_after_uninstall(adapter):
    script = f"""
        import inspect, os, sys
        from harness import poisoned, train
        from harness_{adapter} import RUNS
        import nanguard
        from nanguard.patching import patches

        def functions():
            for name, module in list(sys.modules.items()):
                if not name.startswith(("nanguard", "harness", "__main__")):
                    members = list(getattr(module, "__dict__", {{}}).items())
                    for owner in (module, *(v for _, v in members if issubclass(type(v), type))):
                        yield from ((owner, *pair) for pair in list(vars(owner).items()))

        def is_ours(value):
            value = value.__func__ if type(value) is staticmethod else value
            file = value.__code__.co_filename if type(value) is type(is_ours) else ""
            return file.startswith(os.path.dirname(nanguard.__file__))

        environment, finders = dict(os.environ), list(sys.meta_path)
        for Run in RUNS.values():
            guard = Run.Guard()
            assert patches.applied() == [], "a guard that protects nothing yet"
            train(Run(guard), [0, poisoned(1), 2])
            nanguard.install()
            train(Run(), [0, poisoned(1), 2])
            del guard
            nanguard.uninstall()
            assert [each.target for each in patches.applied()] == []
        assert [(owner, name) for owner, name, value in functions() if is_ours(value)] == []
        assert not any("nanguard" in repr(each) for each in sys.meta_path if each not in finders)
        assert os.environ.get("PYTHONPATH") == environment.get("PYTHONPATH")
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="`raise` restores the old traceback there")
def test_a_users_error_has_no_frame_of_ours(MainRun):
    run = train(MainRun(MainRun.Guard()), [0])
    with pytest.raises(Exception) as caught:
        run.step(batch(1)._replace(x=batch(1).x[:, :3]))
    frames = traceback.extract_tb(caught.value.__traceback__)
    ours = [each.name for each in frames if is_own_file(each.filename)]
    assert ours == []
