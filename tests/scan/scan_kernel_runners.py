"""Each kernel as a function from NumPy arrays of any layout to their figures."""

import contextlib
import ctypes
import subprocess

import numpy as np

from nanguard.kernels import cuda, device, figures, formats, numpy_scan

# Enough of CUDA for the host's compiler to build the kernel's CUDA dialect, one thread a block.
CUDA_ON_THE_HOST = """
#include <cstring>
#define GROUP 1
#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __syncthreads()
static struct { unsigned x; } threadIdx, blockIdx;
static float __uint_as_float(unsigned u) { float f; memcpy(&f, &u, 4); return f; }
static unsigned __float_as_uint(float f) { unsigned u; memcpy(&u, &f, 4); return u; }
%s
extern "C" void enqueue(void *stream, i64 tasks, const i64 *table, Result *results) {
    for (blockIdx.x = 0; blockIdx.x < tasks; blockIdx.x++) nanguard_scan(table, results, 0);
}
"""

HOST_MEMORY = cuda.Framework(
    name="NumPy",
    select=lambda index: contextlib.nullcontext(),
    stream=lambda: 0,
    upload=np.array,
    empty=lambda size: np.empty(size, np.int64),
    address=lambda array: array.ctypes.data,
    download=np.asarray,
)


def by_extension(vector):
    from nanguard.kernels import _cpu

    def run(arrays):
        _cpu.select_instructions(vector)
        try:
            return list(figures.unpack(_cpu.scan(arrays, (np.ndarray,), formats.OF_NUMPY, 2)[0]))
        finally:
            _cpu.select_instructions(True)

    return run


def by_numpy(arrays):
    return [numpy_scan.measure(array, formats.OF_NUMPY[array.dtype]) for array in arrays]


def by_opencl(queue, group, options=()):
    import pyopencl as cl

    from nanguard.kernels import opencl

    kernel = opencl.Kernel(queue.context, queue.device, group, options)
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR

    def upload(memory):
        return cl.Buffer(queue.context, flags, hostbuf=memory) if memory.size else None

    def run(arrays):
        buffers = [upload(memory_of(array)) for array in arrays]
        return kernel.scan(queue, buffers, [view_of(array, 0) for array in arrays])

    return run


def cuda_kernel_on_the_host(folder):
    source, library = folder / "scan.cpp", folder / "scan.so"
    source.write_text(CUDA_ON_THE_HOST % device.source())
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    enqueue = ctypes.CDLL(str(library)).enqueue
    enqueue.argtypes = [ctypes.c_void_p, ctypes.c_longlong, ctypes.c_void_p, ctypes.c_void_p]
    return cuda.Kernel(HOST_MEMORY, 0, 4, enqueue)


def by_cuda(kernel, framework):
    def run(arrays):
        uploaded = [framework.upload(memory_of(array)) for array in arrays]
        return kernel.scan(list(map(view_of, arrays, map(framework.address, uploaded))))

    return run


def memory_of(array):
    while array.base is not None:
        array = array.base
    return array.reshape(-1).view(np.uint8)


def view_of(array, address):
    offset = array.ctypes.data - memory_of(array).ctypes.data if array.size else 0
    return device.view_of(array.dtype, address + offset, array.shape, array.strides)
