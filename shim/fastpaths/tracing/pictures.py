"""An image that the traced code opens, and the transforms that it is given to.

An image is not looked into. It goes through one known step after another, and the last result must
be returned. shim/fastpaths/images makes a batch from that list of steps.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from shim.fastpaths.tracing.gathers import Gather
from shim.fastpaths.tracing.items import Items, is_path
from shim.fastpaths.tracing.rows import Array, Rows, for_each_index
from shim.fastpaths.tracing.trace import INDICES, Method, Refusal, Symbol, Trace, constant, unwrap
from shim.memory.allocate import Allocate
from shim.patches import originals, torchvision


class Chain:
    """Where a sample's image comes from, and what is done to it."""

    def __init__(self, trace: Trace, slot: int, from_array: Callable[[Any], Any] | None) -> None:
        if trace.chain is not None:
            raise Refusal("opens a second image")
        self.trace, self.slot, self._from_array, trace.chain = trace, slot, from_array, self
        self.steps: list[Any] = []
        self.mode: str | None = None  # It is converted to this, before any step.
        self.file: File | None = None
        self.is_closed = False
        self.head: Picture | None = Picture(self)

    def pipeline(self) -> Callable[[Any, Allocate], Any]:
        from shim.fastpaths.images import files, pipeline

        from_array, mode, is_opened = self._from_array, self.mode, self.file is not None
        if is_opened and mode is None:
            raise Refusal("keeps a file open under an image")

        def of_array(row: Any, may_wait: bool) -> Any:
            assert from_array is not None
            return from_array(row) if mode is None else from_array(row).convert(mode)

        context, takes_arrays = self.trace.context, from_array is not None and mode is None
        open_image = of_array if from_array else files.Files(is_opened, mode, context)
        return pipeline.Pipeline(open_image, takes_arrays, self.steps, context)


class Picture(Symbol):
    def __init__(self, chain: Chain) -> None:
        self.trace, self.chain = chain.trace, chain

    @property
    def example(self) -> NoReturn:
        raise Refusal("looks into an image")

    def take(self) -> Chain:
        chain = self.chain
        if chain.head is not self:
            raise Refusal("uses an image twice")
        chain.head = None
        return chain

    def _then(self, *steps: Any) -> "Picture":
        chain = self.take()
        is_closed = chain.is_closed or (chain.file is not None and chain.file.is_closed)
        if is_closed and chain.mode is None:  # Only `convert` is sure to have loaded it.
            raise Refusal("uses an image whose file is closed")
        chain.steps += steps
        chain.head = Picture(chain)
        return chain.head

    def given_to(self, transform: object) -> "Picture":
        from shim.fastpaths.images.steps import steps_of

        with _refusing_unknown_steps():
            return self._then(*steps_of(transform, self.trace.context))

    def attribute(self, name: str) -> Method:
        if name not in ("convert", "resize"):
            raise Refusal(f"uses .{name} of an image")
        return Method(self.trace, self._convert if name == "convert" else self._resize)

    def _convert(self, mode: Any) -> "Picture":
        if type(mode) is not str:
            raise Refusal("converts an image to something other than a mode")
        if self.chain.steps or self.chain.mode:
            raise Refusal("converts an image that it has already changed")
        converted, self.chain.mode = self._then(), mode
        return converted

    def _resize(self, size: Any, resample: Any = None) -> "Picture":
        from shim.fastpaths.images.steps import resize_method

        symbol = unwrap(resample)
        # Pillow's filters are members of an IntEnum.
        is_member = isinstance(symbol, Symbol) and _is_named(type(symbol.example), "Resampling")
        filter = symbol.example if is_member else constant(resample)
        with _refusing_unknown_steps():
            return self._then(resize_method(constant(size), filter))

    def enter(self) -> "Picture":
        if self.chain.steps or self.chain.mode:
            raise Refusal("has a with statement on a transformed image")
        return self

    def exit(self) -> None:
        self.chain.is_closed = True


