"""A BiLSTM tagger with a 50,000 x 100 lookup table, one sentence to an update."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator

import dynet_config
import numpy as np

import nanguard
from benchmarks.timing import Row, medians

dynet_config.set(mem=1024, random_seed=1)

import dynet as dy  # noqa: E402

from nanguard.backends.dynet import Guard  # noqa: E402
from nanguard.backends.dynet._explain.lines import lines  # noqa: E402

WORDS, WIDTH, HIDDEN, TAGS, LENGTH = 50_000, 100, 100, 45, 25
# Lines are followed in some steps and weights verified in others: a sample must hold all kinds.
STEPS_PER_SAMPLE = 100


def tagger(guard: Guard | None = None, watch: bool = False) -> Callable[[], None]:
    rng = np.random.default_rng(0)
    sentences = itertools.cycle(rng.integers(WORDS, size=(200, LENGTH)).tolist())
    model = dy.ParameterCollection()
    table = model.add_lookup_parameters((WORDS, WIDTH))
    encoder = dy.BiRNNBuilder(1, WIDTH, 2 * HIDDEN, model, dy.LSTMBuilder)
    w, b = model.add_parameters((TAGS, 2 * HIDDEN)), model.add_parameters(TAGS)
    trainer, renew_cg = dy.AdamTrainer(model), dy.renew_cg
    if guard is not None:
        trainer = guard.protect(trainer, model)

    def step(words: list[int]) -> None:
        renew_cg()
        states = encoder.transduce([table[word] for word in words])
        losses = []
        for state, word in zip(states, words, strict=True):
            scores = dy.affine_transform([b, w, state])
            losses.append(dy.pickneglogsoftmax(scores, word % TAGS))
        loss = dy.esum(losses)
        loss.value()
        loss.backward()
        trainer.update()

    train = guard.watch(step) if guard is not None and watch else step

    def steps() -> None:
        lines._credited_at = time.process_time()  # the others' time buys no following of lines
        for _ in range(STEPS_PER_SAMPLE):
            train(next(sentences))
        renew_cg()
        lines.cancel()  # or the next contender would be followed too

    return steps


def run() -> Iterator[Row]:
    contenders = {
        "unguarded": tagger(),
        "guarded": tagger(Guard()),
        "guarded and watched": tagger(Guard(), watch=True),
    }
    nanguard.install()
    contenders["under nanguard run"] = tagger()
    lines.cancel()
    try:
        seconds = medians(contenders, min_rounds=15, warmup=1)
    finally:
        nanguard.uninstall()
    plain = seconds.pop("unguarded") / STEPS_PER_SAMPLE
    for name, taken in seconds.items():
        work = f"DyNet BiLSTM tagger step, {name}"
        yield Row(work, "unguarded", taken / STEPS_PER_SAMPLE, plain, target=1.10)
