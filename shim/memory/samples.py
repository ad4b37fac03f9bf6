"""A sample as the bytes that the cache holds, and back."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from shim.memory.serialization import ALIGNMENT, BatchPickler


class _SamplePickler(BatchPickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and (obj.requires_grad or not obj.is_cpu):
            raise pickle.PicklingError("a tensor requires grad, or is on a device")
        if type(obj) is torch.Tensor and vars(obj):
            raise pickle.PicklingError("a tensor has attributes")
        if type(obj).__module__.startswith("PIL.") and getattr(obj, "is_animated", False):
            raise pickle.PicklingError("a picture has several frames")
        if type(obj) is np.ndarray and not obj.flags.c_contiguous:
            # The order of its axes in memory decides that of the batch's.
            flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in obj.strides)
            order = np.argsort([-abs(stride) for stride in obj.strides], kind="stable")
            return _array, (obj[flips].transpose(order).copy(), order.argsort().tolist(), flips)
        return super().reducer_override(obj)


def _array(data: Any, axes: list[int], flips: tuple[slice, ...]) -> Any:
    return data.transpose(axes)[flips]


def packed(sample: object) -> list[Any]:
    """Its buffers, each aligned, then a pickle, then that pickle's length."""
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    _SamplePickler(file, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(sample)
    parts, spans, at = list[Any](), [], 0
    for data in map(pickle.PickleBuffer.raw, buffers):
        parts += [data, bytes(gap := -len(data) % ALIGNMENT)]
        spans.append(slice(at, at + len(data)))
        at += len(data) + gap
    layout = pickle.dumps((file.getvalue(), spans))
    return [*parts, layout, len(layout).to_bytes(8)]


def unpacked(copy: Any) -> Any:
    """The sample keeps `copy`, which must be aligned."""
    pickled, spans = pickle.loads(copy[-8 - int.from_bytes(copy[-8:].data) : -8])
    return pickle.loads(pickled, buffers=[copy[span] for span in spans])
