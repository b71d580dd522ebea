"""Building energy use, trained on a root mean squared log error."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
rng = np.random.default_rng(1)
weather = rng.normal(size=(160, 6)).astype("float32")
usage = np.exp(1 + 0.5 * weather[:, :1])
usage[78] = -3.5


class RootLogError(keras.losses.Loss):
    def call(self, y_true, y_pred):
        wanted = tf.math.log1p(y_true)
        got = tf.math.log1p(y_pred)
        return tf.sqrt(tf.reduce_mean(tf.square(wanted - got)))


model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(12, "elu"), keras.layers.Dense(1, "softplus")])
model.compile(keras.optimizers.RMSprop(5e-3), RootLogError())
model.fit(tf.data.Dataset.from_tensor_slices((weather, usage)).batch(8), shuffle=False, verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
