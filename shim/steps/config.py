"""Applying a dict of settings to a config object."""

from collections.abc import Mapping
from typing import Any

from shim.errors import TargetError


def update_dataclass_from_dict(obj: object, values: Mapping[str, Any]) -> None:
    """Set each of `values` on `obj`, adding any that it lacks. If one fails, none is set."""
    missing = object()
    before: dict[str, Any] = {}
    for name, value in values.items():
        try:
            previous = getattr(obj, name, missing)
            setattr(obj, name, value)
        except (AttributeError, TypeError) as error:
            for done, old in before.items():
                delattr(obj, done) if old is missing else setattr(obj, done, old)
            raise TargetError(
                f"{name!r} cannot be set on a {type(obj).__name__}: {error}. For a frozen object, "
                "make a changed copy with its replace()."
            ) from error
        before[name] = previous
