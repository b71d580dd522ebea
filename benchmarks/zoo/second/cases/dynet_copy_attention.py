"""A copy mechanism that attends over the source words."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(4)
STEPS, BATCH, WORDS = 16, 5, 6
sources = rng.normal(size=(STEPS, WORDS, 4, BATCH))
padding = np.where(np.arange(WORDS)[:, None] < rng.integers(3, 7, (STEPS, 1, BATCH)), 0.0, -np.inf)
matches = (np.arange(WORDS)[:, None] == rng.integers(0, 3, (STEPS, 1, BATCH))).astype(float)
matches[7, :, 1] = 0
model = dy.ParameterCollection()
query = model.add_parameters(4)
trainer = dy.RMSPropTrainer(model, 0.005)

try:
    for source, pad, match in zip(sources, padding, matches):
        dy.renew_cg()
        scores = dy.inputTensor(source, batched=True) * query
        attention = dy.softmax(scores + dy.inputTensor(pad, batched=True))
        copied = dy.dot_product(attention, dy.inputTensor(match, batched=True))
        loss = -dy.sum_batches(dy.log(copied)) / BATCH
        loss.scalar_value()
        loss.backward()
        trainer.update()
finally:
    arrays = [query.as_array()]
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))
