"""An image that the traced code opens, and the transforms that it is given to.

The code may not look into an image. It may only put the image through one known step after another,
and must return the last result. shim/fastpaths/images makes a batch from that list of steps.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shim.fastpaths.tracing.gathers import Gather
from shim.fastpaths.tracing.items import Items, is_path
from shim.fastpaths.tracing.rows import Array, Rows, for_each_index
from shim.fastpaths.tracing.trace import INDICES, Method, Refusal, Symbol, Trace, constant, unwrap
from shim.memory.allocate import Allocate
from shim.patches import originals, torchvision

if TYPE_CHECKING:  # At run time, Pillow is imported only once a dataset opens an image.
    from shim.fastpaths.images.steps import Step


class Chain:
    """Where a sample's image comes from, and what is done to it.

    `slot` holds the images' paths. With `from_array`, it holds their arrays instead, and that
    function makes an image of one.
    """

    def __init__(self, trace: Trace, slot: int, from_array: Callable[[Any], Any] | None) -> None:
        if trace.chain is not None:
            raise Refusal("opens a second image")
        trace.chain = self
        self.trace = trace
        self.slot = slot
        self._from_array = from_array
        self.steps: list[Step] = []
        self.mode: str | None = None  # The image is converted to this mode before any step.
        self.file: File | None = None
        self.is_closed = False
        self.head: Picture | None = Picture(self)  # Only this latest result may be used.

    def pipeline(self) -> Callable[[Any, Allocate], Any]:
        """Return the function that makes a batch of images from the value in `slot`."""
        from shim.fastpaths.images import files, pipeline

        from_array = self._from_array
        mode = self.mode
        context = self.trace.context
        is_opened = self.file is not None
        if is_opened and mode is None:
            raise Refusal("keeps a file open under an image")

        def open_array(row: Array, may_wait: bool) -> Any:
            assert from_array is not None
            image = from_array(row)
            return image if mode is None else image.convert(mode)

        open_image = files.Files(is_opened, mode, context) if from_array is None else open_array
        takes_arrays = from_array is not None and mode is None
        return pipeline.Pipeline(open_image, takes_arrays, self.steps, context)


class Picture(Symbol):
    """The image at one point in its chain of steps. The traced code may use it only once."""

    def __init__(self, chain: Chain) -> None:
        self.trace = chain.trace
        self.chain = chain

    @property
    def example(self) -> NoReturn:
        raise Refusal("looks into an image")

    def take(self) -> Chain:
        """Mark this image as used, and return its chain."""
        chain = self.chain
        if chain.head is not self:
            raise Refusal("uses an image twice")
        chain.head = None
        return chain

    def _followed_by(self, *steps: "Step") -> "Picture":
        chain = self.take()
        is_closed = chain.is_closed or (chain.file is not None and chain.file.is_closed)
        if is_closed and chain.mode is None:  # Only `convert` is sure to have loaded the pixels.
            raise Refusal("uses an image whose file is closed")
        chain.steps += steps
        chain.head = Picture(chain)
        return chain.head

    def given_to(self, transform: object) -> "Picture":
        from shim.fastpaths.images.steps import steps_of

        with _refusing_unknown_steps():
            return self._followed_by(*steps_of(transform, self.trace.context.watchlist))

    def attribute(self, name: str) -> Method:
        if name not in ("convert", "resize"):
            raise Refusal(f"uses .{name} of an image")
        return Method(self.trace, self._convert if name == "convert" else self._resize)

    def _convert(self, mode: Any) -> "Picture":
        if type(mode) is not str:
            raise Refusal("converts an image to something other than a mode")
        if self.chain.steps or self.chain.mode:
            raise Refusal("converts an image that it has already changed")
        converted = self._followed_by()
        self.chain.mode = mode
        return converted

    def _resize(self, size: Any, resample: Any = None) -> "Picture":
        from shim.fastpaths.images.steps import resize_method

        symbol = unwrap(resample)
        # Pillow's filters are members of an IntEnum.
        is_member = isinstance(symbol, Symbol) and _is_pillows_filter(symbol.example)
        filter = symbol.example if is_member else constant(resample)
        with _refusing_unknown_steps():
            return self._followed_by(resize_method(constant(size), filter))

    def enter(self) -> "Picture":
        if self.chain.steps or self.chain.mode:
            raise Refusal("has a with statement on a transformed image")
        return self

    def exit(self) -> None:
        self.chain.is_closed = True


@contextlib.contextmanager
def _refusing_unknown_steps() -> Iterator[None]:
    """Refuse the trace if the image is given to a transform that we do not know.

    Such a transform may keep a state, or change what the dataset reads, so it must run in order.
    """
    from shim.fastpaths.images.steps import UnknownStep

    try:
        yield
    except UnknownStep as name:
        raise Refusal(f"gives an image to {name}") from None


def _is_pillows_filter(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("PIL.Image"), "Resampling", None)


class File(Symbol):
    """The result of `open(path, "rb")`. It can only be given to `Image.open`."""

    is_closed = False

    def __init__(self, trace: Trace, slot: int) -> None:
        super().__init__(trace, open)
        self.slot = slot

    def enter(self) -> "File":
        return self

    def exit(self) -> None:
        self.is_closed = True


def _slot_of_paths(path: Any) -> int:
    symbol = unwrap(path)
    if not isinstance(symbol, Items) or not is_path(symbol.example):
        raise Refusal("opens something other than a sample's own path")
    return symbol.slot


def _open_file(function: Any, trace: Trace, path: Any, mode: Any = "r") -> File:
    if constant(mode) != "rb" or trace.file is not None:
        raise Refusal("opens a file that is not its image")
    trace.file = File(trace, _slot_of_paths(path))
    return trace.file


def _open_image(function: Any, trace: Trace, path: Any) -> Picture | None:
    file = unwrap(path)
    if not isinstance(file, File):
        return Chain(trace, _slot_of_paths(path), None).head
    if file.is_closed:
        raise Refusal("uses a file that is closed")
    chain = Chain(trace, file.slot, None)
    chain.file = file
    return chain.head


def _from_array(function: Any, trace: Trace, array: Any, mode: Any = None) -> Picture | None:
    """Trace `Image.fromarray`. Its slot holds an array of images, and each row's index into it."""
    rows = unwrap(array)
    mode_args = [] if mode is None else [constant(mode)]
    if not isinstance(rows, Rows) or not isinstance(rows.example, np.ndarray):
        raise Refusal("makes an image of something other than an array")
    natural_mode = _mode_for_shape(rows.shape)
    if (
        rows.dtype != np.uint8
        or natural_mode is None
        or mode_args not in ([], [natural_mode])
        or 0 in rows.shape
    ):
        raise Refusal("makes an image that is not of grey or RGB bytes")
    function(rows.example, *mode_args)  # This raises whatever the real call would.
    if isinstance(rows, Gather) and len(rows.indices) == 1 and isinstance(rows.view, np.ndarray):
        arrays = rows.view  # The pipeline reads the dataset's own array, so no copy is needed.

        def with_datasets_array(places: Array, indices: Array) -> tuple[Array, Array]:
            return arrays, for_each_index(places, indices)

        slot = trace.add(with_datasets_array, *rows.indices, INDICES)
    else:
        slot = trace.add(_with_indices, rows.batch(), INDICES)
    return Chain(trace, slot, lambda row: function(row, *mode_args)).head


