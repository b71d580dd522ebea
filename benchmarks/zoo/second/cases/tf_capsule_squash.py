"""Capsule layer whose squashed lengths are class scores, in a tf.Module."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

tf.random.set_seed(5)
rng = np.random.default_rng(5)
images = rng.random((16, 6, 12)).astype("float32")
images[8, 0] = 0
digits = rng.integers(0, 3, (16, 6))


class Capsules(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(tf.random.normal((12, 3, 4), stddev=0.3))

    def __call__(self, x):
        pose = tf.tensordot(x, self.kernel, 1)
        length = tf.reduce_sum(pose * pose, axis=-1) ** 0.5
        return length / (1 + length)


def margin_loss(activity, labels):
    present = tf.one_hot(labels, 3)
    per_class = present * tf.nn.relu(0.9 - activity) ** 2 + 0.5 * (1 - present) * tf.nn.relu(activity - 0.1) ** 2
    return tf.reduce_mean(tf.reduce_sum(per_class, 1))


model, optimizer = Capsules(), keras.optimizers.SGD(0.05, momentum=0.9)
for x, y in zip(images, digits):
    with tf.GradientTape() as tape:
        loss = margin_loss(model(x), y)
    grads = tape.gradient(loss, model.trainable_variables)
    optimizer.apply_gradients(zip(grads, model.trainable_variables))
arrays = [model.kernel.numpy()]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
