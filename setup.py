"""The C kernels. Everything else is in setup.cfg."""

import glob
import sys

from setuptools import Extension, setup

GCC_FLAGS = [
    "-O3",
    # A fused multiply and add would round differently from Pillow's and torch's code.
    "-ffp-contract=off",
    # This changes no result, and lets a loop with a comparison of floats become vector code.
    "-fno-trapping-math",
    "-fvisibility=hidden",
]

kernels = Extension(
    "shim.native._kernels",
    sorted(glob.glob("shim/native/*.c")),
    depends=["shim/native/kernels.h"],
    extra_compile_args=[] if sys.platform == "win32" else GCC_FLAGS,
    py_limited_api=True,
    optional=True,  # Without a compiler, Pillow, NumPy and torch do their work.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
