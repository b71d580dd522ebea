"""Several laboratory values predicted from a panel with gaps."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(12)
rng = np.random.default_rng(12)
panel = rng.normal(size=(1280, 6)).astype("float32")
labs = (panel[:, :3] + 0.7 * rng.normal(size=(1280, 3))).astype("float32")
panel[rng.random(panel.shape) < 0.1] = np.nan
labs[rng.random(labs.shape) < 0.3] = np.nan


def observed_error(y_true, y_pred):
    seen = tf.math.is_finite(y_true)
    error = tf.where(seen, tf.where(seen, y_true, 0.0) - y_pred, 0.0)
    return tf.math.divide_no_nan(tf.reduce_sum(error**2, -1), tf.reduce_sum(tf.cast(seen, tf.float32), -1))


model = keras.Sequential([
    keras.Input((6,)),
    keras.layers.Lambda(lambda x: tf.where(tf.math.is_nan(x), 0.0, x)),
    keras.layers.Dense(12, "relu"),
    keras.layers.BatchNormalization(),
    keras.layers.Dense(3),
])
model.compile(keras.optimizers.Adam(3e-3), observed_error, metrics=["mae"])
model.fit(panel, labs, batch_size=32, epochs=8, validation_data=(panel[:32], labs[:32]), verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
