"""Cerebras: static shapes, and the kind of loader that cstorch's DataExecutor takes."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from shim.backends import csx, registry
from shim.errors import OptionsError, TargetError
from shim.loader import framework
from shim.loader.dataloader import DeviceDataLoader, is_ours, runtime_of, take_over
from shim.options import LastBatch, Options, OptionsWithRole
from shim.options.backend_names import BackendType


def to_cerebras_dataloader(loader: Any) -> Any:
    """Return a restartable `cerebras.pytorch.utils.data.DataLoader`.

    Args:
        loader: The source of its batches. It must have been taken over.
    """
    csx.require("to_cerebras_dataloader")
    if not is_ours(loader):
        raise TargetError(
            f"to_cerebras_dataloader takes a loader that has been taken over, not a "
            f"{type(loader).__name__}. Build it in a scope with backend='csx', or adopt it."
        )
    # As an argument, cstorch would deep-copy the loader and its dataset, twice.
    return csx.cstorch().utils.data.DataLoader(_Restartable(loader))


class _Restartable:
    """cstorch's input_fn, and its result. Not a torch loader, or cstorch would end its workers."""

    def __init__(self, loader: DeviceDataLoader[Any]) -> None:
        self._loader = loader
        self._streamer = 0

    def __call__(self) -> "_Restartable":
        cluster = csx.cstorch().distributed
        loader = self._loader
        if cluster.is_streamer() and cluster.num_streamers() > 1:
            size = runtime_of(loader).spec(loader).batch_size
            if size and (own := cluster.get_streaming_batch_size(size)) != size:
                raise OptionsError(
                    f"This system wants batches of {own}, and the loader makes {size}. On several "
                    "systems, build the loader in an input_fn of your own."
                )
            self._streamer = cluster.get_streaming_rank()
            shard = {"process_id": self._streamer, "num_processes": cluster.num_streamers()}
            take_over(loader, OptionsWithRole(Options(partition=True, **shard)))
        return self

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = iter(self._loader)
        return batches

    def __len__(self) -> int:
        return len(self._loader)

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> None:
        self._loader.load_state_dict(state_dict)

    def aggregate_state_dict(self, worker_states: list[Any]) -> dict[str, Any]:
        return {"streamers": list(worker_states)}

    def deaggregate_state_dict(self, aggregated_state_dict: Any, strict: bool = True) -> Any:
        states = aggregated_state_dict["streamers"]
        return states[self._streamer % len(states)]


class Cerebras(framework.Framework):
    def before_takeover(
        self, loader: DataLoader[Any], settings: OptionsWithRole
    ) -> OptionsWithRole:
        """Its shapes must be static, which decides the last-batch policy."""
        if registry.type_of(settings.options) is not BackendType.CSX:
            return settings
        policy = settings.options.last_batch
        if policy is LastBatch.KEEP:
            raise OptionsError(
                "last_batch='keep' gives a short batch, which backend='csx' cannot run. "
                "Use 'drop' or 'pad'."
            )
        if policy is None and settings.for_training is False:
            return OptionsWithRole(settings.options.replace(last_batch="pad"), False)
        return settings._replace(for_training=True) if policy is None else settings


framework.register(Cerebras())
