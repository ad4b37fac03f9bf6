"""The class of a StatefulDataLoader that is taken over. Importing this imports torchdata."""

from collections.abc import Iterator, Mapping
from typing import Any

from torchdata.stateful_dataloader import StatefulDataLoader as _Theirs

from shim.integrations import torchdata as states
from shim.loader import checkpoint
from shim.loader.dataloader import DeviceDataLoader, runtime_of
from shim.loader.runtime import Runtime
from shim.patches import torchdata
from shim.pickling import stored_as

# These are the names of attributes, which pickled loaders hold.
_THEIR_STATE = "_shim_their_state"
_ROLLS = "_shim_rolls_over"


@stored_as("_StatefulDataLoader")
class StatefulDataLoader(_Theirs, DeviceDataLoader[Any]):  # type: ignore[misc]
    """Our engine and our states, with torchdata's conventions."""

    __iter__ = DeviceDataLoader.__iter__
    _get_iterator = DeviceDataLoader._get_iterator  # noqa: SLF001

    def __shim_before_takeover__(self) -> None:
        if (state := torchdata.take_pending_state(self)) is not None:
            self.__dict__[_THEIR_STATE] = state

    def __shim_iter__(self) -> Iterator[Any]:
        iterator = self.__start()
        vars(iterator)["state_dict"] = self.state_dict
        return iterator

    def __start(self) -> Iterator[Any]:
        runtime = self.__prepared_runtime()
        rolls_over = self.__dict__.pop(_ROLLS, False)
        if (state := self.__dict__.get(_THEIR_STATE)) is None:
            return runtime.iterate(self, rolls_over)
        iterator = states.resume(self, state)
        del self.__dict__[_THEIR_STATE]
        return iterator

    def __prepared_runtime(self) -> Runtime:
        """A program that uses this class is going to save states, as often as it has said."""
        runtime = runtime_of(self)
        runtime.passes(runtime.spec(self)).saves_states = True
        runtime.snapshot_steps = self.snapshot_every_n_steps or 0
        return runtime

    def state_dict(self) -> dict[str, Any]:
        if (state := self.__dict__.get(_THEIR_STATE)) is not None:
            return state  # type: ignore[no-any-return]
        runtime = runtime_of(self)
        # Theirs starts its first epoch now, and the draws that this takes must come now too.
        if runtime.options.seed is None and runtime.tracker.is_unused:
            self.__prepared_runtime().start_early(self)
        return torchdata.with_their_keys(
            checkpoint.with_fixed_keys(DeviceDataLoader.state_dict(self))
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if state_dict == {}:
            return
        runtime = runtime_of(self)
        if is_theirs := torchdata.is_theirs(state_dict):
            states.checked(dict(state_dict), runtime.spec(self))
            runtime.rewind()
            self.__dict__[_THEIR_STATE] = state_dict
            runtime.adapter.on_state_loaded(self.state_dict)
        else:
            DeviceDataLoader.load_state_dict(self, state_dict)
            self.__dict__.pop(_THEIR_STATE, None)
        self.__dict__[_ROLLS] = not is_theirs and bool(state_dict.get(torchdata.FINISHED))
