"""The CUDA kernel and the torch operations that are the default, against torch's own checks."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch

import nanguard
from benchmarks.scan import gpt2_tensors
from benchmarks.timing import Row, medians
from nanguard.backends.torch._arrays.device import CUDA
from nanguard.kernels import cuda

NEEDS_GPU = True


def scan_with(kernel: bool, tensors: list[torch.Tensor]) -> None:
    os.environ[cuda.SWITCH] = str(int(kernel))
    nanguard.scan(tensors)


def rows_for(work: str, tensors: list[torch.Tensor]) -> Iterator[Row]:
    seconds = medians(
        {
            "CUDA kernel": lambda: scan_with(True, tensors),
            "torch operations": lambda: scan_with(False, tensors),
            "peer": lambda: torch.nn.utils.get_total_norm(tensors).item(),
        }
    )
    for method in ("CUDA kernel", "torch operations"):
        yield Row(f"{work}, {method}", "`get_total_norm`", seconds[method], seconds["peer"])


def run() -> Iterator[Row]:
    os.environ[cuda.SWITCH] = "1"
    if cuda.trusted_kernel(CUDA, torch.cuda.current_device()) is None:
        raise RuntimeError("the CUDA kernel failed its self-test; `nanguard doctor` says why")
    for dtype in (torch.float32, torch.bfloat16):
        yield from rows_for(f"scan, 124M {dtype}", gpt2_tensors(dtype, "cuda"))
    small = [torch.randn(256, device="cuda") for _ in range(1000)]
    yield from rows_for("scan, 1,000 tensors of 256", small)
