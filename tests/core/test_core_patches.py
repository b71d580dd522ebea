"""The mechanism behind every adapter's table of patches."""

import gc
import sys
import threading
import traceback
import types

import pytest

from nanguard.guard.replay import sandbox
from nanguard.guard.replay.effects import StepEffects
from nanguard.patching import patches
from nanguard.patching.patches import Moment, Patch, table

SOURCE = """
class Base:
    def twice(self, x): return 2 * x
    @staticmethod
    def one(): return 1
class Child(Base): pass
def divide(x): return 1 / x
quotient = divide
"""


class Holder:
    pass


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    return module


def adding(amount, target, **options):
    def hook(original, *args):
        return original(*args) + amount

    moment = Moment("a test asks")
    table(Patch(target, hook, moment, "", lambda: None, **options))
    return moment


@pytest.mark.parametrize("target", ["Base.twice", "Child.twice", "Base.one"])
def test_methods_are_put_back_as_they_were(library, target):
    before = [dict(vars(each)) for each in (library.Base, library.Child)]
    with adding(10, f"library:{target}").applied():
        assert library.Child().twice(1) + library.Child().one() == 13
    assert [dict(vars(each)) for each in (library.Base, library.Child)] == before


def test_aliases_follow(library):
    original = library.divide
    with adding(10, "library:divide", aliases=("library",)).applied():
        assert library.quotient(1) == 11
    assert library.divide is library.quotient is original


def test_patches_on_one_target_come_off_in_any_order(library):
    original, lower, upper = library.divide, Holder(), Holder()
    adding(10, "library:divide").apply(lower)
    adding(100, "library:divide").apply(upper)
    patches.release(lower)
    assert library.divide(1) == 101
    patches.release(upper)
    assert library.divide is original


def test_a_strangers_wrapper_on_top_stays_and_ours_goes_quiet(library):
    with adding(10, "library:divide").applied():
        ours = library.divide
        library.divide = lambda x: -ours(x)
    assert library.divide(1) == -1


def test_a_patch_stays_while_any_holder_needs_it(library):
    moment, first, second = adding(10, "library:divide"), Holder(), Holder()
    moment.apply(first)
    moment.apply(second)
    patches.release(first)
    assert library.divide(1) == 11
    del second
    gc.collect()
    patches.remove_unheld()
    assert library.divide(1) == 1


def test_a_patch_waits_for_its_module(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    with adding(10, "late_library:divide").applied():
        assert "late_library" not in sys.modules
        import late_library

        assert late_library.divide(1) == 11
    assert sys.modules.pop("late_library").divide(1) == 1


def test_a_missing_target_is_an_error_each_time_unless_optional(library):
    moment = adding(1, "library:absent")
    for _ in range(2):
        with pytest.raises(AttributeError, match="absent"):
            moment.apply(Holder())
    with adding(1, "library:absent", optional=True).applied():
        assert not hasattr(library, "absent")


def test_a_probe_tells_whether_the_target_is_reached(library):
    def fires(probe):
        return Patch("library:divide", print, Moment(""), "", probe).fires()

    assert fires(lambda: library.divide(1)) is True
    assert fires(lambda: library.quotient(1)) is False


@pytest.mark.parametrize(
    ("module", "optional", "expected"),
    [("json.moved", False, False), ("json.moved", True, None), ("no_package.part", False, None)],
)
def test_a_module_that_has_left_its_package_fails_its_probe(module, optional, expected):
    assert Patch(f"{module}:f", print, Moment(""), "", tuple, optional=optional).fires() is expected


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 puts a frame back")
def test_the_librarys_error_has_no_frame_of_ours(library):
    with adding(1, "library:divide").applied(), pytest.raises(ZeroDivisionError) as caught:
        library.divide(0)
    assert [each.name for each in traceback.extract_tb(caught.tb)][1:] == ["hook", "divide"]


def test_the_sandbox_silences_its_own_thread_alone(capsys):
    assert all(each.fires() for each in sandbox.PATCHES)
    stream = sys.stdout
    go = threading.Event()
    other = threading.Thread(target=lambda: go.wait() and print("live"))
    other.start()
    with sandbox.replay_sandbox():
        print("replayed")
        go.set()
        other.join()
    assert (capsys.readouterr().out, sys.stdout) == ("live\n", stream)


def test_a_step_may_name_a_class_of_the_users_own_metaclass():
    class Meta(type):
        def __call__(cls):
            return super().__call__()

    class Layer(metaclass=Meta):
        def build(self):
            pass

    def step(state):
        state.layer = Layer()

    state = Layer()
    with StepEffects(step, [state]).preserved():
        step(state)
    assert vars(state) == {}
