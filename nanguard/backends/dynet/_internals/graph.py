"""The live computation graph: its nodes, their values and gradients, and its memory pool."""

from __future__ import annotations

import ctypes
import functools
import gc
import itertools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import _dynet
import numpy as np

from nanguard.backends.dynet._internals import library
from nanguard.backends.dynet._internals.library import (
    FIRST_FIELD,
    MEMORY,
    WORD,
    Tensor,
    expect,
    function,
    peek_words,
    word_at,
)

# Words of a graph. The first two bound its vector of nodes.
_BEGIN, _END, _ENGINE = 0, 1, 6
# An execution engine, plain or autobatching: see `_Engine`.
_ENGINE_FIELDS, _ITS_GRAPH = struct.Struct("24xI4xQ16xQQ8xI"), 16
# A node: vtable, vector of arguments, Dim, device, and whether each pass works in place.
_NODE = struct.Struct("QQQ8x7III4x8xii")
_DIM_IN_NODE = 32
_STORAGE_IN_NODE = {"ParameterNode": (144, 160), "LookupNode": (192,)}
_STORAGE_IN_NODE["ConstParameterNode"] = _STORAGE_IN_NODE["ParameterNode"]
_TENSOR, _TENSOR_HEAD = ctypes.sizeof(Tensor), struct.Struct("7III4xQ")

_GET_VALUE = "_ZN5dynet16ComputationGraph9get_valueEj"
_OPERANDS = "RKSt6vectorIPKNS_6TensorESaIS4_EE"
_FORWARD = f"_ZNK5dynet4Node7forwardE{_OPERANDS}RS2_"
_BACKWARD = f"_ZNK5dynet4Node8backwardE{_OPERANDS}RS3_S9_jRS2_"
_POOL = "_ZN5dynet17AlignedMemoryPool"

# Both follow the graph from one `renew_cg` to the next.
_address = ctypes.c_size_t.from_address(id(_dynet.cg()) + FIRST_FIELD)
_words = ctypes.POINTER(ctypes.c_size_t).from_address(id(_dynet.cg()) + FIRST_FIELD)
_class_name = functools.cache(library.class_name)


class _Engine(NamedTuple):
    derived: int  # the count of nodes up to the root of the last backward pass
    values: int  # this and the next two bound vectors of tensors
    gradients: int
    gradients_end: int
    evaluated: int


class Node(NamedTuple):
    address: int
    kind: str  # the C++ class
    args: tuple[int, ...]
    dims: tuple[int, ...]
    batch: int
    shares_value: bool  # with its argument
    shares_gradient: bool

    @property
    def size(self) -> int:
        return math.prod(self.dims) * self.batch

    @property
    def storages(self) -> list[int]:
        """One of these is the address of the parameter that this node reads, if it reads one."""
        return [word_at(self.address + each) for each in _STORAGE_IN_NODE.get(self.kind, ())]


@functools.cache
def readable() -> bool:
    """Whether the rest of this module may be used."""
    try:
        for symbol in (_GET_VALUE, _FORWARD, _BACKWARD):
            expect(library.exports(symbol), symbol)
        words = peek_words(_address.value, _ENGINE + 1)
        engine = words[_ENGINE]
        expect(_class_name(*peek_words(engine)).endswith("ExecutionEngine"), "the engine")
        expect(peek_words(engine + _ITS_GRAPH) == (_address.value,), "the engine's graph")
        expect(0 <= words[_END] - words[_BEGIN] < 1 << 32, "the list of nodes")
        library.peek(engine, _ENGINE_FIELDS.size)
    except library.LayoutError:
        return False
    return True


def node_count() -> int:
    return (_words[_END] - _words[_BEGIN]) // WORD


def evaluated_count() -> int:
    return min(_engine().evaluated, node_count())


def root() -> int | None:
    """The node on which `backward` was last called, if it was in this graph."""
    derived = _engine().derived
    return derived - 1 if 0 < derived <= evaluated_count() else None


def root_value() -> float | None:
    """The loss, as a rule. This runs in every step, so it avoids calls into DyNet."""
    if not readable():
        return None
    derived, values, _, _, evaluated = _ENGINE_FIELDS.unpack_from(MEMORY, _words[_ENGINE])
    if not 0 < derived <= min(evaluated, node_count()):
        return None
    *sizes, rank, batch, data = _TENSOR_HEAD.unpack_from(MEMORY, values + (derived - 1) * _TENSOR)
    if not data:  # autobatching fills a value's tensor in when it is first asked for
        return root_value() if _value_tensor(derived - 1).data else None
    # After a cg_revert, another node may have taken the root's place.
    is_scalar = batch * math.prod(sizes[:rank]) == 1
    return struct.unpack_from("f", MEMORY, data)[0] if is_scalar else None


def last_value() -> float | None:
    """The last node that was evaluated, if it is a number: a loss that the script only read."""
    count = evaluated_count() if readable() else 0
    if not count:
        return None
    tensor = _value_tensor(count - 1)
    is_scalar = tensor.dim.batch * math.prod(tensor.dim.sizes[: tensor.dim.rank]) == 1
    return struct.unpack_from("f", MEMORY, tensor.data)[0] if is_scalar and tensor.data else None


def _engine() -> _Engine:
    return _Engine(*_ENGINE_FIELDS.unpack_from(MEMORY, _words[_ENGINE]))


