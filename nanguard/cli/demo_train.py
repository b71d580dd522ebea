"""The demo's training script: a softmax classifier, and one sample in the wrong unit."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nanguard.backends.numpy import Guard

STEPS, BATCH, FEATURES, CLASSES = 60, 16, 8, 3


def make_step(weights: np.ndarray) -> Callable[[np.ndarray, np.ndarray], float]:
    def train_step(inputs: np.ndarray, labels: np.ndarray) -> float:
        scores = np.exp(inputs @ weights)
        probs = scores / scores.sum(axis=1, keepdims=True)
        targets = np.eye(CLASSES, dtype=np.float32)[labels]
        weights[:] -= 0.5 * inputs.T @ (probs - targets) / BATCH
        return float(-np.log((probs * targets).sum(axis=1)).mean())

    return train_step


def train(label: str, guard: Guard | None) -> bool:
    features = np.random.default_rng(0).normal(size=(STEPS, BATCH, FEATURES)).astype(np.float32)
    labels = features[..., :CLASSES].argmax(axis=-1)
    features[24, 4] *= 1000
    weights = np.zeros((FEATURES, CLASSES), np.float32)
    params = {"weights": weights}
    step = make_step(weights) if guard is None else guard.protect(make_step(weights), params)
    with np.errstate(all="ignore"):
        losses = [step(*batch) for batch in zip(features, labels, strict=True)]
    finite = bool(np.isfinite(weights).all())
    outcome = "finite" if finite else "NaN"
    print(f"{label}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, weights are {outcome}", flush=True)
    return finite


def main(out: str | None) -> bool:
    train("without nanguard", None)
    return train("with nanguard", Guard(out=out))
