"""The C kernels. They are optional: without a compiler, other libraries do their work."""

try:
    from shim.native import _kernels
except ImportError:
    IS_BUILT = False
    USE_AVX2 = False
else:
    kernels = _kernels
    IS_BUILT = True
    USE_AVX2 = kernels.has_avx2
