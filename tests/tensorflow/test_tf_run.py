"""What needs a process of its own: the command line, and devices, which are set up once."""

import json
import subprocess
import sys
from pathlib import Path


def test_two_replicas():
    suite = Path(__file__).with_name("two_replicas.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(suite)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-6000:]


def test_trace_explains_steps_that_cannot_be_replayed(run_script, tmp_path):
    done = run_script(
        """
        import keras
        import tensorflow as tf

        weight, data = tf.Variable(1.0), tf.constant([[1.0, 1.0], [1.0, -1.0]])

        def step(x, optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sqrt(weight * x))
            optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

        bare, looped = keras.optimizers.SGD(), keras.optimizers.SGD()
        step(data[1], bare)

        @tf.function
        def train():
            for at in tf.range(2):
                step(data[at], looped)

        train()
        tf.debugging.check_numerics(weight, "weight")
        print(tf.config.functions_run_eagerly())
        """,
        *("--trace", "--out", "out"),
    )
    assert (done.returncode, done.stdout.strip()) == (0, "False"), done.stderr
    log = [json.loads(line) for line in (tmp_path / "out/incidents.jsonl").read_text().splitlines()]
    found = [(each["step"], each["diagnosis"]["line"], each["diagnosis"]["rows"]) for each in log]
    assert found == [(0, 9, [1]), (1, 9, [1])]
