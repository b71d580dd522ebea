"""A tagger with an inverse square root schedule that counts from zero."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(11)
rng = np.random.default_rng(11)
x = rng.normal(size=(128, 6)).astype("float32")
y = keras.utils.to_categorical(x[:, :3].argmax(1))


class InverseRoot(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.02 * tf.math.rsqrt(tf.cast(step, tf.float32))

    def get_config(self):
        return {}


model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(10, "relu"), keras.layers.Dense(3, "softmax")])
model.compile(keras.optimizers.Adam(InverseRoot(), beta_2=0.98), "categorical_crossentropy")
model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
