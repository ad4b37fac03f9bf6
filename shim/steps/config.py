"""Applying a dict of settings to a config object."""

from collections.abc import Mapping
from typing import Any

from shim.errors import TargetError


def update_dataclass_from_dict(obj: object, values: Mapping[str, Any]) -> None:
    """Set attributes of a config object. If one of them cannot be set, none is.

    Args:
        obj: The object to change in place, such as a dataclass that is not frozen.
        values: The new values, by name. An attribute that `obj` lacks is added.
    """
    missing = object()
    before: dict[str, Any] = {}
    for name, value in values.items():
        try:
            previous = getattr(obj, name, missing)
            setattr(obj, name, value)
        except (AttributeError, TypeError) as error:
            for changed_name, old_value in before.items():
                if old_value is missing:
                    delattr(obj, changed_name)
                else:
                    setattr(obj, changed_name, old_value)
            raise TargetError(
                f"{name!r} cannot be set on a {type(obj).__name__}: {error}. For a frozen object, "
                "make a changed copy with its replace()."
            ) from error
        before[name] = previous
