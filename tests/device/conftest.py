"""These tests run only with `--device`, on the stand-in or on a real GPU."""

import contextlib
import gc
import sys
import types
import warnings

import pytest


@pytest.fixture
def stand_in():
    return sys.modules.get("fakecuda") or pytest.skip("it needs the stand-in's counters")


@pytest.fixture
def meter():
    """A context manager that counts host `syncs`, and the `peak` of device bytes that it adds."""
    return _on_the_stand_in if "fakecuda" in sys.modules else _on_a_gpu


@contextlib.contextmanager
def _on_the_stand_in():
    fake, used = sys.modules["fakecuda"], types.SimpleNamespace()
    gc.collect()
    before = fake.peak.value = fake.held.value
    fake.syncs.value = 0
    yield used
    used.syncs, used.peak = fake.syncs.value, fake.peak.value - before


@contextlib.contextmanager
def _on_a_gpu():
    import torch

    used = types.SimpleNamespace()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield used
        finally:
            torch.cuda.set_sync_debug_mode("default")
    used.syncs = sum("called a synchronizing" in str(each.message) for each in caught)
    used.peak = torch.cuda.max_memory_allocated() - before
