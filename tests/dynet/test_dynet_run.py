"""Unmodified scripts under `nanguard run`."""

import json
import subprocess
import sys

import pytest

from nanguard.backends.dynet._internals.library import clipping_hangs

HEALTHY = """
    import sys
    {setup}
    import numpy as np
    model = dy.ParameterCollection()
    trainer = dy.AdamTrainer(m=model, alpha=0.05)
    trainer.set_clip_threshold({clip})
    table, lstm = model.add_lookup_parameters((9, 4)), dy.LSTMBuilder(1, 4, 4, model)
    for step in range(8):
        dy.renew_cg()
        states = lstm.initial_state().transduce([dy.dropout(table[w], 0.3) for w in (step, 8, 2)])
        loss = dy.esum([-dy.log_softmax(each, [0, 2])[0] for each in states])
        loss.backward()
        trainer.update()
    print(loss.value().hex(), table.as_array().tobytes().hex(), model.get_weight_decay())
    print(sys.argv[1:], type(trainer), isinstance(trainer, dy.Trainer), trainer.whoami())
"""
FLAGS = ["--dynet-seed", "4", "--dynet-mem", "32", "--dynet-autobatch", "1", "--own"]
SETUPS = {
    "flags": "import dynet as dy",
    "config": "import dynet_config; dynet_config.set(mem=32, random_seed=3, weight_decay=0.01); "
    "import dynet as dy",
    "params": "import _dynet as dy; p = dy.DynetParams(); p.from_args(); p.init()",
}


def incidents(folder):
    return [json.loads(line) for line in (folder / "out/incidents.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_healthy_script_keeps_its_settings_and_its_bits(run_script, tmp_path, setup):
    guarded = run_script(
        HEALTHY.format(setup=SETUPS[setup], clip=0 if clipping_hangs() else 1), arguments=FLAGS
    )
    command = [sys.executable, "train.py", *FLAGS]
    plain = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (guarded.returncode, guarded.stdout) == (0, plain.stdout)
    assert guarded.stderr.startswith(plain.stderr)
    assert "nanguard" not in guarded.stderr


STYLES = """
    from dynet import *
    import nanguard.backends.dynet

    class Decaying(MomentumSGDTrainer):
        def __init__(self, model):
            self.calls = 0
        def update(self):
            self.calls += 1
            super().update()

    def fresh(kind):
        model = Model()
        return model, model.add_parameters((1, 1), init=1.0), kind(model)

    model, w, trainer = fresh(Decaying)
    for x in (1, -1, 1):
        renew_cg()
        log(w * scalarInput(x)).backward()  # subclass
        trainer.update()
    assert trainer.calls == 3

    model, w, trainer = fresh(AdamTrainer)
    for batch in ([1, 2, 3], [1, 0, 3], [1, 2, 3]):
        for x in batch:
            renew_cg()
            sqrt(w * scalarInput(x)).backward()  # accumulation
        trainer.update()

    model, w, trainer = fresh(SimpleSGDTrainer)
    renew_cg()
    given = scalarInput(0)
    loss = square(exp(w * given))
    loss = loss + acos(given)  # one graph
    for x in (0.1, 2, 0.1, 0.1):
        given.set(x)
        loss.value()
        loss.backward()
        trainer.update()

    model, w, trainer = fresh(AdagradTrainer)
    guard = nanguard.backends.dynet.Guard()
    trainer = guard.protect(trainer, model)
    for x in (1, 1e3, 1):
        renew_cg()
        exp(w * scalarInput(x)).backward()  # own guard
        trainer.update()
    assert len(guard.incidents) == 1

    import gc
    for _ in range(20):
        model, w, trainer = fresh(SimpleSGDTrainer)
        trainer.update()
        gc.collect()
    assert len(trainer.nanguard_supervisor.trackers) <= 2
"""


@pytest.mark.parametrize("options", [(), ("--trace",)])
def test_each_style_of_loop_is_guarded_once_and_explained(run_script, tmp_path, options):
    done = run_script(STYLES, "--out", "out", *options, arguments=["--dynet-mem", "32"])
    assert done.returncode == 0, done.stderr
    found = [(each["step"], each["diagnosis"]) for each in incidents(tmp_path)]
    assert [(step, d["cause"], d["source"].split("# ")[1]) for step, d in found] == [
        (1, "domain", "subclass"),
        (1, "singularity", "accumulation"),
        (1, "domain", "one graph"),
        (1, "overflow", "own guard"),
    ]
