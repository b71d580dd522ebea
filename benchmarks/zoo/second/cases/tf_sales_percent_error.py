"""Sales forecasts on a percentage error that leaves out closed days."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(6)
rng = np.random.default_rng(6)
history = rng.uniform(1, 3, (22, 8, 7)).astype("float32")
sales = history.mean(-1, keepdims=True)
sales[13, [3, 4]] = 0


class Forecaster:
    def __init__(self):
        self.net = keras.Sequential([keras.Input((7,)), keras.layers.Dense(8, "swish"), keras.layers.Dense(1)])
        self.optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(3e-3, 22), use_ema=True)
        self.mean_loss = keras.metrics.Mean()

    @tf.function
    def step(self, x, y):
        with tf.GradientTape() as tape:
            error = tf.abs(self.net(x, training=True) - y)
            relative = error / y
            loss = tf.reduce_mean(tf.where(y > 0, relative, 0.0))
        weights = self.net.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        self.mean_loss.update_state(loss)
        return loss


forecaster = Forecaster()
for x, y in tf.data.Dataset.from_tensor_slices((history, sales)):
    loss = forecaster.step(x, y)
arrays = forecaster.net.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
