"""Writes the operations that the recorder intercepts into one trace."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from nanguard.backends.torch._explain.ops.call import OpCall, measurable, operands_in, tensors_in
from nanguard.backends.torch._explain.ops.fused import record_steps, updates_statistics
from nanguard.backends.torch._explain.ops.marks import DeviceReader
from nanguard.backends.torch._explain.ops.memory import Kernel, through_storage, window_of
from nanguard.backends.torch._explain.ops.operands import Operands
from nanguard.backends.torch._explain.ops.place import Locator, Names, Place, follows_gradients
from nanguard.backends.torch._explain.ops.specs import DRAWN, Effect, Spec, axes_of, spec_of
from nanguard.backends.torch._explain.ops.stack import in_optimizer, read_stack
from nanguard.backends.torch._internals import tracing as internals
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.trace import Finding, Record, Trace, Value

Finish = Callable[[Any], None]

# Done in place, these lose an operand that the explanation quotes, so it is copied first.
_QUOTED = vocabulary.ELEMENTWISE - {"add", "sub", "neg", "cast", "where", "elementwise"}
_MOST_INDICES = 2**16
_SAFE_DIVISOR = 0.01  # 1 divided by it is finite in every dtype


class Tape:
    def __init__(self, names: Names) -> None:
        self.trace = Trace("torch", DeviceReader())
        self.operands = Operands(self.trace, names)
        self.locator = Locator(self.trace, names, self.operands.read)
        self.differentiable = False  # whether autograd has been at work
        self._memory = self.operands.memory
        self.troubled = False  # whether a loss or a gradient has been bad
        self._updating = False  # whether the operation last located was an optimizer's

    def begin(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType | None
    ) -> Finish | None:
        """OpCall before the operation runs, and give its result to what this returns."""
        spec = spec_of(func)
        if spec.effect is Effect.NONE:
            is_item = spec.key == "local_scalar_dense"
            return functools.partial(self.operands.extract, args[0]) if is_item else None
        if spec.key == "detach" and internals.receiver(internals.running_node()) is None:
            return None
        # Reading the stack takes longer than most of an optimizer's operations.
        goes_on = self._updating and in_optimizer(caller) and not torch.is_grad_enabled()
        if goes_on and spec.effect is Effect.COMPUTE and self._is_plain(args):
            return self._begin_plain_update(spec, _bind(func, spec, args, kwargs), caller)
        stack = read_stack(caller, self.locator.outer)
        place = self.locator.locate(stack)
        self._updating = place.phase == "update"
        if spec.effect in (Effect.UNKNOWN, Effect.LITERAL):
            custom = None if stack.checkpoint else stack.function
            kernel = self.locator.kernel(custom, place) if custom else None
            # A collective also overwrites its arguments, some time later.
            overwritten = args if func.namespace != "aten" else ()
            return functools.partial(self._arrive, spec, kernel, overwritten)
        arguments = _bind(func, spec, args, kwargs)
        if self._updating and self._is_plain(args):
            return self._begin_plain_update(spec, arguments, caller)
        if spec.effect is Effect.VIEW:
            return self._begin_view(func, spec, arguments, place)
        if spec.on_lists:
            calls = [self._call(func, spec, each, place) for each in _by_element(arguments)]
            return functools.partial(self._finish_all, calls)
        if spec.selects and self._fetches_data(spec, arguments):
            return None
        return functools.partial(self._finish, self._call(func, spec, arguments, place))

    def as_target(self, tensor: torch.Tensor) -> Value | None:
        """What a tensor holds now, for one that has to be finite."""
        value = self._memory.read(tensor)
        if value.dtype is None:
            return None
        if value.stats[:3] != measure(tensor)[:3]:  # written unseen, as through NumPy
            value = self._memory.restart(tensor)
        self.troubled |= value.marks is not None
        return value

    def as_one(
        self,
        name: str,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        caller: FrameType | None,
        forward: Record | None,
    ) -> Record:
        """Records what ran unseen. With `forward`, it is that operation's derivative."""
        values = [*map(self.operands.read, inputs), *(forward.outputs if forward else ())]
        place = Place("backward", None, forward.module if forward else None)
        if forward is None:
            place = self.locator.locate(read_stack(caller, self.locator.outer))
        where: dict[str, Any] = {"phase": place.phase, "site": place.site, "module": place.module}
        operands = [None] * len(values)
        record = self.trace.record(
            "other", values, operands, outputs, name=name, forward=forward, **where
        )
        for tensor, value in zip(outputs, record.outputs, strict=True):
            self._memory.write(tensor, value)
        return record

    def target(self, role: Role, tensor: torch.Tensor) -> None:
        if (value := self.as_target(tensor)) is not None:
            self.trace.target(role, value)

    def result(self, result: Any) -> None:
        """Marks a result that has left PyTorch, as a Python float or a NumPy array."""
        value = self.operands.extracted(result)
        self._mark(Role.LOSS, value or self.trace.record("other", [], [], [result]).outputs[0])

    def _mark(self, role: Role, value: Value) -> None:
        self.troubled |= value.marks is not None
        self.trace.target(role, value)

    def _is_plain(self, args: tuple[Any, ...]) -> bool:
        return not self.troubled and _is_wide(args)

    def _begin_plain_update(
        self, spec: Spec, arguments: dict[str, Any], caller: FrameType | None
    ) -> Finish | None:
        """An optimizer's operations are half of all, so only the weights that they write count."""
        written = [each for each in _written(spec, arguments) if self._memory.has_seen(each)]
        if not written:
            return None
        earlier = [self._memory.read(each) for each in written]

        def finish(_: Any) -> None:
            for tensor, before in zip(written, earlier, strict=True):
                if self._memory.restart(tensor).stats[:3] != before.stats[:3]:
                    site = read_stack(caller, self.locator.outer).site
                    record = self.trace.record(
                        "other", [], [], [tensor], name=spec.name, phase="update", site=site
                    )
                    record.finding = Finding("optimizer", f"{spec.name} gives NaN or Inf")
                    record.outputs[0].learned = self.troubled = True
                    self._memory.write(tensor, record.outputs[0])

        return finish

    def _call(self, func: Any, spec: Spec, arguments: dict[str, Any], place: Place) -> OpCall:
        names, operands, inputs = [], [], []
        # Under `torch.func` only the wrappers, which are not seen here, require gradients.
        tracked = self.locator.made_node
        for name in spec.reads:
            for operand in operands_in(arguments.get(name)):
                names.append(name)
                inputs.append(self.operands.read(operand))
                tracked = tracked or getattr(operand, "requires_grad", False)
                if name in spec.writes and spec.op in vocabulary.ELEMENTWISE:
                    quoted = spec.op in _QUOTED and not _stays_finite(spec, arguments, inputs[-1])
                    operand = operand.detach().clone() if quoted else None
                operands.append(operand)
        tracked = tracked and torch.is_grad_enabled()
        if place.phase == "forward" and not (tracked or place.module) and follows_gradients(inputs):
            place = place._replace(phase="update")  # clipping, or a hand-written update
        return OpCall(self.trace, func, spec, arguments, place, names, operands, inputs, tracked)

    def _fetches_data(self, spec: Spec, arguments: dict[str, Any]) -> bool:
        """Whether this cuts a batch from a data set, as a boolean mask never does."""
        tensors = tensors_in([arguments.get(name) for name in spec.reads])
        sources = tensors if spec.key == "stack" else tensors[:1]
        masked = any(each.dtype is torch.bool for each in tensors[len(sources) :])
        return not masked and all(map(self.operands.is_data_set, sources))

    def _begin_view(
        self, func: Any, spec: Spec, arguments: dict[str, Any], place: Place
    ) -> Finish | None:
        source = arguments[spec.reads[0]]
        if not isinstance(source, torch.Tensor):
            return None
        if spec.key == "detach":
            if place.delivers:
                self._mark(Role.GRADIENT, self._memory.read(source))
            return None
        if self._memory.is_unfinished(source, spec.op == "move") or (
            spec.selects and self._fetches_data(spec, arguments)
        ):
            return None
        call, window = self._call(func, spec, arguments, place), window_of(source)

        def finish(result: Any) -> None:
            outputs = tensors_in(result)
            op = spec.op if outputs and outputs[0].dtype is source.dtype else "other"
            remap = None
            if op == "move":
                remap = through_storage([window], [window_of(each) for each in outputs])
            axes = axes_of(spec, arguments, len(call.inputs[0].shape))
            record = call.record(op, call.inputs[:1], [source], outputs, axes=axes, remap=remap)
            for tensor, value in zip(outputs, record.outputs, strict=True):
                self._memory.show(tensor, value)
            self._link(call, record, [])

        return finish

    def _finish_all(self, calls: list[OpCall], results: Any) -> None:
        for index, call in enumerate(calls):
            self._finish(call, results[index] if isinstance(results, list) else None)

    def _finish(self, call: OpCall, result: Any) -> None:
        spec, arguments = call.spec, call.arguments
        written = _written(spec, arguments)
        fresh = [each for each in tensors_in(result) if not any(each is old for old in written)]
        outputs = fresh + written
        record = record_steps(call, outputs) or _record(call, outputs)
        for index, (tensor, value) in enumerate(zip(outputs, record.outputs, strict=False)):
            self._memory.write(tensor, value, fresh=index < len(fresh))
        if spec.op == "normalize" and updates_statistics(call):
            self._record_statistics(call)
        if call.place.delivers and record.outputs:
            self._mark(Role.GRADIENT, record.outputs[0])
        self._link(call, record, written)

    def _record_statistics(self, call: OpCall) -> None:
        for name in ("running_mean", "running_var"):
            buffer, inputs = call.arguments[name], [call.inputs[0], call.value(name)]
            record = call.record("normalize", inputs, [None, None], [buffer])
            self._memory.write(buffer, record.outputs[0])

    def _link(self, call: OpCall, record: Record, written: list[torch.Tensor]) -> None:
        if call.tracked and record.outputs and record.outputs[0].dtype:
            self.differentiable = True
            self.locator.claim(record, rebases=any(map(internals.is_view, written)))

    def _arrive(self, spec: Spec, kernel: Kernel | None, overwritten: Any, result: Any) -> None:
        """Notes tensors whose contents come from outside."""
        for tensor in tensors_in([overwritten, result]):
            self._memory.forget(tensor)
            if kernel is not None and spec.key not in DRAWN and window_of(tensor):
                self._memory.expect(tensor, kernel)
            elif spec.effect is Effect.LITERAL and not tensor.dim():
                self._memory.write(tensor, self.trace.leaf(measurable(tensor), "constant"))


