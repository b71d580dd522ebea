"""Players that tell the tracer what the log knows: names, the batch, and what has to be finite."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._explain import names
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.loaders import Tag
from nanguard.backends.torch._explain.replay.plan import Plan, Setting
from nanguard.backends.torch._explain.replay.player import Player
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.replay.log import Entry, Outside, Result
from nanguard.guard.replay.sandbox import ReplayEnd

UNSEEN = "a tensor from code that the flight recorder did not see"


class Input(NamedTuple):
    outside: Outside
    tag: Tag | None
    value: Value | None  # for a part of the batch


class StepPlayer(Player):
    """`variables` and `arguments` name real tensors by id. The latter are a watched step's."""

    def __init__(
        self,
        plan: Plan,
        setting: Setting,
        variables: Mapping[int, str],
        arguments: Mapping[int, str],
    ) -> None:
        super().__init__(plan, setting)
        self.inputs: dict[str, Input] = {}
        self.data: dict[int, torch.Tensor] = {}  # as it was where it met the model
        self.first_nan: Value | None = None  # among the results of modules and their like
        self._variables, self._arguments = variables, arguments
        self._named: dict[int, str] = {}

    def trace(self) -> Trace | None:
        trace = self.recorder.result() if self.recorder else None
        if trace is not None:
            trace.inexact = trace.inexact or self.doubt
        return trace

    def meet(self, outside: Outside, tensor: torch.Tensor) -> None:
        real, recorder = outside.array(), self.recorder
        if recorder is None:
            return
        tag = self.setting.flight.batches.tag_of(real)
        if tag is None and outside not in self.unseen and not isinstance(real, torch.nn.Parameter):
            with recorder.own_work():
                tag = _tag_of_equal(real, list(self.setting.flight.batches.tags.values()))
        name = self._variables.get(id(real)) or self._arguments.get(id(real), "")
        name = name or (names.at_path("batch", tag.path) if tag else "")
        name = UNSEEN if outside in self.unseen and tag is None else name
        if not name and outside in self.plan.lost_writes:
            name = "the input"
        # Weights may be arguments too: in a container, or as tensors that are trained.
        is_batch = (tag or id(real) in self._arguments) and not outside.facts.tracked
        value = recorder.declare(tensor, name) if is_batch and tensor.dim() else None
        recorder.name(tensor, name, "state" if outside in self.plan.state else "input")
        self.inputs[name] = Input(outside, tag, value)
        self._named[id(tensor)] = name

    def after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        if self.recorder is None:
            return
        given = self.setting.flight.log.arrays_in([args, kwargs])
        meets_model = entry.kind & kinds.OPAQUE or any(each.requires_grad for each in given)
        for each in given if meets_model and entry.kind != kinds.BACKWARD else ():
            if each.dim() and not each.requires_grad and len(self.data) < 16:
                self.data.setdefault(id(each), each)
        if entry.kind & kinds.OPAQUE and self.first_nan is None:
            with self.recorder.own_work():
                values = map(self.recorder.value_of, self.setting.flight.log.arrays_in(result))
                self.first_nan = next((it for it in values if it and it.stats.nan), None)
        # The trace begins with a batch that is cut from a data set.
        source = self._named.get(id(args[0])) if args else None
        if isinstance(result, torch.Tensor) and not entry.kind & kinds.WRITES:
            part = f"the batch from {source}" if source and source != UNSEEN else source
            self.recorder.name(result, self._results_named.get(entry) or part or "")
            if not (given or entry.kind & kinds.OPAQUE) and result.dim() > 1:
                self.recorder.forget(result)  # made from nothing, as a batch may be

    def failed(self, entry: Entry, args: Any, kwargs: Any, error: Exception) -> bool:
        """A hook may refuse a second backward pass. A bad loss is explained without one."""
        if entry.kind != kinds.BACKWARD or self.recorder is None or self.setting.together:
            return False
        return any(value.marks is not None for _, value in self.recorder.trace.targets)

    @functools.cached_property
    def _results_named(self) -> dict[Entry, str]:
        found = (self.plan.origin(it) for each in self.plan.entries for it in each.references())
        results = (each for each in found if isinstance(each, Result))
        return {each.entry: self._variables.get(id(each.array()), "") for each in results}


class ValuePlayer(StepPlayer):
    """Its goal reads a loss or a metric, or computes one."""

    def after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        super().after(entry, args, kwargs, result)
        if self.recorder is not None and entry in self.plan.goals:
            self.recorder.target(
                Role.LOSS, args[0] if entry.kind & kinds.READS else _scalars(self, result)
            )


class FirstBadScalar(Player):
    """Finds the batch that spoiled a sum over many, without the cost of tracing them all."""

    found: Entry | None = None

    def after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        if not all(measure(each).finite for each in _scalars(self, result)):
            self.found = entry
            raise ReplayEnd


class CheckPlayer(StepPlayer):
    """Its goals are a call that raised, or the reads by which the script chose to give up.

    `in_error` picks the suspects from the frames of that error, when it comes again.
    """

    in_error: Callable[[Exception], list[torch.Tensor]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.suspects: list[Value] = []
        self._behind: dict[Entry, list[Value]] = {}  # the bad values that a flag or count is about

    def after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        super().after(entry, args, kwargs, result)
        results = self.setting.flight.log.arrays_in(result)
        is_flag = not any(map(_is_inexact, results)) and not entry.kind & kinds.OPAQUE
        if is_flag and entry.kind != kinds.BACKWARD:
            self._behind[entry] = self._about(entry, args, kwargs)
            self.suspects += self._behind[entry] if entry in self.plan.goals else []

    def failed(self, entry: Entry, args: Any, kwargs: Any, error: Exception) -> bool:
        if entry not in self.plan.goals:
            return False
        self.suspects += self._bad(self.in_error(error))
        if not (self.suspects or entry.kind & kinds.OPAQUE):
            self.suspects += self._about(entry, args, kwargs)
        return True

    def _about(self, entry: Entry, args: Any, kwargs: Any) -> list[Value]:
        earlier = (self.plan.origin(each) for each in entry.references())
        makers = [each.entry for each in earlier if isinstance(each, Result)]
        inherited = [value for maker in makers for value in self._behind.get(maker, ())]
        given = self._bad(self.setting.flight.log.arrays_in([args, kwargs]))
        return list(dict.fromkeys(given + inherited))

    def _bad(self, tensors: list[torch.Tensor]) -> list[Value]:
        assert self.recorder is not None
        with self.recorder.own_work():
            values = [self.recorder.value_of(each) for each in tensors if _is_inexact(each)]
            return [each for each in values if each is not None and each.marks is not None]
        return []


def _tag_of_equal(tensor: torch.Tensor, tags: list[Tag]) -> Tag | None:
    """For a batch that came a way which the log does not see, as through `Variable` or NumPy."""
    if not _is_dense(tensor) or tensor.numel() < 2:
        return None
    loaded = [(tag, it) for tag in tags if (it := tag.tensor()) is not None and _is_dense(it)]
    alike = [(tag, each) for tag, each in loaded if each.shape == tensor.shape]
    if not alike or (tensor == tensor.flatten()[0]).all():
        return None  # Constants are equal by chance.
    equal = [tag for tag, each in alike if torch.allclose(each.to(tensor), tensor, 0, 0, True)]
    return equal[0] if len({each.fetched for each in equal}) == 1 else None


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return plain and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def _scalars(player: Player, result: Any) -> list[torch.Tensor]:
    tensors = player.setting.flight.log.arrays_in(result)
    return [each for each in tensors if each.numel() == 1 and _is_inexact(each)]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
