"""Log-normal phone durations from a GRU."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(3)
phones = rng.integers(0, 12, (22, 3, 6))
durations = np.exp(rng.normal(0.1 * phones[:, 1], 0.5))
durations[13, 4] = -0.02
model = dy.ParameterCollection()
table = model.add_lookup_parameters((12, 4))
gru = dy.GRUBuilder(1, 4, 6, model)
readout = model.add_parameters((1, 6))
trainer = dy.MomentumSGDTrainer(model, 0.02)
trainer.set_clip_threshold(-1)


def train(context, seconds):
    dy.renew_cg()
    state = gru.initial_state()
    for ids in context:
        state = state.add_input(dy.lookup_batch(table, ids.tolist()))
    observed = dy.log(dy.inputTensor(seconds[None], batched=True))
    loss = dy.mean_batches(dy.squared_distance(readout * state.output(), observed))
    loss.backward()
    trainer.update()
    return loss


for context, seconds in zip(phones, durations):
    train(context, seconds)
arrays = [p.as_array() for p in model.parameters_list() + model.lookup_parameters_list()]
print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
print("weights finite:", all(np.isfinite(a).all() for a in arrays))