@contextlib.contextmanager
def _refusing_unknown_steps() -> Iterator[None]:
    """Such a step may keep a state, or change what the dataset reads, so it must run in order."""
    from shim.fastpaths.images.steps import UnknownStep

    try:
        yield
    except UnknownStep as name:
        raise Refusal(f"gives an image to {name}") from None


def _is_named(cls: type, name: str) -> bool:
    return cls is getattr(sys.modules.get("PIL.Image"), name, None)


class File(Symbol):
    """From `open(path, "rb")`. It can only be given to `Image.open`."""

    is_closed = False

    def __init__(self, trace: Trace, slot: int) -> None:
        super().__init__(trace, open)
        self.slot = slot

    def enter(self) -> "File":
        return self

    def exit(self) -> None:
        self.is_closed = True


def _paths(path: Any) -> int:
    if not isinstance(symbol := unwrap(path), Items) or not is_path(symbol.example):
        raise Refusal("opens something other than a sample's own path")
    return symbol.slot


def _open_file(function: Any, trace: Trace, path: Any, mode: Any = "r") -> File:
    if constant(mode) != "rb" or trace.file is not None:
        raise Refusal("opens a file that is not its image")
    trace.file = file = File(trace, _paths(path))
    return file


def _open_image(function: Any, trace: Trace, path: Any) -> Picture | None:
    if not isinstance(file := unwrap(path), File):
        return Chain(trace, _paths(path), None).head
    if file.is_closed:
        raise Refusal("uses a file that is closed")
    chain = Chain(trace, file.slot, None)
    chain.file = file
    return chain.head


def _from_array(function: Any, trace: Trace, array: Any, mode: Any = None) -> Picture | None:
    rows, given = unwrap(array), [] if mode is None else [constant(mode)]
    if not isinstance(rows, Rows) or not isinstance(rows.example, np.ndarray):
        raise Refusal("makes an image of something other than an array")
    natural = "L" if len(rows.shape) == 2 else "RGB" if rows.shape[2:] == (3,) else None
    if rows.dtype != np.uint8 or natural is None or given not in ([], [natural]) or 0 in rows.shape:
        raise Refusal("makes an image that is not of grey or RGB bytes")
    function(rows.example, *given)
    if isinstance(rows, Gather) and len(rows.indices) == 1 and isinstance(rows.view, np.ndarray):
        arrays = rows.view  # No copy is needed.
        slot = trace.add(lambda *given: (arrays, for_each_index(*given)), *rows.indices, INDICES)
    else:
        slot = trace.add(_with_indices, rows.batch(), INDICES)
    return Chain(trace, slot, lambda row: function(row, *given)).head


def _with_indices(batch: Array, indices: Array) -> tuple[Array, Array]:
    return batch, for_each_index(np.arange(len(batch)), indices)


def _default_loader(function: Any, trace: Trace, path: Any) -> Any:
    """It imports a module, which traced code may not."""
    if trace.context.watch(sys.modules["torchvision"].get_image_backend) != "PIL":
        raise Refusal("loads images with accimage")
    return trace.watched(functools.partial(function.__globals__.get, "pil_loader"))(path)


_OPENERS: dict[str, Callable[..., Any]] = {
    "PIL.Image.open": _open_image,
    "PIL.Image.fromarray": _from_array,
    torchvision.FROM_ARRAY: _from_array,
    "torchvision.datasets.folder.default_loader": _default_loader,
}


def opener(function: object) -> Callable[..., Any] | None:
    """What traces a call of `function`, if that opens a file or an image."""
    if function is open:
        return functools.partial(_open_file, function)
    if isinstance(function, types.FunctionType):
        with contextlib.suppress(KeyError):
            handler = _OPENERS[f"{function.__module__}.{function.__qualname__}"]
            if originals.is_original(function, function.__module__):
                return functools.partial(handler, function)
    return None


def require_returned(trace: Trace, is_returned: bool) -> None:
    """Opening it could raise, so it cannot be left out."""
    if trace.chain is not None and not is_returned:
        raise Refusal("opens an image that it does not return")
    if trace.file is not None and (trace.chain is None or trace.chain.file is not trace.file):
        raise Refusal("opens a file that is not its image")
