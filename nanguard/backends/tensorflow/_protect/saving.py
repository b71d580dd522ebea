"""Writes the last good weights of a run that the guard has stopped."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from nanguard.guard.interfaces import SavedWeights


def save_model(stem: Path, model: Any) -> SavedWeights:
    if hasattr(model, "save_weights"):
        path = stem.with_name(f"{stem.name}.weights.h5")
        model.save_weights(str(path))
        return SavedWeights(path, f"model.load_weights({str(path)!r})")
    tf.train.Checkpoint(model=model).write(str(stem))
    return SavedWeights(stem, f"tf.train.Checkpoint(model=model).read({str(stem)!r})")


def save_variables(stem: Path, weights: Sequence[Any], buffers: Sequence[Any]) -> SavedWeights:
    """Where the model is not known."""
    tf.train.Checkpoint(weights=list(weights), buffers=list(buffers)).write(str(stem))
    load = f"tf.train.Checkpoint(weights=list(variables)).read({str(stem)!r}).expect_partial()"
    return SavedWeights(stem, f"{load}, with the variables in the order of their gradients")


def save_by_name(stem: Path, variables: Sequence[Any], values: Sequence[Any]) -> SavedWeights:
    """As a v1 `Saver` would, but from a graph of its own: the script's may be finalized."""
    names = [each.op.name for each in variables]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(each.dtype.base_dtype) for each in variables]
        save = tf.raw_ops.SaveV2(
            prefix=str(stem), tensor_names=names, shape_and_slices=[""] * len(names), tensors=inputs
        )
        session.run(save, dict(zip(inputs, values, strict=True)))
    saved = f"dict(tf.train.list_variables({str(stem)!r}))"
    chosen = f"[v for v in tf.compat.v1.global_variables() if v.op.name in {saved}]"
    return SavedWeights(stem, f"tf.compat.v1.train.Saver({chosen}).restore(session, {str(stem)!r})")
