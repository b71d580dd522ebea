"""A pairwise ranker with a hand-written softplus."""
import hashlib

import dynet_config
import numpy as np

dynet_config.set(random_seed=3, mem=32)
import dynet as dy

rng = np.random.default_rng(5)
better, worse = rng.normal(0.3, 0.5, (30, 5)), rng.normal(0, 0.5, (30, 5))
worse[12, 0] = 48000.0


def main():
    model = dy.ParameterCollection()
    weights = model.add_parameters(5, init=0.2)
    trainer = dy.SimpleSGDTrainer(model, 0.03)
    try:
        for good, bad in zip(better, worse):
            dy.renew_cg()
            margin = dy.dot_product(weights, dy.inputTensor(bad) - dy.inputTensor(good))
            odds = dy.exp(margin)
            loss = dy.log(odds + 1)
            loss.forward()
            loss.backward()
            trainer.update()
    finally:
        arrays = [weights.as_array()]
        print("weights digest:", hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()[:16])
        print("weights finite:", all(np.isfinite(a).all() for a in arrays))


if __name__ == "__main__":
    main()
