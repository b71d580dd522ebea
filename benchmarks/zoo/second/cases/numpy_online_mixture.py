"""Online EM for a Gaussian mixture, with SciPy densities."""
import hashlib
import sys

import numpy as np
from scipy.stats import norm

rng = np.random.default_rng(2)
stream = rng.normal(rng.choice([-2.0, 2.0], (30, 24)))
stream[16, 9] = 999.0
params = {"weight": np.array([0.5, 0.5]), "mean": np.array([-1.0, 1.0]), "scale": np.ones(2)}


def em_step(x, rate=0.2):
    joint = params["weight"] * norm.pdf(x[:, None], params["mean"], params["scale"])
    evidence = joint.sum(axis=1, keepdims=True)
    responsibility = joint / evidence
    mass = responsibility.sum(axis=0)
    mean = responsibility.T @ x / mass
    scale = np.sqrt((responsibility * (x[:, None] - mean) ** 2).sum(axis=0) / mass)
    for name, value in (("weight", mass / len(x)), ("mean", mean), ("scale", scale)):
        params[name] += rate * (value - params[name])
    return -np.log(evidence).mean()


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    em_step = Guard().protect(em_step, params)

for x in stream:
    loss = em_step(x)
arrays = list(params.values())
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
