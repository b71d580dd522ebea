"""Logistic regression with a hand-written Adam."""
import hashlib
import sys

import numpy as np
from scipy.special import expit, log_expit

rng = np.random.default_rng(4)
features = rng.normal(size=(25, 32, 6))
signs = np.sign(features[..., 0] + rng.normal(size=(25, 32)))
w, m, v = np.zeros((3, 6))


def adam(gradient, t, rate=0.03, b1=0.9, b2=0.999):
    m[:] = b1 * m + (1 - b1) * gradient
    v[:] = b2 * v + (1 - b2) * gradient**2
    m_hat = m / (1 - b1**t)
    v_hat = v / (1 - b2**t)
    w[:] -= rate * m_hat / (np.sqrt(v_hat) + 1e-8)


def step(t, x, y):
    margin = y * (x @ w)
    adam(-(y * expit(-margin)) @ x / len(x), t)
    return -log_expit(margin).mean()


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    step = Guard().protect(step, {"w": w, "m": m, "v": v})

for t, (x, y) in enumerate(zip(features, signs)):
    loss = step(t, x, y)
arrays = [w]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
