"""From rows of a batch to samples of the data set, and on to a line of the data set's own code."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate

from nanguard.backends.torch._explain.flight.loaders import Fetched
from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.backends.torch._explain.replay.sandbox import keep_attributes
from nanguard.backends.torch._explain.replay.screen import Screen
from nanguard.backends.torch._explain.replay.traced import Input
from nanguard.backends.torch._thread import thread
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.core.scan import scan
from nanguard.core.sites import Site, current_site
from nanguard.core.tree import arrays
from nanguard.diagnosis.diagnose import compose, diagnose
from nanguard.diagnosis.fixes import fix_for
from nanguard.diagnosis.limits import Abandoned, current_limit
from nanguard.diagnosis.trace import Finding, Record, Trace, Value
from nanguard.guard.replay.effects import StepEffects
from nanguard.guard.replay.explain import explain_in
from nanguard.guard.replay.sandbox import RandomState, generators_below, replay_sandbox

_MOST_LISTED = 64
_REORDERING = frozenset({"index", "index_select", "flip", "roll"})


def with_samples(
    diagnosis: Diagnosis, trace: Trace, inputs: Sequence[Input], culprit: Input | None
) -> Diagnosis:
    """`culprit` is the input that held the NaN, if one did."""
    tagged = [each for each in ([culprit] if culprit else inputs) if each.tag is not None]
    batches = {each.tag.fetched for each in tagged if each.tag}
    if len(batches) != 1 or diagnosis.cause in ("bad-parameter", "divergence", "optimizer"):
        return diagnosis
    (fetched,) = batches
    dataset, indices = fetched.dataset(), _integers(fetched.indices)
    if dataset is None or not indices:
        return diagnosis
    found = None
    with contextlib.suppress(Abandoned, Exception):  # The data set's own code may do anything.
        if culprit is not None:
            found = _bad_samples(fetched, indices, culprit.value)
            if found:
                diagnosis = _with_rows_of(diagnosis, culprit.value, len(indices))
                diagnosis = _blame_data_set(diagnosis, dataset, found[0])
        else:
            values = [each.value for each in tagged if each.value is not None]
            found = _samples_of_rows(diagnosis, fetched, indices, trace, values)
    if found:
        samples = sorted({_in_whole(dataset, each) for each in found})
        return replace(diagnosis, samples=samples)
    whole = [_in_whole(dataset, each) for each in indices]
    more = f" and {len(whole) - _MOST_LISTED} more" if len(whole) > _MOST_LISTED else ""
    listed = f"the batch held samples {', '.join(map(str, whole[:_MOST_LISTED]))}{more}"
    return replace(diagnosis, detail="; ".join(filter(None, (diagnosis.detail, listed))))


def _integers(indices: Any) -> list[int] | None:
    with contextlib.suppress(TypeError):
        return [operator.index(indices)]
    with contextlib.suppress(TypeError):
        return [operator.index(each) for each in indices]
    return None


def _in_whole(dataset: Any, index: int) -> int:
    """The index in the data set that `random_split` and its like have cut this one from."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    return index


def _bad_samples(fetched: Fetched, indices: list[int], value: Value | None) -> list[int]:
    if len(indices) == 1:
        return indices
    if value is not None and value.shape[:1] == (len(indices),) and _keeps_order(fetched, indices):
        return [indices[row] for row in _bad_rows(value)]
    dataset = fetched.dataset()
    with _unnoticed(dataset):
        return [each for each in indices if not _is_finite(_fetch(dataset, each))]


def _with_rows_of(diagnosis: Diagnosis, value: Value | None, size: int) -> Diagnosis:
    """Mends rows that the trace has missed, or has counted in something else, such as anchors."""
    if value is None or diagnosis.batch_size in (size, *value.shape[:2]):
        return diagnosis
    diagnosis = replace(diagnosis, rows=None, batch_size=None, fix=fix_for("torch", "bad-input"))
    if value.shape[:1] != (size,):
        return diagnosis
    return replace(diagnosis, rows=_bad_rows(value), batch_size=size)


def _bad_rows(value: Value) -> list[int]:
    return np.flatnonzero(value.kinds().reshape(value.shape[0], -1).any(axis=1)).tolist()


def _samples_of_rows(
    diagnosis: Diagnosis, fetched: Fetched, indices: list[int], trace: Trace, values: list[Value]
) -> list[int] | None:
    size = len(indices)
    if size == 1:
        return indices
    if not diagnosis.rows or diagnosis.batch_size != size:
        return None
    if not any(each.shape[:1] == (size,) for each in values) or _reorders(trace, values, size):
        return None
    return [indices[row] for row in diagnosis.rows] if _keeps_order(fetched, indices) else None


