"""Intel's GPUs."""

from shim.backends.base import Backend


class XpuBackend(Backend):
    name = "xpu"
    device_type = "xpu"
