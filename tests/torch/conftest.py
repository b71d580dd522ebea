import pytest

from nanguard.backends.torch._tracing import tracer


@pytest.fixture(autouse=True)
def _disarm():
    """An incident in a bare loop arms the tracer for steps that a finished test never takes."""
    yield
    tracer.reset()
