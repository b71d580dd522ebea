"""Regression on Box-Cox transformed rainfall."""
import hashlib
import sys

import numpy as np
from scipy import special

rng = np.random.default_rng(3)
weather = rng.normal(size=(20, 12, 4))
rain = np.exp(0.5 * weather[..., 0] + 0.4 * rng.normal(size=(20, 12)))
rain[8, [3, 10]] = -9999.0


class Regressor:
    def __init__(self):
        self.coef, self.velocity = np.zeros(4), np.zeros(4)

    def partial_fit(self, x, millimetres):
        target = special.boxcox(millimetres, 0.25)
        residual = x @ self.coef - target
        self.velocity *= 0.8
        self.velocity -= 0.03 * x.T @ residual / len(x)
        self.coef += self.velocity
        return np.mean(residual**2)


def main():
    model = Regressor()
    fit = model.partial_fit
    if "--guarded" in sys.argv:
        from nanguard.backends.numpy import Guard

        fit = Guard().protect(fit, [model.coef, model.velocity])
    for x, y in zip(weather, rain):
        loss = fit(x, y)
    arrays = [model.coef]
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))


if __name__ == "__main__":
    main()
