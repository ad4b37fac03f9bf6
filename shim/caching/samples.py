"""Turning a sample into the bytes that the cache holds, and back."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from shim.memory.arena import Bytes
from shim.memory.serialization import ALIGNMENT, BatchPickler
from shim.patches import tokenizers

_LENGTH_BYTES = 8  # A packed sample ends with the length of its pickle, in this many bytes.


class _SamplePickler(BatchPickler):
    """A pickler that refuses a sample which would not come back exactly as it is."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and (obj.requires_grad or not obj.is_cpu):
            raise pickle.PicklingError("a tensor requires grad, or is on a device")
        if type(obj) is torch.Tensor and vars(obj):
            raise pickle.PicklingError("a tensor has attributes")
        if type(obj).__module__.startswith("PIL.") and getattr(obj, "is_animated", False):
            raise pickle.PicklingError("a picture has several frames")
        if type(obj).__module__.startswith("PIL.") and getattr(obj, "tile", None):
            raise pickle.PicklingError("a picture is not loaded yet, and pickling would load it")
        if type(obj) is object or (type(obj).__bases__ == (object,) and _has_no_state(obj)):
            raise pickle.PicklingError("an object is known only by its identity")
        if tokenizers.is_encoding(obj):
            return tokenizers.encoding_from, (tokenizers.state_of(obj),)
        if type(obj) is np.ndarray and not obj.flags.c_contiguous:
            # The order of the array's axes in memory decides that of the batch's, so it is kept.
            flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in obj.strides)
            order = np.argsort([-abs(stride) for stride in obj.strides], kind="stable")
            contiguous = obj[flips].transpose(order).copy()
            inverse_order = order.argsort().tolist()
            return _array, (contiguous, inverse_order, flips)
        return super().reducer_override(obj)


def _has_no_state(obj: object) -> bool:
    return getattr(obj, "__dict__", None) == {} and not callable(obj)


def _array(
    data: np.ndarray[Any, Any], axes: list[int], flips: tuple[slice, ...]
) -> np.ndarray[Any, Any]:
    """Rebuild an array, with its original order of axes in memory, from its contiguous copy."""
    return data.transpose(axes)[flips]


def packed(sample: object) -> list[bytes | memoryview]:
    """Return the pieces that, once joined, store `sample`.

    They are its buffers, each padded to the alignment, then a pickle, and then the pickle's length.
    """
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    _SamplePickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(sample)
    parts: list[bytes | memoryview] = []
    spans = []
    offset = 0
    for buffer in buffers:
        data = buffer.raw()
        padding = -len(data) % ALIGNMENT
        parts += [data, bytes(padding)]
        spans.append(slice(offset, offset + len(data)))
        offset += len(data) + padding
    layout = pickle.dumps((file.getvalue(), spans))
    return [*parts, layout, len(layout).to_bytes(_LENGTH_BYTES)]


def unpacked(copy: Bytes) -> Any:
    """Rebuild a sample from its stored bytes. The sample uses `copy`, which must be aligned."""
    layout_length = int.from_bytes(copy[-_LENGTH_BYTES:].data)
    layout = copy[-_LENGTH_BYTES - layout_length : -_LENGTH_BYTES]
    pickled, spans = pickle.loads(layout)  # type: ignore[arg-type, unused-ignore]
    return pickle.loads(pickled, buffers=[copy[span] for span in spans])
