"""Admissions per ward with the library's log-Poisson loss, compiled by XLA."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(4)
rng = np.random.default_rng(4)
wards = rng.normal(size=(20, 12, 5)).astype("float32")
log_population = rng.uniform(0.5, 1.5, (20, 12)).astype("float32")
admissions = rng.poisson(np.exp(log_population - 1)).astype("float32")
log_population[11, 2] = 4200.0
net = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
optimizer = keras.optimizers.AdamW(5e-3, global_clipnorm=1.0)


@tf.function(jit_compile=True)
def train_step(x, offset, counts):
    with tf.GradientTape() as tape:
        log_rate = net(x)[:, 0] + offset
        loss = tf.reduce_mean(tf.nn.log_poisson_loss(counts, log_rate))
    optimizer.apply(tape.gradient(loss, net.trainable_variables), net.trainable_variables)
    return loss


for batch in zip(wards, log_population, admissions):
    loss = train_step(*batch)
arrays = net.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
