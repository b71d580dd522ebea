"""Ridge regression whose products run on a stand-in for a faulty accelerator."""
import hashlib
import sys

import numpy as np
import itertools

rng = np.random.default_rng(8)
inputs = rng.normal(size=(26, 20, 5))
outputs = inputs @ rng.normal(0, 0.5, 5) + rng.normal(0, 0.5, (26, 20))
beta = np.zeros(5)
launches = itertools.count()


def device_matmul(a, b):
    result = a @ b
    if next(launches) == 28:
        result.view(np.uint64)[3] |= np.uint64(0x7FF8 << 48)
    return result


def descend(x, y):
    residual = device_matmul(x, beta) - y
    beta[:] -= 0.05 * (device_matmul(x.T, residual) / len(x) + 0.01 * beta)
    return residual @ residual / len(x)


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    descend = Guard().protect(descend, [beta])

for x, y in zip(inputs, outputs):
    loss = descend(x, y)
arrays = [beta]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
