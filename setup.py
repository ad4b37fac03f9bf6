"""The image kernels. Everything else is in setup.cfg."""

import sys

from setuptools import Extension, setup

kernels = Extension(
    "shim.fastpaths.images._kernels",
    ["shim/fastpaths/images/_kernels.c"],
    # A fused multiply and add would round a resize's weights differently from Pillow's.
    extra_compile_args=[] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
    py_limited_api=True,
    optional=True,  # Without a compiler, Pillow and NumPy do their work.
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
