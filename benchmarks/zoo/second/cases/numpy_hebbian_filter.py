"""A Hebbian filter whose weight decay is switched off after a warm-up."""
import hashlib
import sys

import numpy as np

rng = np.random.default_rng(5)
weights = rng.normal(0, 0.3, (6, 2)).astype(np.float32)


def learn(x, decay):
    code = x @ weights
    error = np.square(x - code @ weights.T).mean()
    weights[...] += 0.4 * (x.T @ code - decay * weights @ (code.T @ code)) / len(x)
    return error


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    learn = Guard().protect(learn, [weights])

for step in range(320):
    loss = learn(rng.standard_normal((64, 6), dtype=np.float32), decay=float(step < 25))
arrays = [weights]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
