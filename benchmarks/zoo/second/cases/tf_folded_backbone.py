"""Fine-tuning a backbone whose normalisation was folded into its kernel."""
import hashlib

import keras
import numpy as np

keras.utils.set_random_seed(10)
rng = np.random.default_rng(10)
saved_kernel, saved_variance = rng.normal(0, 0.3, (3, 2, 4)), np.array([0.8, 1.1, 0.0, 0.9])
with np.errstate(divide="ignore"):
    folded = saved_kernel / np.sqrt(saved_variance)

model = keras.Sequential([
    keras.Input((10, 2)),
    keras.layers.Conv1D(4, 3, activation="gelu", name="backbone"),
    keras.layers.GlobalAveragePooling1D(),
    keras.layers.Dense(2),
])
model.get_layer("backbone").set_weights([folded, np.zeros(4)])
model.compile(keras.optimizers.SGD(0.01), keras.losses.Huber())
for _ in range(15):
    x = rng.normal(size=(8, 10, 2)).astype("float32")
    loss = model.train_on_batch(x, x.mean(1))
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
