"""The package has no import cycle, also where an import is for types only or inside a function."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for each in node.names:
                whole = f"{node.module}.{each.name}"
                yield whole if whole in MODULES else node.module


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("nanguard/**/*.py")
}


def test_no_module_imports_itself_through_others():
    imports = {name: MODULES.keys() & set(imported_by(path)) for name, path in MODULES.items()}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(MODULES)
