"""Whatever a script imports first, the guard is in place when that import returns."""

import pytest

FIRST_IMPORTS = {
    "optax": "optax",
    "tf_keras": "tf_keras",
    "nanguard.backends.tensorflow": "tensorflow",
    "nanguard.integrations.keras": "keras",
    "nanguard.integrations.transformers": "transformers.trainer",
}


@pytest.mark.slow
@pytest.mark.parametrize(("first", "patched"), FIRST_IMPORTS.items())
def test_a_module_that_imports_its_framework_may_come_first(run_script, first, patched):
    done = run_script(
        f"""
        import {first}
        from nanguard.patching import patches

        print(*(each.module for each in patches.applied()))
        """
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert patched in done.stdout.split()
