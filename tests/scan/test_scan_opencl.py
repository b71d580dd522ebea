"""PyOpenCL arrays: scanned where they are, after what is pending, and copied there."""

import threading

import ml_dtypes
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from scan_reference import INF, NAN, assert_figures

import nanguard
from nanguard.backends.numpy import _arrays
from nanguard.core.scan import measure, to_numpy
from nanguard.kernels import device, opencl

VALUES, FIGURES = np.float32([[3, NAN], [-INF, 4]]), (1, 0, 1, 4, 5)


@pytest.fixture
def transfers(queue, monkeypatch):
    """The sizes in bytes of the copies to the host."""
    opencl.trusted_kernel(queue)
    sizes, real = [], cl.enqueue_copy

    def copy(queue, destination, *args, **kwargs):
        sizes.extend([destination.nbytes] if isinstance(destination, np.ndarray) else [])
        return real(queue, destination, *args, **kwargs)

    monkeypatch.setattr(cl, "enqueue_copy", copy)
    return sizes


def test_only_the_figures_of_many_arrays_come_back_in_one_transfer(queue, transfers):
    arrays = [cla.to_device(queue, np.full(20_000, index, "f4")) for index in range(70)]
    result = nanguard.scan({"many": arrays, "bad": cla.to_device(queue, VALUES), "host": VALUES})
    assert [stats.absmax for _, stats in result.items()] == [*range(70), 4, 4]
    assert result.bad == ["bad", "host"]
    assert len(transfers) == 1
    assert transfers[0] < 10_000


def test_views_dtypes_and_allocators(queue):
    padded = np.full((5, 4), NAN, "f4")
    padded[1:4:2, 2:] = VALUES
    pool = pyopencl.tools.MemoryPool(pyopencl.tools.ImmediateAllocator(queue))
    write_only = pyopencl.tools.DeferredAllocator(queue.context, cl.mem_flags.WRITE_ONLY)
    dtypes = ("f2", "f8", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)
    for array in (
        cla.to_device(queue, padded)[3:0:-2, 2:][::-1],
        cla.to_device(queue, VALUES.view("c8")),
        cla.to_device(queue, VALUES, allocator=pool),
        cla.to_device(queue, VALUES, allocator=write_only),
        cla.to_device(queue, VALUES).with_queue(None),
        *(
            cla.to_device(queue, VALUES.astype(dtype).view("u1")).view(dtype).reshape(2, 2)
            for dtype in dtypes
        ),
    ):
        assert_figures(nanguard.scan([array, cla.empty(queue, 0, "f4")]), FIGURES)
        assert_figures(measure(to_numpy(array)), FIGURES)


def test_a_bare_buffer_is_an_error(queue):
    with pytest.raises(TypeError, match="has no dtype"):
        nanguard.scan({"w": cla.to_device(queue, VALUES).data})


@pytest.mark.parametrize("pending_in", ["its events", "its queue"])
def test_a_scan_waits_for_what_is_pending(queue, pending_in):
    own, other = cl.CommandQueue(queue.context), cl.CommandQueue(queue.context)
    array, gate = cla.to_device(own, np.zeros_like(VALUES)), cl.UserEvent(queue.context)
    nanguard.check(array)
    writer = own if pending_in == "its queue" else other
    write = cl.enqueue_copy(writer, array.data, VALUES, wait_for=[gate], is_blocking=False)
    if writer is other:
        array.add_event(write)
    threading.Timer(0.1, gate.set_status, [cl.command_execution_status.COMPLETE]).start()
    assert_figures(nanguard.scan(array), FIGURES)


def test_offsets_beyond_32_bits_reach_the_plan():
    plan = device.Plan([device.View(3, 1 << 40, (1 << 33, 2), (1 << 35, 4))], compute_units=1)
    tasks = plan.table[: 7 * plan.tasks].reshape(-1, 7)
    assert set(tasks[:, 1]) == {1 << 40}
    assert tasks[-1, 6] == 1 << 34
    assert (tasks[:, 6] - tasks[:, 5]).max() < 1 << 31
    assert plan.table[-4:].tolist() == [2, 1, 1 << 33, 1 << 33]


@pytest.mark.parametrize(
    ("right", "wrong"), [("magnitude > inf;", "0;"), ("typedef unsigned int u32;", "syntax error")]
)
def test_a_kernel_that_fails_is_replaced_by_a_copy_to_the_host(monkeypatch, caplog, right, wrong):
    source = device.source()
    assert right in source
    monkeypatch.setattr(device, "source", lambda: source.replace(right, wrong))
    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    for _ in range(2):
        assert_figures(nanguard.scan(cla.to_device(queue, VALUES)), FIGURES)
    assert caplog.text.count("failed its self-test") == 1
    assert opencl.scan_path(queue.context, queue.device).failure


@pytest.mark.parametrize("part", [np.s_[:], np.s_[2:5], np.s_[1::2], np.s_[:0]])
def test_overwrite_restores_a_view_and_nothing_beside_it(queue, part):
    whole = cla.to_device(queue, np.arange(8, dtype="f4"))
    saved = _arrays.duplicate(whole[part])
    whole.set(np.full(8, -1, "f4"))
    _arrays.overwrite(whole[part], saved)
    expected = np.full(8, -1, "f4")
    expected[part] = np.arange(8)[part]
    assert whole.get().tolist() == expected.tolist()
