"""Stellar masses in kilograms, fitted by normalised least mean squares."""
import hashlib
import sys

import numpy as np

rng = np.random.default_rng(7)
truth = np.array([2.0, -0.6, 0.9]) * 1e30
coefficients = truth * 0.8


def update(colours, mass, variance):
    weight = 1 / variance
    residual = mass - colours @ coefficients
    coefficients[:] += 0.05 * (weight * residual) @ colours / weight.sum()
    return np.average(residual**2, weights=weight)


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    update = Guard().protect(update, [coefficients])

for _ in range(150):
    colours = rng.normal(size=(48, 3))
    variance = np.where(rng.random(48) < 0.2, np.inf, 1.0)
    loss = update(colours, colours @ truth + rng.normal(0, 1e30, 48), variance)
arrays = [coefficients]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
