"""Intel's GPUs."""

from shim.backends.base import Backend


class XpuBackend(Backend):
    name = device_type = "xpu"
