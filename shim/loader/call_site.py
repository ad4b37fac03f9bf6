"""Finding the line of the user's program that built a loader."""

import inspect
import traceback

_PLUMBING = {
    *("shim", "wrapt", "torch", "typing", "torchdata"),
    *("accelerate", "transformers", "lightning", "lightning_fabric", "pytorch_lightning"),
}


def construction_site(cls: type) -> str:
    """Return "file:line" of the nearest caller that is not plumbing or a constructor of `cls`."""
    constructors = {f"{base.__qualname__}.__init__" for base in cls.__mro__}
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__") or ""
        is_plumbing = module.partition(".")[0] in _PLUMBING and module != "shim.cli.demo"
        if not is_plumbing and frame.f_code.co_qualname not in constructors:
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"
