"""`nanguard.explain`: traces one call with the recorder of its framework."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

from nanguard.core.frameworks import framework_of
from nanguard.core.incident import Diagnosis
from nanguard.core.sites import is_user_file
from nanguard.core.tree import arrays
from nanguard.diagnosis.diagnose import diagnose
from nanguard.guard.replay.reachable import ReachableNames
from nanguard.patching.tracebacks import hide_own_frames

_PACKAGES = {
    **dict.fromkeys(("jax", "optax", "flax", "equinox"), "jax"),
    **dict.fromkeys(("dynet", "_dynet"), "dynet"),
    "torch": "torch",
    **dict.fromkeys(("tensorflow", "tf_keras"), "tensorflow"),
}


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Diagnosis | None:
    """Runs `fn` traced. If its result, or a gradient that it computes, is non-finite, says why.

    Returns None otherwise. `fn` really runs, once, with all its effects.
    """
    if not callable(fn):
        raise TypeError(f"explain needs a function to run, not {type(fn).__name__}")
    framework = next((each for each in _clues(fn, (args, kwargs)) if each != "numpy"), "numpy")
    return explain_in(framework, fn, args, kwargs)


def explain_in(
    framework: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Diagnosis | None:
    recorder = importlib.import_module(f"nanguard.backends.{framework}._explain.call")
    try:
        trace = recorder.trace_call(fn, args, kwargs)
    except BaseException as error:
        hide_own_frames(error, fn)
        raise
    if trace is None:
        raise RuntimeError("the tracer failed; the warning above says why")
    return diagnose(trace)


def _clues(fn: Callable[..., Any], arguments: Any) -> Iterator[str]:
    """Frameworks, surest first. NumPy batches are fed to all of them, so the code counts too."""
    with contextlib.suppress(TypeError, ValueError):
        yield from filter(None, (framework_of(array) for _, array in arrays(arguments)))
    seen: set[CodeType] = set()
    pending = [fn, *arguments[0], *arguments[1].values()]
    for each in pending:  # grows, so that helpers come after their callers
        framework = _framework_behind(each)
        if framework is not None:
            yield framework
        if isinstance(each, functools.partial):
            pending += [each.func, *each.args]
        elif inspect.ismethod(each):
            pending += [each.__self__, each.__func__]
        elif inspect.isfunction(each) and each.__code__ not in seen:
            seen.add(each.__code__)
            if is_user_file(each.__code__.co_filename) or hasattr(each, "__wrapped__"):
                pending += ReachableNames(each).values()


def _framework_behind(thing: Any) -> str | None:
    module = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "")
    package = str(module).partition(".")[0]
    if package == "keras":
        return sys.modules["keras"].backend.backend()
    return _PACKAGES.get(package) or framework_of(thing)
