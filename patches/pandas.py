"""pandas's frames and series. pandas >= 1.3."""

import sys
from typing import Any


def is_a(obj: object, *names: str) -> bool:
    """Whether the class of `obj` is exactly one of the pandas classes with these names."""
    return any(type(obj) is getattr(sys.modules.get("pandas"), name, None) for name in names)


def is_index(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("pandas"), "Index", ()))


def dtypes(table: Any) -> list[Any]:
    """Return the dtypes of a frame's columns, or the one dtype of a series."""
    if table.ndim == 1:
        return [table.dtype]
    return list(table._mgr.get_dtypes())  # `frame.dtypes` takes 10 times as long.


def column(table: Any, position: int) -> Any:
    """Return the array behind a frame's column, or behind a series."""
    if table.ndim == 1:
        return table._values
    return table._get_column_array(position)  # `frame[name]` takes 20 times as long.
