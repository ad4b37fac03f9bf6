"""pandas's frames and series. pandas >= 1.3."""

import sys
from typing import Any


def is_a(obj: object, *names: str) -> bool:
    """Whether it is just one of these classes, and no subclass."""
    return any(type(obj) is getattr(sys.modules.get("pandas"), name, None) for name in names)


def is_index(obj: object) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get("pandas"), "Index", ()))


def column(table: Any, position: int) -> Any:
    """The array behind a frame's column, or a series. `frame[name]` takes 20 times as long."""
    return table._values if table.ndim == 1 else table._get_column_array(position)
