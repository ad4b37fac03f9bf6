"""Checking that a library is one whose insides we know."""

import re
import sys
import warnings

from shim.errors import TakeoverError


def of(package: str) -> tuple[int, ...]:
    """Return the major and minor version of a package that has been imported."""
    numbers = re.findall(r"\d+", _text_of(package))
    return tuple(map(int, numbers[:2]))


def _text_of(package: str) -> str:
    return str(getattr(sys.modules[package], "__version__", ""))


def require(package: str, oldest: tuple[int, int], next_major: int) -> None:
    """Raise if the imported `package` is too old. Warn if it is newer than any that we know."""
    text = _text_of(package)
    found = of(package)
    supported = f"{package}>={oldest[0]}.{oldest[1]},<{next_major}"
    if found < oldest:
        raise TakeoverError(f"{package} {text} is too old: install '{supported}'")
    if found >= (next_major, 0):
        warnings.warn(
            f"dataloader-shim supports {supported}, and this is {text}. Check scope.report() to "
            "see that your loaders are taken over, or upgrade dataloader-shim.",
            stacklevel=2,
        )
