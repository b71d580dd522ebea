"""Torch tensors of every kind, and the path that tensors off the CPU take."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scan_reference import INF, NAN, assert_figures, awkward_arrays, bits_of, exact_figures
from torch._subclasses import FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException

import nanguard
from nanguard.backends.torch._arrays import device as _device_scan
from nanguard.backends.torch._arrays import values as _values
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.core.scan import measure, to_numpy
from nanguard.kernels import array_ops, cpu

FIGURES = (1, 0, 1, 4, 5)
FLOAT8 = [name for name in dir(torch) if name.startswith("float8") and hasattr(ml_dtypes, name)]


def sample():
    return torch.tensor([[3, NAN], [-INF, 4]])


class Remote(torch.Tensor):
    """The CPU kernel reads no subclass, so this takes a GPU's path. It counts the host's reads."""

    syncs = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        reads = ("tolist", "item", "numpy", "cpu", "__bool__", "__float__", "__int__")
        Remote.syncs += getattr(function, "__name__", "") in reads
        return super().__torch_function__(function, types, args, kwargs)


def remote(tensor):
    Remote.syncs = 0
    return tensor.as_subclass(Remote)


KINDS = {
    "parameter": torch.nn.Parameter,
    "with a graph": lambda x: x.requires_grad_() * 1,
    "offset and strided": lambda x: torch.stack([x * NAN, x], -1)[..., 1].T,
    "float16": torch.Tensor.half,
    "bfloat16": torch.Tensor.bfloat16,
    "float64": torch.Tensor.double,
    "complex": torch.view_as_complex,
    "complex32": lambda x: torch.view_as_complex(x.half()),
    "conjugated": lambda x: torch.view_as_complex(x).conj(),
    "lazily negated": lambda x: torch.complex(x, -x).conj().imag,
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "mkldnn": torch.Tensor.to_mkldnn,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "subclass": remote,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tensor(kind, either_cpu_path):
    tensor = KINDS[kind](sample())
    assert_figures(nanguard.scan([torch.zeros(2), tensor, torch.empty(0)]), FIGURES)
    assert_figures(measure(tensor), FIGURES)
    assert_figures(measure(to_numpy(tensor)), FIGURES)


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_agrees_with_ml_dtypes(name, either_cpu_path):
    bits = np.arange(256, dtype=np.uint8)
    tensor = torch.from_numpy(bits).view(getattr(torch, name))
    expected = measure(bits.view(getattr(ml_dtypes, name)))
    assert_figures(measure(tensor), expected)
    assert_figures(measure(remote(tensor)), expected)


def test_plain_tensors_are_read_in_place_with_or_without_dlpack():
    class WithoutDLPack:
        def __getattr__(self, name):
            return getattr(tensor, name)

    tensor = torch.stack([sample() * NAN, sample()], -1)[..., 1].T
    for each in (tensor, WithoutDLPack()):
        assert_figures(cpu.scan_in_place([each], (type(each),), _values.FORMATS)[1], FIGURES)


def test_duplicates_of_a_sparse_gradient_add_up():
    embedding = torch.nn.Embedding(3, 1, sparse=True)
    (embedding(torch.tensor([1, 1])) * 3e38).sum().backward()
    assert nanguard.scan(embedding.weight.grad).posinf == 1


def test_a_tensor_without_data_is_an_error():
    whole = torch.ones(100)
    view = whole[10:]
    whole.untyped_storage().resize_(0)
    for tensor in (whole, view, torch.ones(3, device="meta")):
        with pytest.raises(TypeError, match="cannot scan w: it is on the meta device"):
            nanguard.scan({"w": tensor})


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int64, torch.bool])
def test_reading_a_tensor_leaves_its_storage_resizable(dtype, either_cpu_path):
    tensor = torch.ones(3, dtype=dtype)
    nanguard.scan(tensor)
    assert to_numpy(tensor).tolist() == [1, 1, 1]
    assert tensor.untyped_storage().resizable()


def test_inside_functional_transforms():
    found = []

    def spy(x):
        found.append(nanguard.scan(x))
        return x.sum()

    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        transform(spy)(sample())
        assert_figures(found.pop(), FIGURES)


def test_modules_optimizers_and_their_generators():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model[0].bias.grad = torch.tensor([NAN, 0])
    optimizer.step()
    model[1].running_var[0] = INF
    assert nanguard.scan(model.append(torch.nn.LazyLinear(1))).bad == ["0.bias", "1.running_var"]
    assert nanguard.scan(model[:2].named_parameters()).bad == ["0.bias"]
    moments = ["state.1.exp_avg", "state.1.exp_avg_sq"]
    assert nanguard.scan(optimizer).bad == nanguard.scan(optimizer.state_dict()).bad == moments


def test_a_dtensor_is_scanned_by_its_local_shard(tmp_path):
    from torch.distributed import tensor as distributed

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        tensor = distributed.DTensor.from_local(sample(), mesh, [distributed.Shard(0)])
        assert_figures(nanguard.scan(torch.nn.Parameter(tensor)), FIGURES)
    finally:
        torch.distributed.destroy_process_group()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(awkward_arrays())
def test_torchs_own_operations_give_the_same_figures(array):
    if array.itemsize < 8 and array.dtype != np.float16:
        array = array[(bits_of(array) << 1) >> (8 * array.itemsize - 8) != 0]  # may be flushed
    tensor = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    tensor = tensor.view(getattr(torch, array.dtype.name))
    assert_figures(measure(remote(tensor)), exact_figures(array))


def test_large_tensors_are_counted_in_pieces(monkeypatch):
    monkeypatch.setattr(array_ops, "LARGEST_PIECE", 7)
    assert_figures(measure(remote(sample().repeat(1, 3, 2, 6))), (36, 0, 36, 4, 30))


def test_healthy_scans_share_one_host_sync():
    tensors = [remote(torch.full((4,), 1.5, dtype=each)) for each in (torch.half, torch.double) * 2]
    first, second = (
        scan_later("abcd", tensors),
        scan_later("ef", [tensors[0], torch.full((1,), 4.0)]),
    )
    norms = first.norm, second.norm
    assert Remote.syncs == 0
    for _ in range(2):
        results, scalars = collect([first, second, first], [])
    assert Remote.syncs == 1
    assert [result.norm for result in results] == pytest.approx([6, 5, 6])
    assert [float(norm) for norm in norms] == pytest.approx([6, 5])
    _, scalars = collect(
        [scan_later("a", tensors[:1])], [2, remote(torch.tensor(3.0)), torch.ones(1)]
    )
    assert (scalars, Remote.syncs) == ([2, 3, 1], 1)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_deferred_scan_reports_a_fault_that_was_wiped_out_since(through_data):
    tensors = [remote(sample()), remote(sample()), remote(torch.full((4,), 1e30))]
    pending = scan_later("abc", tensors)
    (tensors[0].data if through_data else tensors[0]).zero_()
    assert float(pending.norm) == pytest.approx(2e30)
    (result,), _ = collect([pending])
    assert result.bad == ["a", "b"]
    assert_figures(result["b"], FIGURES)


def test_fake_cuda_tensors_show_that_only_the_download_waits():
    with FakeTensorMode():
        tensors = [
            torch.empty(3, 4, device="cuda", dtype=each) for each in (torch.half, torch.float)
        ]
        pending = scan_later("ab", tensors)
        assert pending.norm.device.type == "cuda"
        with pytest.raises(DataDependentOutputException) as caught:
            collect([pending])
    assert "download" in [entry.name for entry in caught.traceback]


def test_the_cuda_kernels_results_are_read_through_torch(cuda_kernel_on_the_host):
    class OnTensors:
        def launch(self, views):
            plan, results = cuda_kernel_on_the_host.launch(views)
            return plan, torch.from_numpy(results)

    tensors = {0: sample().T, 1: torch.full((400, 400), 0.03, dtype=torch.float64)}
    reduction = _device_scan.ByKernel(tensors, OnTensors())
    (first, _), (second, _) = reduction.read(*_device_scan.download([reduction.numbers]))
    assert_figures(first, FIGURES)
    assert_figures(second, (0, 0, 0, 0.03, 12))
    assert float(reduction.norm()) == pytest.approx(13, rel=1e-4)
