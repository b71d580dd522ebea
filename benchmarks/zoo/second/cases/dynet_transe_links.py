"""TransE embeddings of a knowledge graph, with autobatching."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32, autobatch=1)
import dynet as dy

rng = np.random.default_rng(2)
heads, relations = rng.integers(0, 20, (20, 5)), rng.integers(1, 4, (20, 5))
tails = (heads + relations) % 20
tails[11, 3], relations[11, 3] = heads[11, 3], 0


class TransE:
    def __init__(self, model):
        self.entity, self.relation = model.add_lookup_parameters((20, 6)), model.add_lookup_parameters((4, 6))
        self.relation.init_row(0, [0.0] * 6)  # "same as"

    def distance(self, head, relation, tail):
        gap = self.entity[head] + self.relation[relation] - self.entity[tail]
        return dy.sqrt(dy.squared_norm(gap))

    def loss(self, head, relation, tail):
        return dy.rectify(self.distance(head, relation, tail) - self.distance(head, relation, (tail + 7) % 20) + 3.0)


model = dy.ParameterCollection()
scorer, trainer = TransE(model), dy.AdagradTrainer(model, 0.05)
try:
    for batch in np.stack([heads, relations, tails], -1).tolist():
        dy.renew_cg()
        loss = dy.esum([scorer.loss(*triple) for triple in batch])
        loss.value()
        loss.backward()
        trainer.update()
finally:
    arrays = [p.as_array() for p in model.lookup_parameters_list()]
    print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
    print("weights finite:", all(np.isfinite(a).all() for a in arrays))
