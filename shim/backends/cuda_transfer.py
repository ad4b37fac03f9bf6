"""The copies of one batch's tensors to a GPU, and the audit of them."""

import time
import warnings

import torch

# A copy costs 10 us of host time. So after this many tensors, a batch's small ones share a copy.
_SINGLE_COPIES = 8
_SMALL_BYTES = 16 << 10
# A loader's first batches are all audited. Later audits take this share of the time, at most.
_FIRST_AUDITS = 3
_AUDIT_SHARE = 0.005
_LEAST_SECONDS_APART = 1.0


class Transfer:
    """The copies of one batch's tensors to a GPU. They run on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.sources: list[object] = []  # These must be held until the copies have ended.
        self.pairs: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each tensor, and its copy.
        self._device = device
        self._small: dict[torch.dtype, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the copy of `tensor` on the device. It may not be filled until `finish`."""
        may_share_a_copy = len(self.pairs) >= _SINGLE_COPIES and 0 < tensor.nbytes <= _SMALL_BYTES
        if not may_share_a_copy or tensor.requires_grad or not tensor.is_contiguous():
            target = self._copy(tensor)
        else:
            # Each target gets a storage of its own, as it would if it were copied by itself.
            _, first = self.pairs[0]
            target = first.new_empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            self._small.setdefault(tensor.dtype, []).append((tensor.view(-1), target.view(-1)))
        self.pairs.append((tensor, target))
        return target

    def finish(self) -> None:
        """Send the small tensors, in one copy for each dtype, and fill their targets from it."""
        for pairs in self._small.values():
            rows, targets = map(list, zip(*pairs, strict=True))
            joined = self._copy(torch.cat(rows))
            sizes = list(map(len, rows))
            # On CUDA, this split is a single kernel.
            torch.split_with_sizes_copy(joined, sizes, out=targets)
            del joined  # Free its device memory before the next dtype's is allocated.

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() and not (tensor.is_pinned() and _has_no_gaps(tensor)):
            # pin_memory keeps strides: it would pin every gap, and it refuses an overlap.
            if not _has_no_gaps(tensor):
                tensor = tensor.clone()
            tensor = tensor.pin_memory()
        self.sources.append(tensor)
        return tensor.to(self._device, non_blocking=True)


class TransferAudit:
    """Now and then copies one of a loader's batches back, and compares it with the host's."""

    def __init__(self) -> None:
        self.has_failed = False
        self._audits = 0
        self._unaudited = 0  # This many batches have been sent since the last audit.
        self._due = 0.0

    def check(self, transfer: Transfer, stream: torch.cuda.Stream) -> None:
        """Audit `transfer`, if an audit is due.

        The transfer must just have been put on `stream`, which must be the current stream.
        """
        started = time.perf_counter()
        if self._audits >= _FIRST_AUDITS and started < self._due:
            self._unaudited += 1
            return
        copies = [target.detach().to("cpu", non_blocking=True) for _, target in transfer.pairs]
        stream.record_event().synchronize()
        for (source, _), copy in zip(transfer.pairs, copies, strict=True):
            if not torch.equal(_as_bytes(source), _as_bytes(copy)):
                self._fail(source)
                return
        self._audits += 1
        self._unaudited = 0
        now = time.perf_counter()
        self._due = now + max((now - started) / _AUDIT_SHARE, _LEAST_SECONDS_APART)

    def _fail(self, source: torch.Tensor) -> None:
        self.has_failed = True
        if self._unaudited:
            earlier = f"The {self._unaudited} before it were not checked, and may have been wrong."
        else:
            earlier = "The one before it, if any, was right."
        warnings.warn(
            f"A {source.dtype} tensor of shape {tuple(source.shape)} changed on its way to the "
            "GPU. From this batch on, the loader uses torch's plain copy. "
            f"{earlier} "
            "Run `python -m shim check` on this machine.",
            stacklevel=2,
        )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the bytes of a tensor's values. When bytes are compared, a NaN equals itself."""
    values = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is contiguous in some order of its axes."""
    if tensor.is_contiguous():
        return True
    strides = tensor.stride()
    order = sorted(range(tensor.dim()), key=strides.__getitem__, reverse=True)
    return tensor.permute(order).is_contiguous()
