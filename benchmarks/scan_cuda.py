"""Each way of scanning on a GPU, against torch's own checks."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

import torch

import nanguard
from benchmarks.scan import gpt2_tensors
from benchmarks.timing import Row, medians
from nanguard.backends.torch._arrays.deferred import collect, scan_later
from nanguard.backends.torch._arrays.device import CUDA, Detail
from nanguard.kernels import cuda

NEEDS_GPU = True
REHEARSAL = "fakecuda" in sys.modules


def rows_for(work: str, tensors: list[torch.Tensor], has_kernel: bool) -> Iterator[Row]:
    names = [""] * len(tensors)
    found_inf, one = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda")

    def scan(kernel: bool, detail: Detail | None = None) -> object:
        os.environ[cuda.SWITCH] = str(int(kernel))
        return collect([scan_later(names, tensors, detail)]) if detail else nanguard.scan(tensors)

    def scaler() -> float:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found_inf, one)
        return found_inf.item()

    contenders = {
        "peer": lambda: torch.nn.utils.get_total_norm(tensors).item(),
        "`scan` by torch operations": lambda: scan(False),
        "the guard's scan after backward": lambda: scan(False, Detail.NORM),
        "the guard's scan at the update": lambda: scan(False, Detail.GLANCE),
    }
    if has_kernel:
        contenders["`scan` by the CUDA kernel"] = lambda: scan(True)
    if tensors[0].dtype == torch.float32:
        contenders["GradScaler's check"] = scaler
    seconds = medians(contenders, seconds=0 if REHEARSAL else 2)
    peer = seconds.pop("peer")
    for method, time in seconds.items():
        yield Row(f"{method}, {work}", "`get_total_norm`", time, peer)


def run() -> Iterator[Row]:
    os.environ[cuda.SWITCH] = str(int(not REHEARSAL))
    has_kernel = cuda.trusted_kernel(CUDA, torch.cuda.current_device()) is not None
    for dtype in () if REHEARSAL else (torch.float32, torch.bfloat16):
        yield from rows_for(f"124M {dtype}", gpt2_tensors(dtype, "cuda"), has_kernel)
    small = [torch.randn(256, device="cuda") for _ in range(1000)]
    yield from rows_for("1,000 tensors of 256", small, has_kernel)
