"""The names of backends."""

import enum
import importlib.metadata
import warnings
from typing import Any

from shim.errors import OptionsError, OptionsTypeError
from shim.pickling import stored_as

ENTRY_POINT_GROUP = "shim.backends"
# These torch accelerators need no SDK, and have no member in `BackendType`.
PLAIN = ("mps", "xpu")


class _WithDeprecated(enum.EnumType):
    """The metaclass that makes `BackendType.WSE` warn, and then give `BackendType.CSX`."""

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
        """Return the backend type that has this name.

        Args:
            name: A name such as "gpu" or "CUDA", in any letter case.

        Raises:
            OptionsError: No built-in backend type has that name.
        """
        if not isinstance(name, str):
            raise OptionsTypeError(f"A backend type is a string such as 'gpu', not {name!r}.")
        found: BackendType | None = None
        if name.isalpha():
            found = getattr(cls, name.upper(), None)
        if found is None:
            raise OptionsError(f"{name!r} is not a backend type. Use any of {', '.join(cls)}.")
        return found

    @property
    def is_cpu(self) -> bool:
        """Whether this is the CPU."""
        return self is BackendType.CPU

    @property
    def is_gpu(self) -> bool:
        """Whether this is a CUDA GPU."""
        return self is BackendType.GPU

    is_cuda = is_gpu

    @property
    def is_xla(self) -> bool:
        """Whether this is an XLA device."""
        return self is BackendType.XLA

    @property
    def is_ipu(self) -> bool:
        """Whether this is a Graphcore IPU."""
        return self is BackendType.IPU

    @property
    def is_csx(self) -> bool:
        """Whether this is a Cerebras system."""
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
        """Return the name of each type of device once, without the synonyms or `ANY`."""
        return [member.name for member in BackendType]


class Named:
    """The base class of `Backend`, by which options recognize a backend without importing it."""

    name: str


def plug_ins() -> dict[str, importlib.metadata.EntryPoint]:
    """Return the entry points of the installed plug-in backends, by their lower-case names."""
    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name.lower(): entry for entry in entries}


def canonical_name(value: object) -> str:
    """Return the standard name of the built-in backend or plug-in that `value` names."""
    if not isinstance(value, str):
        raise OptionsTypeError(f"backend={value!r} is neither a name nor a shim.Backend.")
    try:
        return BackendType.from_str(value)
    except OptionsError:
        if value.lower() in PLAIN or value.lower() in plug_ins():
            return value.lower()
    known = (*BackendType, *PLAIN, *plug_ins())
    *first, last = (repr(str(name)) for name in known)
    raise OptionsError(f"backend={value!r} is not a backend. Use {', '.join(first)} or {last}.")
