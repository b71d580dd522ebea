import sys

import dynet_config
import pytest

if dynet_config.get() is None:
    dynet_config.set(mem=64, random_seed=1)

import dynet as dy

from nanguard.backends.dynet._explain.lines import lines
from nanguard.backends.dynet._internals import graph
from nanguard.backends.dynet._protect import parameters


@pytest.fixture(autouse=True)
def fresh_graph():
    """One test's NaN must not reach the next through DyNet's memory pool."""
    dy.renew_cg()
    dy.zeros(1 << 18).forward()
    dy.renew_cg()
    other = sys.gettrace()
    sys.settrace(None)
    lines.__init__()
    yield
    lines.cancel()
    sys.settrace(other)


@pytest.fixture(params=["in place", "portable"])
def route(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(parameters, "in_place", lambda: False)
        monkeypatch.setattr(graph, "readable", lambda: False)
    return request.param
