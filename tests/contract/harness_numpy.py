import harness
import numpy as np

from nanguard.backends.numpy import Guard, clip_by_global_norm


class NumpyRun(harness.Run):
    Guard = Guard
    framework = "numpy"

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        self.lr = lr
        shapes = {"w": (harness.FEATURES, 1), "b": (1,)}
        self.params = params = {name: np.zeros(shapes[name], np.float32) for name in shapes}
        params["w"] += 0.1
        if optimizer == "adam":
            params["count"] = 0
            for moment in "mv":
                params[moment] = {name: np.zeros(shapes[name], np.float32) for name in shapes}

        def step(x, y, scale, shift, root):
            error = x @ params["w"] + params["b"] - y
            size = np.sqrt(root * (params["w"] ** 2).sum())
            loss = scale * (error**2).mean() + shift + 1e-3 * size
            slope = 2 * scale * error / len(x)
            grads = {"w": x.T @ slope + 1e-3 * root * params["w"] / size, "b": slope.sum(axis=0)}
            if optimizer == "adam":
                params["count"] += 1
                grads = {name: self._adam(name, grad) for name, grad in grads.items()}
            for name, grad in grads.items():
                params[name] -= self.lr * grad
            if watch or guard is None:
                return loss
            guard.observe(loss)
            return None

        self._step = step if guard is None else guard.protect(step, params)

    def _adam(self, name, grad):
        count, m, v = (self.params[key] for key in ("count", "m", "v"))
        m[name] = 0.9 * m[name] + 0.1 * grad
        v[name] = 0.999 * v[name] + 0.001 * grad**2
        return m[name] / (1 - 0.9**count) / (np.sqrt(v[name] / (1 - 0.999**count)) + 1e-8)

    def step(self, batch):
        with np.errstate(all="ignore"):
            self._step(*batch)

    def weights(self):
        return [self.params[name].copy() for name in "wb"]

    def state(self):
        moments = [each.copy() for key in "mv" for each in self.params.get(key, {}).values()]
        return [*self.weights(), *moments, np.array(self.params.get("count", 0))]

    def set_lr(self, lr):
        self.lr = lr

    def set_w(self, w):
        self.params["w"][...] = w


class NumpyProbe(harness.Probe):
    Guard = Guard
    has_epsilon = has_loss_scale = False

    def __init__(self, guard, *, max_norm=None):
        self.guard, self.w = guard, np.zeros(3, np.float32)

        def update(gradient):
            self.w -= clip_by_global_norm(gradient, max_norm)[0] if max_norm else gradient

        self._update = guard.protect(update, self.w)

    def step(self, gradient, observe=()):
        self.w[:] = 0
        for loss in observe:
            self.guard.observe(loss)
        self._update(np.float32(gradient))
        return self.w.copy()


RUNS = {"in-place": NumpyRun}
PROBES = {"in-place": NumpyProbe}
clip = clip_by_global_norm
