"""A multi-label tagger that builds diagnostics in its training graph."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(7)
model = dy.ParameterCollection()
weight, bias = model.add_parameters((3, 4)), model.add_parameters(3)
trainer = dy.AmsgradTrainer(model, 0.01)
reports = []

for step in range(80):
    dy.renew_cg()
    x = rng.normal(size=(4, rng.integers(12, 25)))
    gold = dy.inputTensor((x[:3] + rng.normal(size=x[:3].shape) > 0).astype(float), batched=True)
    probability = dy.logistic(dy.affine_transform([bias, weight, dy.inputTensor(x, batched=True)]))
    loss = dy.sum_batches(dy.squared_distance(probability, gold))
    reports.append((dy.log(gold).npvalue().max(), dy.cdiv(gold, gold).npvalue().mean()))
    loss.backward()
    trainer.update()
arrays = [weight.as_array(), bias.as_array()]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
