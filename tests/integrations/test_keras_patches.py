"""The integration's patches fire, come as late as they can, and come off again."""

import subprocess
import sys

from nanguard.integrations.keras._patches import PATCHES

SCRIPT = """
import keras
from keras.src.saving import saving_lib

def members():
    owners = keras.Model, keras.callbacks.CallbackList, keras.optimizers.Optimizer, saving_lib
    return [{k: v for k, v in vars(each).items() if callable(v)} for each in owners]

before = members()

import nanguard
from nanguard.patching import patches

nanguard.install()
nanguard.uninstall()
assert patches.applied() == [] and members() == before

from nanguard.integrations.keras import GuardCallback

loading, before = patches.applied(), members()
assert {each.target.rpartition("load_")[2] for each in loading} == {"weights", "model"}
callback = GuardCallback()
nanguard.install()
assert keras.Model.train_on_batch.__wrapped__
nanguard.uninstall()
assert members()[0]["save"] is not before[0]["save"]
del callback
nanguard.uninstall()
assert patches.applied() == loading and members() == before
"""


def test_every_probe_fires():
    assert [each.target for each in PATCHES if not each.fires()] == []
    assert all(each.reason.endswith(".") for each in PATCHES)


def test_importing_patches_only_loading_and_uninstall_leaves_nothing_else():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
