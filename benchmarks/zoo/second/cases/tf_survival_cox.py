"""Cox survival model with its own train_step."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(2)
rng = np.random.default_rng(2)
patients = rng.normal(size=(200, 5)).astype("float32")
outcome = np.stack([rng.exponential(np.exp(-patients[:, 0])), rng.random(200) < 0.7], 1).astype("float32")
outcome[120:130, 1] = 0


class Cox(keras.Model):
    def train_step(self, data):
        x, y = data
        time, event = y[:, 0], y[:, 1] > 0
        with tf.GradientTape() as tape:
            risk = self(x, training=True)[:, 0]
            at_risk = tf.where(time[None, :] >= time[:, None], risk[None, :], -np.inf)
            partial = tf.reduce_logsumexp(at_risk, axis=1) - risk
            loss = tf.reduce_mean(tf.boolean_mask(partial, event))
        self.optimizer.apply_gradients(zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights))
        return {"loss": loss}


inputs = keras.Input((5,))
model = Cox(inputs, keras.layers.Dense(1)(keras.layers.Dense(8, "tanh")(inputs)))
model.compile(optimizer=keras.optimizers.Adam(1e-2))
model.fit(patients, outcome, batch_size=10, shuffle=False, verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