def _reorders(trace: Trace, values: list[Value], size: int) -> bool:
    """Whether the step shuffles or sorts the batch's rows, as mixup and packing do."""
    from_batch = set(values)
    for record in trace.records:
        if record.phase == "forward" and not from_batch.isdisjoint(record.inputs):
            from_batch.update(record.outputs)
            reorders = record.name in _REORDERING and record.inputs[0] in from_batch
            if reorders and _moves_rows(record, size):
                return True
    return False


def _moves_rows(record: Record, size: int) -> bool:
    source, result = record.inputs[0], record.outputs[0]
    if source.shape[:1] != (size,) or result.shape != source.shape:
        return False
    if record.remap is None or source.dtype is None:
        return True
    rows = np.zeros(source.shape) + np.arange(size).reshape(-1, *[1] * (len(source.shape) - 1))
    return not np.array_equal(record.remap([rows, *[None] * (len(record.inputs) - 1)])[0], rows)


def _keeps_order(fetched: Fetched, indices: list[int]) -> bool:
    """A collating function may sort its samples. Given them backwards, it must do the same."""
    if fetched.collate is None or fetched.collate is default_collate:
        return True
    dataset, size = fetched.dataset(), len(indices)
    with _unnoticed(dataset, fetched.collate):
        samples = [_fetch(dataset, each) for each in indices]
        batches = fetched.collate(list(samples)), fetched.collate(samples[::-1])
    first, second = (thread.flight.log.arrays_in(each) for each in batches)
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a.shape[:1] == (size,)]
    telling = [(a.nan_to_num(), b.nan_to_num()) for a, b in pairs]
    telling = [(a, b) for a, b in telling if not torch.equal(a, a.flip(0))]
    return any(torch.equal(a, b.flip(0)) for a, b in telling)


def _blame_data_set(diagnosis: Diagnosis, dataset: Any, index: int) -> Diagnosis:
    """Fetches the sample again, traced, in case the data set's code made the NaN."""
    while isinstance(dataset, Subset):
        dataset, index = dataset.dataset, int(dataset.indices[index])
    events: list[tuple[str, Site | None]] = []
    with _unnoticed(dataset), TorchRecorder() as recorder:
        with np.errstate(
            all="call", under="ignore", call=lambda kind, _: events.append((kind, current_site()))
        ):
            sample = _fetch(dataset, index)
        recorder.target(Role.LOSS, sample)
    trace = recorder.result()
    found = _if_born(diagnose(trace) if trace else None)
    if found is None and events:
        with _unnoticed(dataset):
            found = _if_born(explain_in("numpy", dataset.__getitem__, (index,), {}))
        found = found or _from_warnings(events)
    if found is None:
        return diagnosis
    detail = f"{found.detail}, while the data set prepared the sample"
    rows = {"rows": diagnosis.rows, "batch_size": diagnosis.batch_size}
    return replace(found, phase="input", detail=detail, **rows)  # type: ignore[arg-type]


def _from_warnings(events: list[tuple[str, Site | None]]) -> Diagnosis | None:
    """For NumPy code that the tracer cannot follow to the sample, as through `from_numpy`."""
    if len({site for _, site in events}) > 1 or events[0][1] is None:
        return None
    kind, site = events[0]
    cause = {"overflow": "overflow", "divide by zero": "singularity"}.get(kind, "domain")
    return compose("torch", Finding(cause, f"NumPy met '{kind}' here"), site=site)


def _if_born(found: Diagnosis | None) -> Diagnosis | None:
    known = found and found.file and found.cause not in ("bad-input", "bad-parameter", "unknown")
    return found if found and known else None


def _fetch(dataset: Any, index: int) -> Any:
    current_limit().check()
    return dataset[index]


def _is_finite(sample: Any) -> bool:
    found = [each for _, each in arrays([sample], strict=False)]
    return scan([*found, *thread.flight.log.arrays_in(sample)]).finite


@contextlib.contextmanager
def _unnoticed(dataset: Any, collate: Any = None) -> Iterator[None]:
    """The data set's variables and all random state are as they were afterwards."""
    effects = StepEffects(dataset.__getitem__, [collate])
    generators = generators_below([dataset, collate, *effects.values()], torch.Generator)
    screen = Screen(together=False)  # It may change the tensors that it holds, in place.
    with contextlib.ExitStack() as undo:
        undo.callback(screen.undo)
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        # A file that it opens on first use would be shared by the workers of the next epoch.
        keep_attributes(getattr(dataset, "__dict__", {}), undo, contents=False)
        before = RandomState([torch.default_generator, *generators], effects)
        undo.enter_context(replay_sandbox(before))
        undo.enter_context(screen.applied())
        yield
