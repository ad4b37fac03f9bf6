"""The names of backends."""

import enum
import importlib.metadata
import warnings
from typing import Any

from shim.errors import OptionsError, OptionsTypeError
from shim.pickling import stored_as

ENTRY_POINT_GROUP = "shim.backends"
# torch accelerators that need no SDK, and have no type of their own.
PLAIN = ("mps", "xpu")


class _WithDeprecated(enum.EnumType):
    def __getattr__(cls, name: str) -> Any:
        if name == "WSE":
            warnings.warn("WSE is deprecated. Use CSX.", DeprecationWarning, stacklevel=2)
            name = "CSX"
        if name.isupper() and name in cls.__members__:
            return cls.__members__[name]
        raise AttributeError(name)


@stored_as("BackendType")
class BackendType(enum.StrEnum, metaclass=_WithDeprecated):
    """The built-in backends. CUDA is another name for GPU, and WSE a deprecated one for CSX."""

    CPU = "cpu"
    GPU = "gpu"
    XLA = "xla"
    IPU = "ipu"
    CSX = "csx"
    CUDA = GPU

    @classmethod
    def from_str(cls, name: str) -> "BackendType":
        """Look a name up, in any letter case."""
        if not isinstance(name, str):
            raise OptionsTypeError(f"A backend type is a string such as 'gpu', not {name!r}.")
        found: BackendType | None = getattr(cls, name.upper(), None) if name.isalpha() else None
        if found is None:
            raise OptionsError(f"{name!r} is not a backend type. Use any of {', '.join(cls)}.")
        return found

    @property
    def is_cpu(self) -> bool:
        return self is BackendType.CPU

    @property
    def is_gpu(self) -> bool:
        return self is BackendType.GPU

    is_cuda = is_gpu

    @property
    def is_xla(self) -> bool:
        return self is BackendType.XLA

    @property
    def is_ipu(self) -> bool:
        return self is BackendType.IPU

    @property
    def is_csx(self) -> bool:
        return self is BackendType.CSX


class DeviceType:
    """The names of `BackendType`, as strings."""

    CPU = BackendType.CPU.name
    GPU = BackendType.GPU.name
    XLA = BackendType.XLA.name
    IPU = BackendType.IPU.name
    CSX = BackendType.CSX.name
    CUDA = GPU
    WSE = CSX
    ANY = ""

    @classmethod
    def devices(cls) -> list[str]:
        """Each device once, without synonyms or `ANY`."""
        return [member.name for member in BackendType]


class Named:
    """What options know of a `Backend`."""

    name: str


def plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    return {e.name.lower(): e for e in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}


def canonical_name(value: object) -> str:
    """Return the one name of a built-in backend or a plug-in."""
    if not isinstance(value, str):
        raise OptionsTypeError(f"backend={value!r} is neither a name nor a shim.Backend.")
    try:
        return BackendType.from_str(value)
    except OptionsError:
        if value.lower() in PLAIN or value.lower() in plug_ins():
            return value.lower()
    *first, last = (repr(str(name)) for name in (*BackendType, *PLAIN, *plug_ins()))
    raise OptionsError(f"backend={value!r} is not a backend. Use {', '.join(first)} or {last}.")
