"""Attention pooling over review tokens, as a Keras layer."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)
tokens = rng.integers(1, 40, (144, 9)) * (np.arange(9) < rng.integers(3, 10, (144, 1)))
tokens[61] = 0
stars = tokens[:, 0] % 3


class AttentionPool(keras.layers.Layer):
    def build(self, shape):
        self.query = self.add_weight(shape=(shape[-1],), initializer="random_normal")

    def call(self, vectors, ids):
        scores = tf.einsum("btd,d->bt", vectors, self.query)
        scores = tf.where(ids > 0, scores, float("-inf"))
        weights = tf.nn.softmax(scores)
        return tf.einsum("bt,btd->bd", weights, vectors)


ids = keras.Input((9,), dtype="int32")
pooled = AttentionPool()(keras.layers.Embedding(40, 8)(ids), ids)
model = keras.Model(ids, keras.layers.Dense(3)(pooled))
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(tokens, stars, batch_size=8, shuffle=False, verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
