"""Parameters' values and gradients in place, and two fields of a trainer."""

from __future__ import annotations

import array
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import _dynet
import numpy as np

from nanguard.backends.dynet._internals import library
from nanguard.backends.dynet._internals.library import FIRST_FIELD, WORD, Tensor, expect, function

_HANDLE = _dynet.Expression.__basicsize__  # a parameter is an expression, then its C++ handle
_TENSOR = ctypes.sizeof(Tensor)
# In a parameter's storage: the vtable, a std::string of one of three sizes, a padded Dim.
_VALUES_CANDIDATES = tuple(WORD + string + 40 for string in (8, 32, 24))
_UPDATE_COUNT = 24  # in a trainer
_TRAINER_WORDS = 26


class _Layout(NamedTuple):
    values: int  # in a parameter's storage; the gradient follows
    collection: int  # in a trainer


class Storage:
    """One parameter or lookup table. `values` and `gradient` are flat views."""

    def __init__(self, parameter: Any, values_offset: int | None = None) -> None:
        self.parameter = parameter  # keeps the memory alive
        self.address = library.word_at(id(parameter) + _HANDLE)
        start = self.address + (values_offset or layout().values)
        size = math.prod(parameter.shape())
        self.values = library.floats_at(Tensor.from_address(start).data, size)
        self.gradient = library.floats_at(Tensor.from_address(start + _TENSOR).data, size)
        sparse = isinstance(parameter, _dynet.LookupParameters)
        handle = "15LookupParameter" if sparse else "9Parameter"
        storage = "22LookupParameterStorage" if sparse else "16ParameterStorage"
        self._decay = function(f"_ZNK5dynet{handle}20current_weight_decayEv", ctypes.c_float)
        self._clear = function(f"_ZN5dynet{storage}5clearEv")
        self._measure = function(f"_ZNK5dynet{storage}16g_squared_l2normEPf", None, 2)

    def clear_gradient(self) -> None:
        self._clear(self.address)

    def decay(self) -> float:
        """What weight decay has shrunk the weights by; `values` do not include it."""
        return self._decay(id(self.parameter) + _HANDLE)


def norm_reader(storages: Sequence[Storage]) -> Callable[[], list[float]]:
    """DyNet's own gradient norms: they read only the rows in use, and overflow as float32 does."""
    squares = array.array("f", [0.0] * len(storages))
    start = squares.buffer_info()[0]
    calls = [(each._measure, each.address, start + 4 * at) for at, each in enumerate(storages)]

    def read() -> list[float]:
        for measure, address, result in calls:
            measure(address, result)
        return list(map(math.sqrt, squares))

    return read


def trains(trainer: Any, model: Any) -> bool:
    """Whether the trainer was made for this collection."""
    own = library.word_at(_trainer_address(trainer) + layout().collection)
    contents = function("_ZN5dynet19ParameterCollection11get_storageEv", ctypes.c_void_p)
    return contents(own) == contents(id(model) + FIRST_FIELD)


def forget_update_count(trainer: Any) -> None:
    """`restart()` keeps the count, so Adam would go on without its bias correction."""
    layout()
    ctypes.c_float.from_address(_trainer_address(trainer) + _UPDATE_COUNT).value = 0.0


def _trainer_address(trainer: Any) -> int:
    return library.word_at(id(trainer) + FIRST_FIELD)


@functools.cache
def layout() -> _Layout:
    """Tests all of the above on a scratch model, drawing no random numbers and making no nodes."""
    model = _dynet.ParameterCollection()
    model.set_weight_decay(0.0)
    parameters = model.add_parameters(4, init=1.5), model.add_lookup_parameters((2, 2), init=1.5)
    offsets = [
        offset
        for offset in _VALUES_CANDIDATES
        if all(_holds_values(each, offset) for each in parameters)
    ]
    expect(len(offsets) == 1, "a parameter's tensor")
    for parameter in parameters:
        _test_storage(Storage(parameter, offsets[0]))
    found = _Layout(offsets[0], _test_trainer(model))
    for parameter in parameters:
        parameter.zero()  # After a cg_revert, DyNet hands this memory out again as if cleared.
    return found


def _holds_values(parameter: Any, offset: int) -> bool:
    try:
        (address,) = library.peek_words(id(parameter) + _HANDLE)
        expect("ParameterStorage" in library.class_name(*library.peek_words(address)), "storage")
        values, gradient = (
            Tensor.from_buffer_copy(library.peek(address + offset + each, _TENSOR))
            for each in (0, _TENSOR)
        )
        return (
            library.peek(values.data or 0, 16) == struct.pack("4f", *[1.5] * 4)
            and library.peek(gradient.data or 0, 16) == bytes(16)
            and bytes(values.dim)[:4] == bytes(gradient.dim)[:4]
        )
    except library.LayoutError:
        return False


def _test_storage(storage: Storage) -> None:
    storage.gradient[:] = 2.0
    expect((storage.parameter.grad_as_array() == 2.0).all(), "a gradient")
    expect(storage.decay() == 1.0, "the weight decay")
    if isinstance(storage.parameter, _dynet.Parameters):
        expect(norm_reader([storage])() == [4.0], "a gradient's norm")
        storage.clear_gradient()
        expect(not np.any(storage.parameter.grad_as_array()), "a cleared gradient")
    storage.gradient[:] = 0.0


def _test_trainer(model: Any) -> int:
    trainer = plain_sgd(model)
    (address,) = library.peek_words(id(trainer) + FIRST_FIELD)
    counts: list[float] = []
    for _ in range(2):
        trainer.update()
        counts += struct.unpack("f", library.peek(address + _UPDATE_COUNT, 4))
    expect(counts == [1.0, 2.0], "a trainer's count of updates")
    words = library.peek_words(address, _TRAINER_WORDS)
    expect(id(model) + FIRST_FIELD in words, "a trainer's collection")
    return words.index(id(model) + FIRST_FIELD) * WORD


def plain_sgd(model: Any) -> Any:
    """One that checks nothing, of DyNet's own class even where `nanguard run` replaced that."""
    kinds = _dynet.Trainer.__subclasses__()
    trainer = next(kind for kind in kinds if kind.__name__ == "SimpleSGDTrainer")(model, 0.0)
    trainer.set_clip_threshold(0)
    return trainer
