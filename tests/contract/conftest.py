import importlib

import pytest


def harness_of(adapter):
    return importlib.import_module(f"harness_{adapter}")


def pytest_generate_tests(metafunc):
    """`Run` is every way of running every framework; `MainRun` the first of each framework."""
    adapters = metafunc.config.adapters
    if "adapter" in metafunc.fixturenames:
        metafunc.parametrize("adapter", adapters)
    for fixture, table in (("Run", "RUNS"), ("Probe", "PROBES")):
        if fixture in metafunc.fixturenames:
            kinds = {
                f"{adapter}-{name}": kind
                for adapter in adapters
                for name, kind in getattr(harness_of(adapter), table).items()
            }
            metafunc.parametrize(fixture, kinds.values(), ids=kinds)


@pytest.fixture(autouse=True)
def skip_where_only_protected(request):
    if request.node.get_closest_marker("explains"):
        given = request.node.callspec.params
        if not getattr(
            harness_of(given.get("adapter") or given["Run"].framework), "EXPLAINS", True
        ):
            pytest.skip("this release of the framework is protected, but not explained")


@pytest.fixture(autouse=True)
def default_device(request):
    if request.config.getoption("device") and "torch" in request.config.adapters:
        if request.node.originalname == "test_one_bad_element_does_not_spread":
            request.applymarker(pytest.mark.xfail(reason="a GPU's norm leaves out a bad tensor"))
        with importlib.import_module("torch").device("cuda"):
            yield
    else:
        yield


@pytest.fixture
def MainRun(adapter):
    return next(iter(harness_of(adapter).RUNS.values()))


@pytest.fixture
def clip(adapter):
    return harness_of(adapter).clip
