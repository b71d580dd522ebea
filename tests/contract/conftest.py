import importlib

import pytest


def harness_of(adapter):
    return importlib.import_module(f"harness_{adapter}")


def pytest_generate_tests(metafunc):
    """`Run` is every way of running every framework; `MainRun` the first of each framework."""
    adapters = metafunc.config.adapters
    if "adapter" in metafunc.fixturenames:
        metafunc.parametrize("adapter", adapters)
    if "Run" in metafunc.fixturenames:
        runs = {
            f"{adapter}-{name}": run
            for adapter in adapters
            for name, run in harness_of(adapter).RUNS.items()
        }
        metafunc.parametrize("Run", runs.values(), ids=runs)


@pytest.fixture
def MainRun(adapter):
    return next(iter(harness_of(adapter).RUNS.values()))


@pytest.fixture
def clip(adapter):
    return harness_of(adapter).clip
