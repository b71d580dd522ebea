import logging
import os
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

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


def pytest_configure(config):
    config.adapters = config.getoption("adapter") or ADAPTERS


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
