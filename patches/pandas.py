"""pandas's frames and series. pandas >= 1.3."""

import sys
from typing import Any


def is_a(obj: object, *names: str) -> bool:
    """Whether it is just one of these classes, and no subclass."""
    return any(type(obj) is getattr(sys.modules.get("pandas"), name, None) for name in names)


def is_index(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("pandas"), "Index", ()))


def dtypes(table: Any) -> list[Any]:
    """Those of a frame's columns, or that of a series. `frame.dtypes` takes 10 times as long."""
    return [table.dtype] if table.ndim == 1 else list(table._mgr.get_dtypes())


def column(table: Any, position: int) -> Any:
    """The array behind a frame's column, or a series. `frame[name]` takes 20 times as long."""
    return table._values if table.ndim == 1 else table._get_column_array(position)
