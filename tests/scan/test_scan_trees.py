"""What counts as a tree, how its leaves are named, and what `scan` and `check` say of it."""

import array
import collections
import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from scan_reference import INF, NAN, assert_figures

import nanguard
from nanguard.core import frameworks, tree

BAD = np.array([NAN])
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Layer:
    w: object
    unset: object = dataclasses.field(init=False)


class Foreign:
    shape, dtype = (1,), "float32"


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return BAD


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (BAD, ""),
        (NAN, ""),
        ({"enc": [{"w": BAD}]}, "enc.0.w"),
        ({"": {"": BAD}}, "."),
        ((None, Pair(1, Layer(BAD))), "1.right.w"),
        (collections.OrderedDict({3: collections.deque([BAD])}), "3.0"),
        (collections.UserDict(a=collections.UserList([BAD])), "a.0"),
        (SimpleNamespace(loss=INF), "loss"),
        ({"a": BAD}.values(), "0"),
        ({"raw": array.array("f", [NAN])}, "raw"),
        ({"z": complex(0, NAN)}, "z"),
    ],
)
def test_a_leaf_is_named_by_its_dotted_path(value, name):
    result = nanguard.scan(value)
    assert result.bad == [name]
    assert name in result
    assert not result[name].finite


def test_totals_and_each_leafs_figures():
    result = nanguard.scan({"a": np.array([3, NAN]), "b": np.float32([-4, -INF]), "c": np.zeros(2)})
    assert_figures(result, (1, 0, 1, 4, 5))
    assert result.items() == [("a", (1, 0, 0, 3, 3)), ("b", (0, 0, 1, 4, 4)), ("c", (0,) * 5)]
    assert repr(result).endswith("absmax=4, norm=5, bad=['a', 'b'])")
    with pytest.raises(KeyError, match="nope"):
        result["nope"]
    with pytest.raises(TypeError, match="not iterable"):
        list(result)


def test_integers_and_other_objects_are_passed_over():
    others = [7, True, "text", b"bytes", None, object(), len, np, np.float32, np.dtype("f4"), 1e9]
    others += [np.arange(100), np.array(["a"]), np.array([True]), np.datetime64("NaT", "s")]
    result = nanguard.scan({"w": np.array([3.0, 4.0]), "others": others})
    assert result.items() == [("w", (0, 0, 0, 4, 5))]
    assert_figures(nanguard.scan({}), (0, 0, 0, 0, 0))


def test_leaves_and_arrays_list_what_they_promise():
    value = {"x": np.ones(1), "y": np.arange(2), "rate": 0.1, "step": 3, "odd": Foreign()}
    assert [name for name, _ in tree.leaves(value, strict=False)] == ["x", "rate"]
    assert [name for name, _ in tree.arrays(value, strict=False)] == ["x", "y", "rate"]


def test_leaves_with_one_name_do_not_hide_each_other():
    assert nanguard.scan({"1": BAD, 1: np.ones(1)})["1"].nan == 1


@pytest.mark.parametrize(
    "leaf", [Foreign(), Convertible(), np.array([NAN], object), np.zeros(1, [("x", "f4")])]
)
def test_an_unsupported_array_is_an_error_that_names_it(leaf):
    with pytest.raises(TypeError, match=r"cannot scan 'batch\.0': .*supported"):
        nanguard.scan({"batch": [leaf]})


def test_a_model_of_an_unknown_class_is_not_called_finite():
    class Model:
        def __init__(self):
            self.layers = [{"w": BAD}]

    with pytest.raises(TypeError, match=r"vars\(model\)"):
        nanguard.scan(Model())
    assert nanguard.scan(vars(Model())).bad == ["layers.0.w"]


def test_a_cycle_is_an_error_and_a_shared_branch_is_not():
    branch = {"w": BAD}
    assert nanguard.scan([branch, branch]).nan == 2
    branch["self"] = [branch]
    with pytest.raises(ValueError, match=r"cyclic: 'self\.0'"):
        nanguard.scan(branch)


def test_depth_is_limited_with_a_short_message():
    deep = BAD
    for _ in range(tree.MAX_DEPTH):
        deep = [deep]
    assert nanguard.scan(deep).nan == 1
    with pytest.raises(ValueError, match="nested more than 500 deep") as caught:
        nanguard.scan([deep])
    assert len(str(caught.value)) < 200


def test_only_an_iterator_at_the_root_is_used_up():
    assert nanguard.scan(each for each in [BAD]).bad == ["0"]
    assert nanguard.scan(iter({"w": BAD}.items())).bad == ["w"]
    assert len(list(nanguard.check(iter([np.ones(1)] * 3)))) == 3
    batches = iter([BAD])
    nanguard.scan({"data": batches})
    assert next(batches) is BAD


def test_check_returns_the_tree_or_names_the_leaves():
    good = {"w": np.ones(2)}
    assert nanguard.check(good) is good
    with pytest.raises(nanguard.NonFiniteError, match=r"^the value has 1 NaN$"):
        nanguard.check(NAN)
    with pytest.raises(nanguard.NonFiniteError) as caught:
        nanguard.check({**good, "a\x1b": np.array([NAN, INF, INF]), "b": [BAD] * 20})
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert message.startswith(r"21 of 22 leaves are not finite: a\x1b has 1 NaN, 2 +inf; b.0 has")
    assert message.endswith("and 11 more")


def test_a_missing_framework_names_its_extra(tmp_path, monkeypatch):
    with pytest.raises(ImportError, match=r'pip install "\.\[torch\]"'):
        frameworks.require("no_such_framework.nn", "torch")
    (tmp_path / "half_installed.py").write_text("import its_own_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"^No module named 'its_own_dependency'"):
        frameworks.require("half_installed", "torch")
