"""Q-learning with invalid moves and a target network, compiled by XLA."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(13)
rng = np.random.default_rng(13)
online, target = (keras.Sequential([keras.Input((5,)), keras.layers.Dense(12, "relu"), keras.layers.Dense(4)]) for _ in range(2))
optimizer = keras.optimizers.Adam(2e-3, clipnorm=10.0)


@tf.function(jit_compile=True)
def learn(state, move, reward, following, valid):
    best = tf.reduce_max(target(following) + tf.math.log(valid), axis=1)
    wanted = reward + tf.where(tf.reduce_any(valid > 0, 1), 0.5 * best, 0.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.gather(online(state), move, batch_dims=1) - wanted))
    optimizer.apply_gradients(zip(tape.gradient(loss, online.trainable_weights), online.trainable_weights))
    return loss


for step in range(300):
    state, following = rng.normal(size=(2, 48, 5)).astype("float32")
    reward, valid = rng.normal(state[:, 0]).astype("float32"), (rng.random((48, 4)) < 0.4).astype("float32")
    loss = learn(state, rng.integers(0, 4, 48), reward, following, valid)
    if step % 50 == 0:
        target.set_weights(online.get_weights())
arrays = online.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
