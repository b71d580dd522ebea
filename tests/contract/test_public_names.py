"""Whatever is offered must be kept for good, so nothing is public that the reference omits."""

import importlib
import re
from pathlib import Path

import nanguard

REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text(encoding="utf-8")


def public_names(module):
    for name in module.__all__:
        yield name
        for base in getattr(getattr(module, name), "__mro__", ()):
            if base.__module__.startswith("nanguard"):
                members = {**vars(base), **vars(base).get("__annotations__", {})}
                yield from (each for each in members if not each.startswith("_"))


def unlisted(names):
    """A name counts as listed where the reference has it as code in a table."""
    rows = [line for line in REFERENCE.splitlines() if line.startswith("|")]
    code = " ".join(re.findall(r"`([^`]+)`", "\n".join(rows)))
    return set(names) - set(re.findall(r"\w+", code))


def test_the_package():
    assert unlisted(public_names(nanguard)) == set()
    assert dir(nanguard) == sorted(nanguard.__all__)


def test_an_adapter(adapter):
    module = importlib.import_module(f"nanguard.backends.{adapter}")
    assert {"Guard", "Policy", "clip_by_global_norm"} <= set(module.__all__)
    assert unlisted(public_names(module)) == set()
    assert [name for name in vars(module.Guard()) if not name.startswith("_")] == []
    files = (each.name for each in Path(module.__file__).parent.iterdir())
    assert [name for name in files if not name.startswith("_")] == []
