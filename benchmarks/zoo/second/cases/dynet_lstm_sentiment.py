"""LSTM sentiment over word vectors read from a file."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(1)
vectors = rng.normal(size=(18, 4, 5, 6))  # step, word, feature, sentence
labels = (vectors[:, -1, 0] > 0).astype(int)
vectors[9, 1, :, 2] = np.nan
model = dy.ParameterCollection()
lstm = dy.VanillaLSTMBuilder(1, 5, 8, model)
output = model.add_parameters((2, 8))
trainer = dy.AdamTrainer(model, alpha=0.01)

try:
    for sentences, gold in zip(vectors, labels):
        dy.renew_cg()
        words = [dy.inputTensor(word, batched=True) for word in sentences]
        last = lstm.initial_state().transduce(words)[-1]
        loss = dy.mean_batches(dy.pickneglogsoftmax_batch(output * last, gold.tolist()))
        loss.backward()
        trainer.update()
finally:
    arrays = [p.as_array() for p in model.parameters_list()]
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))
