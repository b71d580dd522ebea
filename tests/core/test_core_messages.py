"""nanguard is heard, and brief."""

import logging

import numpy as np
import pytest

from nanguard import Diagnosis
from nanguard.backends.numpy import Guard
from nanguard.core.measurements import Measurements
from nanguard.core.sites import site_among
from nanguard.guard.base import supervisor_of
from nanguard.reporting.console import logger, say


@pytest.mark.parametrize(
    ("name", "value"),
    [("disabled", True), ("level", 99), ("handlers", [logging.NullHandler()]), ("handlers", [])],
)
def test_no_logging_set_up_mutes_install_or_doubles_it(installed, monkeypatch, capsys, name, value):
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "_cache", {})
    monkeypatch.setattr(logger, name, value)
    say("one\ntwo")
    assert capsys.readouterr().err == "\nnanguard: one\ntwo\n"


def test_a_guard_of_the_users_own_can_be_muted(monkeypatch, capsys):
    monkeypatch.setattr(logger, "disabled", True)
    say("one\ntwo")
    assert capsys.readouterr().err == ""


def test_a_spike_that_changes_nothing_gets_one_line(messages):
    step = Guard().protect(lambda loss: loss, np.ones(2))
    for loss in [1.0] * 70 + [100.0]:
        step(loss)
    (message,) = messages()
    assert message.startswith("nanguard: step 70 is a spike, and was applied: loss is 100")
    assert "\n" not in message


def test_a_notice_counts_for_nothing_and_is_given_once_between_updates(messages):
    guard = Guard()
    for _ in range(2):
        supervisor_of(guard).notice("the metric is not finite", Measurements(float("nan")))
    assert [(each.step, each.action) for each in guard.incidents] == [(0, "warn")]
    assert messages()[0].startswith("nanguard: the metric is not finite")
    assert (guard.skipped, guard.state_dict()["optimizers"]) == (False, [])


def test_the_line_inside_a_package_is_named_beside_the_users_own():
    packages = "/env/lib/site-packages"
    frames = [(f"{packages}/torch/nn.py", 1, "f"), (f"{packages}/lib/a.py", 4, "g")]
    site = site_among([*frames, (f"{packages}/lib/b.py", 5, "fit"), ("/home/train.py", 9, "main")])
    assert (site.file, site.line, site.inside.line) == ("/home/train.py", 9, 4)
    assert str(Diagnosis(origin=f"{packages}/lib/a.py:4")) == "  inside  lib/a.py:4"


@pytest.mark.parametrize(
    ("use", "place"),
    [(lambda x: x, "NaN in column 2 before"), (lambda x: x[[7, 1]], "NaN in row 7, column 2 ")],
)
def test_the_place_in_a_bad_table_is_named(use, place):
    guard, table, weights = Guard(), np.ones((9, 6)), np.ones(6)
    table[7, 2] = np.nan
    guard.protect(lambda x: (use(x) @ weights).mean(), weights)(table)
    assert place in guard.incidents[0].diagnosis.detail
