"""All that depends on the layout of DyNet's C++ objects.

DyNet's Python API cannot clear a gradient, measure one without copying it, or walk a graph. The
C++ library can, so these modules call it through ctypes. Two rules keep that from crashing:

- A layout is trusted only after a self-test, which reads memory through `library.peek`.
- A C++ exception would abort the process. So only functions that cannot throw are called, or
  those that DyNet has just run on operands of the same shapes.
"""
