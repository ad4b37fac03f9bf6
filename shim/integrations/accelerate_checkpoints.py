"""The epochs of seeded loaders in the folder of `Accelerator.save_state`.

accelerate's way to resume is `load_state`, and then `skip_first_batches` for a part of an epoch.
So only the epoch is stored, in a file that accelerate ignores.
"""

import json
import warnings
import weakref
from pathlib import Path
from typing import Any

from shim.errors import StateError
from shim.loader.dataloader import DeviceDataLoader, is_ours, runtime_of
from shim.patches import accelerate, torchdata
from shim.pickling import stored_as

FORMAT = 1
FILE = "shim_epochs.json"
_watched: weakref.WeakSet[Any] = weakref.WeakSet()


def watch(accelerator: Any) -> None:
    """Have this accelerator save and load the epochs, from now on."""
    if accelerator not in _watched:
        _watched.add(accelerator)
        accelerator.register_save_state_pre_hook(_Hook(accelerator, is_for_saving=True))
        accelerator.register_load_state_pre_hook(_Hook(accelerator, is_for_saving=False))


@stored_as("_EpochsHook")
class _Hook:
    """It holds its accelerator weakly, since a cycle would keep persistent workers alive."""

    def __init__(self, accelerator: Any, is_for_saving: bool) -> None:
        self._accelerator = weakref.ref(accelerator)
        self._is_for_saving = is_for_saving

    def __call__(self, *arguments: Any) -> None:
        folder = arguments[-1]
        (_save if self._is_for_saving else _load)(self._accelerator(), folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (self._accelerator(), self._is_for_saving)


def _seeded_loaders(accelerator: Any) -> dict[str, Any]:
    """The keys are their places among the prepared loaders. accelerate saves torchdata's itself."""
    bases = map(accelerate.base_of, accelerate.prepared_by(accelerator))
    return {
        str(place): base
        for place, base in enumerate(bases)
        if is_ours(base)
        and runtime_of(base).options.seed is not None
        and not isinstance(base, torchdata.loader_class())
    }


def _save(accelerator: Any, folder: str) -> None:
    loaders = _seeded_loaders(accelerator)
    if loaders and accelerator.is_local_main_process:
        epochs = {place: runtime_of(each).current_epoch() for place, each in loaders.items()}
        Path(folder, FILE).write_text(json.dumps({"format": FORMAT, "epochs": epochs}) + "\n")


def _load(accelerator: Any, folder: str) -> None:
    loaders = _seeded_loaders(accelerator)
    if not loaders:
        return
    path = Path(folder, FILE)
    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        warnings.warn(
            f"{path} cannot be read, so the loaders' epochs are not restored. Call set_epoch on "
            f"each, or it repeats the order of its first epoch. {error}",
            stacklevel=3,
        )
        return
    if saved["format"] > FORMAT:
        raise StateError(f"{path} was written by a later release. Upgrade dataloader-shim.")
    for place in loaders.keys() & saved["epochs"].keys():
        DeviceDataLoader.set_epoch(loaders[place], saved["epochs"][place])
        runtime_of(loaders[place]).is_epoch_restored = True
