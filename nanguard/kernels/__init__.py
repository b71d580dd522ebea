"""Private: one-pass scans for the CPU, OpenCL and CUDA."""
