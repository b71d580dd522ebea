"""The OpenCL scan against PyOpenCL's own reduction, on the first device (see PYOPENCL_CTX)."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array as cla

import nanguard
from benchmarks.timing import Row, medians


def run() -> Iterator[Row]:
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    array = cla.to_device(queue, np.random.default_rng(0).random(1 << 26, np.float32))
    seconds = medians({"scan": lambda: nanguard.scan(array), "sum": lambda: cla.sum(array).get()})
    yield Row("OpenCL scan, 256 MiB", "`pyopencl.array.sum`", *seconds.values(), target=1.2)
