"""A choice model in which some travel modes are unavailable."""
import hashlib
import sys

import numpy as np
from scipy.special import log_softmax

rng = np.random.default_rng(6)
taste = np.zeros(3)
entropies = []


def step(attributes, chosen):
    available = ~np.isnan(attributes[..., 0])
    log_p = log_softmax(np.where(available, attributes @ taste, -np.inf), axis=1)
    p, rows = np.exp(log_p), np.arange(len(chosen))
    entropies.append(-np.nansum(p * log_p, axis=1).mean())
    expected = np.nansum(p[..., None] * attributes, axis=1)
    taste[:] += 0.05 * (attributes[rows, chosen] - expected).mean(axis=0)
    return -log_p[rows, chosen].mean()


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    step = Guard().protect(step, [taste])

for _ in range(400):
    attributes = rng.normal(size=(40, 4, 3))
    attributes[:, 1:][rng.random((40, 3)) < 0.3] = np.nan
    chosen = np.nanargmax(attributes @ [1.0, -0.5, 0.2] + rng.gumbel(size=(40, 4)), axis=1)
    loss = step(attributes, chosen)
arrays = [taste]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
