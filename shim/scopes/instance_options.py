"""What a decorated method takes from its instance, and what is remembered for that instance."""

import numbers
import weakref
from typing import Any

from shim.backends import ipu
from shim.options import Options, layered
from shim.sampling.series import ScopeEpochs


def options_of(instance: object, for_training: bool | None) -> Options:
    """Read `args`, then `opts` or `eval_opts`. Attributes that mean something else are ignored."""
    args = getattr(instance, "args", None)
    fields: dict[str, Any] = {}
    seed = _field(args, "seed")
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        fields["seed"] = seed
    mode = _field(args, "dataloader_mode")
    if isinstance(mode := ipu.mode_of(mode) or mode, str):
        fields["mode"] = mode
    if not for_training and _field(args, "dataloader_drop_last") is True:
        fields["last_batch"] = "drop"
    own = getattr(instance, "opts" if for_training else "eval_opts", None)
    if ipu.is_poptorch(own, "Options"):
        fields["vendor"] = own
    return layered(Options(**fields), own) if isinstance(own, Options) else Options(**fields)


def _field(args: object, name: str) -> object:
    try:
        return getattr(args, name, None)
    except KeyError:  # A dict with attribute access.
        return None


class InstanceEpochs:
    """Epochs count for each instance, so two trainers with one seed get the same batches."""

    def __init__(self) -> None:
        self._shared = ScopeEpochs()
        self._by_id: dict[int, ScopeEpochs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceEpochs, ()

    def of(self, instance: object) -> ScopeEpochs:
        key = id(instance)
        if key not in self._by_id:
            try:
                weakref.finalize(instance, self._by_id.pop, key, None).atexit = False
            except TypeError:  # None, for a plain function, or an object that cannot be watched.
                return self._shared
            self._by_id[key] = ScopeEpochs()
        return self._by_id[key]
