"""Traces the launches of OpenCL kernels, under `nanguard run --trace`."""