def _bind(func: Any, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return spec.bind(args if internals.schema_of(func) else (args,), kwargs)


def _record(call: OpCall, outputs: list[torch.Tensor]) -> Record:
    spec, inputs = call.spec, call.inputs
    op = spec.op
    if not inputs:
        op = "constant"
    elif op == "cast" and _is_copy(inputs[0], call.operands[0], outputs[0]):
        op = "reshape"
    axes = axes_of(spec, call.arguments, len(inputs[0].shape)) if inputs else None
    remap = call.rerun() if op in ("gather", "move") and _worth_following(call) else None
    return call.record(op, inputs, call.operands, outputs, axes=axes, remap=remap)


def _stays_finite(spec: Spec, arguments: dict[str, Any], target: Value) -> bool:
    """Whether this is a harmless division by a number, as of each dropout mask."""
    divisor = arguments.get("other")
    if spec.key != "div" or type(divisor) is not float or target.marks is not None:
        return False
    return target.stats.absmax <= 1.0 and _SAFE_DIVISOR <= divisor <= 1.0


def _worth_following(call: OpCall) -> bool:
    """Bad elements must be followed; rows too, where keeping the indices costs little."""
    pairs = zip(call.inputs, call.operands, strict=True)
    indices = [it for value, it in pairs if value.dtype is None and isinstance(it, torch.Tensor)]
    if not any(value.marks for value in call.inputs):
        count = sum(math.prod(value.shape) for value in call.inputs if value.dtype is None)
        if call.place.phase != "forward" or count > _MOST_INDICES:
            return False
    return call.trace.reader.may_copy(sum(each.nbytes for each in indices if not each.is_cpu))


def _is_copy(value: Value, source: Any, result: torch.Tensor) -> bool:
    return getattr(source, "dtype", None) is result.dtype and value.shape == result.shape


def _is_wide(args: tuple[Any, ...]) -> bool:
    """In 16 bits an update can fail in many ways, which are worth telling apart."""
    return all(each.itemsize > 2 or each.dtype is torch.bool for each in tensors_in(args))


def _written(spec: Spec, arguments: dict[str, Any]) -> list[torch.Tensor]:
    return [each for name in spec.writes for each in tensors_in(arguments.get(name))]


def _by_element(arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The separate calls that an operator on lists of tensors stands for."""
    count = next(len(each) for each in arguments.values() if isinstance(each, list | tuple))
    for index in range(count):
        yield {
            name: each[index] if isinstance(each, list | tuple) and len(each) == count else each
            for name, each in arguments.items()
        }
