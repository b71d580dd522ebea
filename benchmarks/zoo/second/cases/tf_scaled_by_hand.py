"""A custom mixed-precision loop with dynamic loss scaling."""
import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(14)
rng = np.random.default_rng(14)
model = keras.Sequential([
    keras.Input((8,)),
    keras.layers.Dense(16, "relu", dtype="mixed_float16"),
    keras.layers.Dense(4, dtype="mixed_float16"),
])
optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), dynamic_growth_steps=6)
criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@tf.function
def train_step(x, y):
    with tf.GradientTape() as tape:
        loss = criterion(y, tf.cast(model(x), tf.float32))
        scaled = optimizer.scale_loss(loss)
    optimizer.apply_gradients(zip(tape.gradient(scaled, model.trainable_weights), model.trainable_weights))
    return loss


optimizer.build(model.trainable_weights)
for _ in range(90):
    x = rng.normal(size=(24, 8)).astype("float32")
    loss = train_step(x, x[:, :4].argmax(1))
print("final scale", float(optimizer.dynamic_scale.numpy()))
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
