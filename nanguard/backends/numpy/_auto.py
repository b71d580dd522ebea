"""What `nanguard.install` does once PyOpenCL is imported. NumPy has no optimizer to patch."""

from __future__ import annotations

from nanguard.guard.run import RunSettings


def install(settings: RunSettings) -> None:
    if settings.trace_from is not None:
        from nanguard.backends.numpy._patches import TRACING

        TRACING.apply(settings)
