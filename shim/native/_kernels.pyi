from typing import Any

import numpy.typing as npt

has_avx2: bool

def gather(
    source: npt.NDArray[Any],
    which: npt.NDArray[Any],
    rows: npt.NDArray[Any],
    columns: npt.NDArray[Any],
    table: npt.NDArray[Any],
    out: npt.NDArray[Any],
    /,
) -> None: ...
def resize(
    source: npt.NDArray[Any],
    height: int,
    width: int,
    is_bicubic: bool,
    is_vertical_first: bool,
    top: int,
    left: int,
    out: npt.NDArray[Any],
    use_avx2: bool,
    /,
) -> None: ...
