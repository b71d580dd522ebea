"""Keep NaN and Inf from ruining a training run, and say where they came from."""

from nanguard.core.incident import Diagnosis, Incident, NonFiniteError
from nanguard.core.policy import Policy
from nanguard.core.scan import check, scan
from nanguard.diagnosis.explain import explain
from nanguard.reporting.batches import load_batch

__all__ = [
    "Diagnosis",
    "Incident",
    "NonFiniteError",
    "Policy",
    "check",
    "explain",
    "load_batch",
    "scan",
]
