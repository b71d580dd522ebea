import gc
import importlib.util
import logging
import os
import re
import subprocess
import sys
import textwrap
import traceback
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

import pytest

import nanguard
from nanguard.guard import supervisor
from nanguard.reporting.failures import WarnOnError

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

if importlib.util.find_spec("hypothesis"):  # A borrowed GPU machine may lack it.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

# A guard sums up when it is collected, which may be in any later test. Subprocesses test that.
logging.getLogger("nanguard").addFilter(lambda record: " in this run: " not in record.getMessage())

ADAPTERS = ("numpy", "torch", "jax", "tensorflow", "dynet")


def pytest_addoption(parser):
    parser.addoption(
        "--adapter",
        action="append",
        choices=ADAPTERS,
        help="run the contract suite for this adapter only, and import no other framework",
    )
    parser.addoption(
        "--device",
        choices=("standin", "cuda"),
        help="put PyTorch's tensors on the stand-in GPU or a real one, and run tests/device",
    )


class NoFolders(FileFinder):
    """A folder of tests, such as `jax`, must not be imported in place of a missing framework."""

    def find_spec(self, name, target=None):
        return None if name in ADAPTERS else super().find_spec(name, target)


def pytest_configure(config):
    sys.path_importer_cache[str(Path(__file__).parent)] = NoFolders(
        str(Path(__file__).parent), (SourceFileLoader, [".py"])
    )
    config.adapters = config.getoption("adapter") or ADAPTERS
    os.environ["TEST_DEVICE"] = "cuda" if config.getoption("device") else "cpu"
    if config.getoption("device") == "standin":
        sys.path.append(str(Path(__file__).with_name("fakecuda")))
        importlib.import_module("fakecuda")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.match("tests/device") and not config.getoption("device")) or None


@pytest.fixture(autouse=True, scope="module")
def no_earlier_guards():
    """A guard of another file's tests would keep its patches in force until it is collected. One
    that a framework's cache keeps alive could still hold a stop, for the exit status to show."""
    gc.collect()
    supervisor._supervisors.clear()


@pytest.fixture(autouse=True)
def no_swallowed_errors(request):
    """An error that nanguard turns into a warning fails the test, here or in a subprocess.

    A test that is about such an error has the mark `own_failure`.
    """
    if request.node.get_closest_marker("own_failure"):
        yield
        gc.collect()  # A guard writes its files when it is freed, which may fail once more.
        return
    swallowed = []
    warn, communicate = WarnOnError.warn, subprocess.Popen.communicate

    def note(self, part, error):
        swallowed.append("".join(traceback.format_exception(error)))
        warn(self, part, error)

    def read(*args, **kwargs):
        streams = communicate(*args, **kwargs)
        swallowed.extend(re.findall(r"nanguard: .{,700}; protection goes on", str(streams)))
        return streams

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WarnOnError, "warn", note)
        patch.setattr(subprocess.Popen, "communicate", read)
        yield
    assert not swallowed, swallowed[0]


@pytest.fixture
def installed():
    """Runs the test under `nanguard.install`, and gives the list of its incidents."""
    incidents = []
    nanguard.install(on_incident=incidents.append)
    yield incidents
    nanguard.uninstall()


@pytest.fixture
def messages(caplog):
    """A function that gives what nanguard has logged so far, one string for each message."""
    caplog.set_level(logging.WARNING, logger="nanguard")
    return lambda: [each.getMessage() for each in caplog.records if each.name == "nanguard"]


@pytest.fixture
def run_script(tmp_path):
    """Writes `train.py` and runs it under `nanguard run`, in a folder of its own."""

    def run(source, *options, arguments=(), timeout=300):
        (tmp_path / "train.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-m", "nanguard", "run", *options, "train.py", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, timeout=timeout
        )

    return run


# Each of these starts processes that import a framework, or trains for thousands of steps.
SLOW = re.compile(
    r"ranks/|test_torch_ranks|test_stand_in|test_tf_run|test_keras_backends|test_jax_devices"
    r"|test_examples_run|on_two_(ranks|replicas)|test_nanguard_run"
    r"|(test_soak|test_nothing_is_patched)\w*\[(?!numpy)"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW.search(item.nodeid):
            item.add_marker(pytest.mark.slow)
