import argparse
import json

import pytest
from checkpoint_savers import SAVERS

from nanguard.cli import scan as command


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(format, poisoned)`: a checkpoint that the format's own framework wrote, made once."""
    made = {}

    def get(name, poisoned):
        if (name, poisoned) not in made:
            made[name, poisoned] = SAVERS[name](tmp_path_factory.mktemp(name), poisoned)
        return made[name, poisoned]

    return get


@pytest.fixture
def scan_text(capsys):
    """Run `nanguard scan`, and return its exit status and output."""

    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.configure(parser)
        capsys.readouterr()
        status = command.execute(parser.parse_args(map(str, arguments)))
        return status, capsys.readouterr().out

    return run


@pytest.fixture
def scan_json(scan_text):
    def run(*paths):
        status, text = scan_text("--json", *paths)
        return status, json.loads(text)

    return run


@pytest.fixture
def scan_one(scan_json):
    """The exit status and the record of a single checkpoint."""

    def run(path):
        status, result = scan_json(path)
        (record,) = result["checkpoints"]
        return status, record

    return run