def _mode_for_shape(shape: tuple[int, ...]) -> str | None:
    if len(shape) == 2:
        return "L"
    if shape[2:] == (3,):
        return "RGB"
    return None


def _with_indices(batch: Array, indices: Array) -> tuple[Array, Array]:
    return batch, for_each_index(np.arange(len(batch)), indices)


def _default_loader(function: Any, trace: Trace, path: Any) -> Any:
    """Trace torchvision's `default_loader`. Its own code cannot be traced: it imports a module."""
    if trace.context.watch(sys.modules["torchvision"].get_image_backend) != "PIL":
        raise Refusal("loads images with accimage")
    pil_loader = trace.watched(functools.partial(function.__globals__.get, "pil_loader"))
    return pil_loader(path)


_OPENERS: dict[str, Callable[..., Any]] = {
    "PIL.Image.open": _open_image,
    "PIL.Image.fromarray": _from_array,
    torchvision.FROM_ARRAY: _from_array,
    "torchvision.datasets.folder.default_loader": _default_loader,
}


def opener(function: object) -> Callable[..., Any] | None:
    """Return the handler that traces a call of `function`, if that opens a file or an image."""
    if function is open:
        return functools.partial(_open_file, function)
    if isinstance(function, types.FunctionType):
        with contextlib.suppress(KeyError):
            handler = _OPENERS[f"{function.__module__}.{function.__qualname__}"]
            if originals.is_original(function, function.__module__):
                return functools.partial(handler, function)
    return None


def require_returned(trace: Trace, is_returned: bool) -> None:
    """Raise if the code opens an image or a file that its sample does not need.

    Opening it could raise, so a fast path may not leave that out.
    """
    if trace.chain is not None and not is_returned:
        raise Refusal("opens an image that it does not return")
    if trace.file is not None and (trace.chain is None or trace.chain.file is not trace.file):
        raise Refusal("opens a file that is not its image")
