"""Keep NaN and Inf from ruining a training run, and say where they came from."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from nanguard.core.incident import Diagnosis, Incident, NonFiniteError
    from nanguard.core.policy import Policy
    from nanguard.core.scan import check, scan
    from nanguard.diagnosis.compare import compare
    from nanguard.guard.replay.explain import explain
    from nanguard.reporting.batches import load_batch
    from nanguard.runner.install import install, uninstall

__all__ = [
    "Diagnosis",
    "Incident",
    "NonFiniteError",
    "Policy",
    "check",
    "compare",
    "explain",
    "install",
    "load_batch",
    "scan",
    "uninstall",
]

# Loaded on first use: `nanguard run` must not import NumPy before the script has had its chance
# to set OMP_NUM_THREADS and the like.
_HOMES = {
    "Diagnosis": "core.incident",
    "Incident": "core.incident",
    "NonFiniteError": "core.incident",
    "Policy": "core.policy",
    "check": "core.scan",
    "compare": "diagnosis.compare",
    "explain": "guard.replay.explain",
    "install": "runner.install",
    "load_batch": "reporting.batches",
    "scan": "core.scan",
    "uninstall": "runner.install",
    # IPython looks these up by name, for `%load_ext nanguard`.
    "load_ipython_extension": "runner.notebook",
    "unload_ipython_extension": "runner.notebook",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'nanguard' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"nanguard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
