"""`nanguard.explain` on generated models: the planted fault is blamed, and the masks never are."""

import runpy
import zlib

import numpy as np
import pytest
from planting import FAULTS, Fault, plant

import nanguard

pytestmark = pytest.mark.explains


def explain_planted(adapter, fault, seed, folder):
    planted = plant(adapter, fault, np.random.default_rng(zlib.crc32(seed.encode())))
    if planted is None:
        return None, None
    path = folder / f"{seed.replace('-', '_')}.py"
    path.write_text(planted.source)
    return planted, nanguard.explain(runpy.run_path(str(path))["step"])


@pytest.mark.parametrize("model", "ab")
def test_planted_faults_are_blamed(adapter, model, tmp_path):
    wrong, tried = {}, 0
    for name, fault in FAULTS.items():
        planted, found = explain_planted(adapter, fault, f"{name}-{model}", tmp_path)
        if planted is None:
            continue
        tried += 1
        # Bad input is named where it is first used, one line above the planted one.
        expected = (fault.cause, planted.line - (fault.cause == "bad-input"), planted.rows)
        if found is None or (found.cause, found.line, found.rows) != expected or not found.fix:
            wrong[name] = f"expected {expected}, got\n{found}"
    assert tried >= 15
    assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())


@pytest.mark.parametrize("model", "abc")
def test_harmless_masks_are_not_blamed(adapter, model, tmp_path):
    planted, found = explain_planted(adapter, Fault("sqrt(u)", 0.3, ""), model, tmp_path)
    assert "+ mask" in planted.source
    assert found is None
