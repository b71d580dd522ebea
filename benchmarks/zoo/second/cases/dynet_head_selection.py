"""Dependency head selection with a BiLSTM and dropout."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(6)
model = dy.ParameterCollection()
table = model.add_lookup_parameters((15, 6))
encoder = dy.BiRNNBuilder(1, 6, 8, model, dy.LSTMBuilder)
bilinear = model.add_parameters((8, 8))
trainer = dy.AdamTrainer(model)

for _ in range(300):
    dy.renew_cg()
    ids = rng.integers(0, 15, (5, 8))
    states = encoder.transduce([dy.dropout(dy.lookup_batch(table, row.tolist()), 0.1) for row in ids])
    losses = []
    for position, state in enumerate(states):
        projected = bilinear * state
        scores = dy.concatenate([dy.dot_product(other, projected) for other in states])
        scores += dy.inputTensor(np.where(np.arange(5) == position, -np.inf, 0.0))
        gold = (position + 1 + ids[position] % 2) % 5
        losses.append(dy.pickneglogsoftmax_batch(scores, gold.tolist()))
    loss = dy.mean_batches(dy.average(losses))
    loss.backward()
    trainer.update()
arrays = [p.as_array() for p in model.parameters_list() + model.lookup_parameters_list()]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
