"""The format of `state_dict()`. docs/formats.md describes it."""

import copy
import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shim.errors import StateError
from shim.sampling.position import Position

FORMAT = 4
# With this key in a position's `own`, the seed leaves a pipeline's stages alone for that epoch.
UNSEEDED_STAGES = "unseeded_stages"
_FIRST_KEYS = (
    *("epoch", "batches", "world_size", "rank", "presharded", "ahead", "earlier", "told", "draws"),
    *("last_indices", "base_seed", "workers", "stream"),
)
# The keys that each format stores. They are the fields of `Position`, but for these names.
_FIELDS = {"told": "target_epochs"}
_KEYS = {1: _FIRST_KEYS, 2: (*_FIRST_KEYS, "steps", "substream", "next_epoch")}
_KEYS[3] = (*_KEYS[2], "own")
_KEYS[4] = _KEYS[3]  # Only what `own` and `last_indices` may hold has grown.
_NESTED = ("draws", "stream", "own")  # Which keys these have depends on the position.


class Identity(NamedTuple):
    """What must be the same for a position to mean the same rows."""

    seed: int | None
    dataset_length: int | None
    batch_size: int | None
    is_stream: bool


def stored(position: Position) -> dict[str, Any]:
    return {key: getattr(position, _FIELDS.get(key, key)) for key in _KEYS[FORMAT]}


def encode(identity: Identity, position: Position) -> dict[str, Any]:
    users = {"stream": position.stream, "own": position.own}  # These may be large.
    ours = copy.deepcopy(stored(position) | dict.fromkeys(users))
    state = {"format": FORMAT, **identity._asdict(), **ours, **users}
    return state | {"checksum": _checksum(state)}


def with_fixed_keys(state: dict[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint loads only the nested keys that a new loader's state has too.

    It takes a tuple as one value.
    """
    return state | {key: (state[key],) for key in _NESTED}


def unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    wrapped = (key for key in _NESTED if isinstance(state.get(key), tuple | list) and state[key])
    return {**state, **{key: state[key][0] for key in wrapped}}


def _checksum(state: Mapping[str, Any]) -> int:
    ours = {name: state[name] for name in ("format", *Identity._fields, *_KEYS[state["format"]])}
    if ours["stream"] is not None:
        ours["stream"] = {**ours["stream"], "states": len(ours["stream"]["states"])}
        ours["stream"].pop("iterators", None)
    if "own" in ours:
        ours["own"] = sorted(ours["own"])
    return zlib.crc32(json.dumps(ours, sort_keys=True).encode())


def decode(state: object, identity: Identity) -> Position:
    """Check `state` in full, and return the position in it."""
    if not isinstance(state, Mapping):
        raise StateError(f"A loader state is a dict, but this is a {type(state).__name__}.")
    state = unwrapped(state)
    version = state.get("format")
    if type(version) is not int or version < 1:
        raise StateError(
            f"This is not a dataloader-shim loader state: its 'format' is {version!r}, where "
            f"{FORMAT} was expected. Pass what loader.state_dict() returned."
        )
    if version > FORMAT:
        raise StateError(
            f"The state has format {version}, but this release reads formats up to {FORMAT}. "
            "Upgrade dataloader-shim."
        )
    if missing := [
        name for name in (*Identity._fields, *_KEYS[version], "checksum") if name not in state
    ]:
        raise StateError(f"The state is damaged: it has {list(state)}, and lacks {missing}.")
    for name, ours in identity._asdict().items():
        require_equal(name, state[name], ours)
    try:
        checksum: object = _checksum(state)
    except (TypeError, ValueError, KeyError):
        checksum = "none, as a value has the wrong type"
    if checksum != state["checksum"]:
        raise StateError(
            f"The state is damaged: it was saved with checksum {state['checksum']!r}, but its "
            f"contents (epoch={state['epoch']!r}, batches={state['batches']!r}) give {checksum}."
        )
    return position_from(copy.deepcopy({key: state[key] for key in _KEYS[version]}))


def position_from(values: Mapping[str, Any]) -> Position:
    position = Position(**{_FIELDS.get(key, key): value for key, value in values.items()})
    is_in_a_stream = position.is_mid_epoch and position.workers is not None
    if is_in_a_stream and "own" not in values:
        # The releases that wrote formats 1 and 2 did not seed webdataset's stages.
        return dataclasses.replace(position, own={UNSEEDED_STAGES: True})
    return position


def require_equal(name: str, saved: object, ours: object, why: str = "") -> None:
    if type(saved) is not type(ours) or saved != ours:
        raise StateError(
            f"The state was saved with {name}={saved!r}, but this loader has {name}={ours!r}.{why} "
            "Build the loader as it was, or call set_epoch to start at an epoch's beginning."
        )
