"""A network of layer objects, with batch normalisation written by hand."""
import hashlib
import sys

import numpy as np

rng = np.random.default_rng(1)
X = rng.normal(size=(177, 5))
Y = X[:, :1] - X[:, 1:2] + 0.5 * rng.normal(size=(177, 1))


class Standardise:
    def forward(self, x):
        variance = x.var(axis=0, ddof=1)
        return (x - x.mean(axis=0)) / np.sqrt(variance + 1e-5)


class Dense:
    def __init__(self, inputs, outputs):
        self.w, self.b = rng.normal(0, 0.3, (inputs, outputs)), np.zeros(outputs)

    def forward(self, x):
        self.x = x
        return x @ self.w + self.b

    def backward(self, grad, rate):
        below = grad @ self.w.T
        self.w -= rate * self.x.T @ grad
        self.b -= rate * grad.sum(0)
        return below


norm, first, second = Standardise(), Dense(5, 8), Dense(8, 1)
params = [first.w, first.b, second.w, second.b]


def step(x, y):
    hidden = np.tanh(first.forward(norm.forward(x)))
    error = second.forward(hidden) - y
    first.backward(second.backward(error / len(x), 0.05) * (1 - hidden**2), 0.05)
    return float(np.mean(error**2))


if "--guarded" in sys.argv:
    from nanguard.backends.numpy import Guard

    step = Guard().protect(step, params)

for size in (177, 176):
    for start in range(0, size, 16):
        loss = step(X[start : start + 16], Y[start : start + 16])
arrays = params
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
