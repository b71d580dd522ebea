"""`nanguard run` patches for good, and devices are set up once: so each gets its own process."""

import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run_pytest(tmp_path, *files):
    paths = [str(HERE / each) for each in files]
    command = [sys.executable, "-m", "nanguard", "run", "--out", str(tmp_path), "-m", "pytest"]
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--show-capture=no"]
    done = subprocess.run([*command, *options, *paths], capture_output=True, text=True, timeout=900)
    assert " passed" in done.stdout and "failed" not in done.stdout, done.stdout + done.stderr
    assert "error" not in done.stdout.splitlines()[-1], done.stdout


def test_unmodified_scripts_and_two_replicas(tmp_path):
    run_pytest(tmp_path, "two_replicas.py", "unmodified.py")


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
