"""The CPU scan against the memory limit and against torch's own checks."""

from __future__ import annotations

from collections.abc import Iterator

import torch

import nanguard
from benchmarks.timing import Row, medians


def gpt2_shapes() -> list[tuple[int, ...]]:
    """The 148 parameters of GPT-2, with 124M values."""
    width = 768
    layer_norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = 2 * layer_norm + linears + [(outputs,) for _, outputs in linears]
    return [(50257, width), (1024, width), *12 * block, *layer_norm]


def gpt2_tensors(dtype: torch.dtype, device: str = "cpu") -> list[torch.Tensor]:
    return [torch.empty(shape, device=device).uniform_(-1, 1).to(dtype) for shape in gpt2_shapes()]


def sum_each(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.sum() for tensor in tensors]


def float32_rows() -> Iterator[Row]:
    tensors = gpt2_tensors(torch.float32)
    found_inf, unit = torch.zeros(1), torch.ones(1)
    seconds = medians(
        {
            "scan": lambda: nanguard.scan(tensors),
            "sum": lambda: sum_each(tensors),
            "amp": lambda: torch._amp_foreach_non_finite_check_and_unscale_(
                tensors, found_inf, unit
            ),
        }
    )
    work = "scan, 124M float32 in GPT-2's shapes"
    yield Row(work, "plain `sum`", seconds["scan"], seconds["sum"], target=1.15)
    yield Row(work, "torch's fused AMP check", seconds["scan"], seconds["amp"], target=0.8)


def half_precision_row(dtype: torch.dtype) -> Row:
    tensors = gpt2_tensors(dtype)
    same_bytes = [tensor.view(torch.float32) for tensor in tensors]
    seconds = medians(
        {"scan": lambda: nanguard.scan(tensors), "read": lambda: sum_each(same_bytes)}
    )
    work = f"scan, the same in {str(dtype).removeprefix('torch.')}"
    return Row(work, "reading those bytes (float32 `sum`)", *seconds.values(), target=1.5)


def small_tensors_row() -> Row:
    tensors = [torch.randn(256) for _ in range(1000)]
    seconds = medians(
        {
            "scan": lambda: nanguard.scan(tensors),
            "norm": lambda: torch.nn.utils.get_total_norm(tensors),
        },
        seconds=2,
    )
    return Row("scan, 1,000 tensors of 256", "`get_total_norm`", *seconds.values(), target=0.4)


def linearity_rows() -> Iterator[Row]:
    many = [torch.randn(256) for _ in range(10_000)]
    large = torch.ones(1_240_000_000)
    for work, whole, tenths in (
        ("scan, 10,000 tensors of 256", many, [many[i : i + 1000] for i in range(0, 10_000, 1000)]),
        ("scan, 1,240M float32", large, large.chunk(10)),
    ):
        seconds = medians(
            {
                "whole": lambda whole=whole: nanguard.scan(whole),
                "tenths": lambda tenths=tenths: [nanguard.scan(tenth) for tenth in tenths],
            },
            seconds=2,
            warmup=1,
        )
        yield Row(work, "ten scans of a tenth each", *seconds.values())


def run() -> Iterator[Row]:
    yield from float32_rows()
    yield half_precision_row(torch.bfloat16)
    yield half_precision_row(torch.float16)
    yield small_tensors_row()
    yield from linearity_rows()
