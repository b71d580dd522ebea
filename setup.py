"""Builds the CPU scan. It is optional: without a compiler the install goes on, and NumPy scans."""

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = "nanguard/kernels"


class BuildExtension(build_ext):
    def build_extension(self, extension):
        if self.compiler.compiler_type != "msvc":
            # These come last, so they override a -ffast-math in the user's CFLAGS.
            extension.extra_compile_args = ["-O3", "-fno-fast-math", "-fvisibility=hidden"]
            extension.libraries = ["m"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "nanguard.kernels._cpu",
            sources=[f"{KERNELS}/cpu_{part}.c" for part in ("blocks", "walk", "threads", "module")],
            depends=[f"{KERNELS}/cpu_{part}.h" for part in ("scan", "avx2", "dlpack")],
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