def nodes() -> list[Node]:
    """The evaluated nodes. Each comes after its arguments."""
    count = evaluated_count()
    if not count:
        return []
    addresses = struct.unpack_from(f"{count}Q", MEMORY, _words[_BEGIN])
    dimension = function("_ZNK5dynet16ComputationGraph13get_dimensionEj", ctypes.c_void_p, 2)
    expect(dimension(_address.value, 0) == addresses[0] + _DIM_IN_NODE, "a node's shape")
    return [_read_node(address) for address in addresses]


def _read_node(address: int) -> Node:
    vtable, first, last, *sizes, rank, batch, forward, backward = _NODE.unpack_from(MEMORY, address)
    args = struct.unpack_from(f"{(last - first) // 4}I", MEMORY, first)
    kind, dims = _class_name(vtable), tuple(sizes[:rank])
    return Node(address, kind, args, dims, batch, forward != 0, backward != 0)


def value(index: int, node: Node) -> np.ndarray:
    """A flat view, valid until the graph is renewed or evaluated afresh."""
    return library.floats_at(_value_tensor(index).data, node.size)


def gradient(index: int, node: Node) -> np.ndarray | None:
    """As `value`. None for a node that the last backward pass did not cover."""
    _, _, begin, end, _ = _engine()
    if begin + (index + 1) * _TENSOR > end:
        return None
    tensor = Tensor.from_address(begin + index * _TENSOR)
    if not tensor.data:
        return None
    expect(tuple(tensor.dim.sizes[: tensor.dim.rank]) == node.dims, "a node's gradient")
    return library.floats_at(tensor.data, node.size)


def _value_tensor(index: int) -> Tensor:
    expect(index < evaluated_count(), "a value")  # or DyNet would evaluate it, and might throw
    return Tensor.from_address(function(_GET_VALUE, ctypes.c_void_p, 2)(_address.value, index))


def can_rerun(node: Node) -> bool:
    """Not if the node keeps notes between its passes: autobatching leaves those unfilled."""
    keeps_notes = library.exports(f"_ZNK5dynet{len(node.kind)}{node.kind}16aux_storage_sizeEv")
    return not (keeps_notes or node.shares_value)


def can_rerun_backward(node: Node) -> bool:
    """Joins keep their notes in the node itself, and only their forward pass writes them."""
    return can_rerun(node) and not node.kind.startswith("Concatenate")


def rerun_forward(index: int, node: Node, operands: Sequence[np.ndarray]) -> np.ndarray:
    """The node's function of other operands, computed into cleared memory."""
    arrays = [np.ascontiguousarray(each, np.float32) for each in operands]
    result = np.zeros(node.size, np.float32)
    given = _Operands([_like(arg, each) for arg, each in zip(node.args, arrays, strict=True)])
    function(_FORWARD, None, 3)(node.address, given.vector, ctypes.byref(_like(index, result)))
    return result


def rerun_backward(
    index: int, node: Node, incoming: np.ndarray, slot: int, size: int
) -> np.ndarray:
    """What this node alone adds to the gradient of one argument, which has `size` elements."""
    incoming = np.ascontiguousarray(incoming, np.float32)
    result = np.zeros(size, np.float32)
    given = _Operands([_value_tensor(arg) for arg in node.args])
    own, outgoing = _value_tensor(index), _like(node.args[slot], result)
    pointers = [ctypes.byref(each) for each in (own, _like(index, incoming), outgoing)]
    function(_BACKWARD, None, 6)(node.address, given.vector, *pointers[:2], slot, pointers[2])
    return result


def _like(index: int, array: np.ndarray) -> Tensor:
    tensor = Tensor.from_buffer_copy(_value_tensor(index))
    dim = tensor.dim
    expect(math.prod(dim.sizes[: dim.rank]) * dim.batch == array.size, "an operand")
    tensor.data = array.ctypes.data
    return tensor


class _Operands:
    """A std::vector of pointers to tensors, with all that it points to."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._pointers = (ctypes.c_void_p * len(tensors))(*map(ctypes.addressof, tensors))
        begin = ctypes.addressof(self._pointers)
        end = begin + WORD * len(tensors)
        self.vector = (ctypes.c_void_p * 3)(begin, end, end)


def pool_cleaner() -> Callable[[], None]:
    """A function that zeroes the memory which now holds the values. Call it on an empty graph."""
    pool = _forward_pool()
    used = function(f"{_POOL}4usedEv", ctypes.c_size_t)(pool)
    release, zero = function(f"{_POOL}4freeEv"), function(f"{_POOL}21zero_allocated_memoryEv")
    claim = function(f"{_POOL}8set_usedEm", None, 2)

    def clean() -> None:
        release(pool)  # leaves one block, at least as large as all that were in use
        claim(pool, used)
        zero(pool)
        release(pool)

    return clean


@functools.cache
def _forward_pool() -> int:
    words = peek_words(library.global_pointer("_ZN5dynet14default_deviceE"), 12)
    for begin, end in itertools.pairwise(words):
        if end - begin == 4 * WORD:  # may be the device's vector of four pools
            try:
                (pool,) = peek_words(begin)
                if library.peek(peek_words(pool)[0], 18) == b"CPU forward memory":
                    return pool
            except library.LayoutError:
                continue
    raise library.LayoutError("the memory pool is not where it was expected")


def on_renewal(action: Callable[[], None]) -> None:
    """Calls `action` inside the next `renew_cg`, once the new graph exists. Needs no layout.

    The graph keeps its inputs alive in a list, which it drops there.
    """
    (inputs,) = (each for each in gc.get_referents(_dynet.cg()) if type(each) is list)
    inputs.append(_OnDelete(action))


class _OnDelete:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self._action()
