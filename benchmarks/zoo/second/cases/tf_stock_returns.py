"""An LSTM over daily returns, fed by a PyDataset."""
import hashlib

import keras
import numpy as np

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
prices = 50 + rng.normal(size=(108, 7, 1)).cumsum(1)
prices[64, 2] = 0
with np.errstate(divide="ignore"):
    returns = (np.diff(prices, axis=1) / prices[:, :-1]).astype("float32")


class Windows(keras.utils.PyDataset):
    def __len__(self):
        return len(returns) // 6

    def __getitem__(self, index):
        window = returns[6 * index : 6 * index + 6]
        return window[:, :-1], (window[:, -1] > 0).astype("float32")


model = keras.Sequential([keras.Input((5, 1)), keras.layers.LSTM(6), keras.layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.Adam(clipvalue=1.0), "binary_crossentropy")
model.fit(Windows(), shuffle=False, verbose=0)
arrays = model.get_weights()
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
