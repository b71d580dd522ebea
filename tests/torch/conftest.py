import pytest

from nanguard.backends.torch._explain.tracing import tracer


@pytest.fixture
def untraced():
    """For a test that counts dispatch modes. See `test_tracing_ends_with_training`."""
    tracer().reset()
