"""What a decorated method takes from its instance, and what is remembered for that instance."""

import numbers
import weakref
from typing import Any

from shim.backends import ipu
from shim.options import Options, layered
from shim.sampling.series import ScopeEpochs


def options_of(instance: object, for_training: bool | None) -> Options:
    """Return the options that the instance of a decorated method gives through its attributes.

    They come from `args`, and then from `opts` for training or else `eval_opts`, which override
    `args`. An attribute whose type shows that it means something else is ignored.
    """
    args = getattr(instance, "args", None)
    fields: dict[str, Any] = {}
    seed = _field(args, "seed")
    if isinstance(seed, numbers.Integral) and not isinstance(seed, bool):
        fields["seed"] = seed
    mode = _field(args, "dataloader_mode")
    mode = ipu.mode_of(mode) or mode
    if isinstance(mode, str):
        fields["mode"] = mode
    if not for_training and _field(args, "dataloader_drop_last") is True:
        fields["last_batch"] = "drop"
    opts = getattr(instance, "opts" if for_training else "eval_opts", None)
    if ipu.is_poptorch(opts, "Options"):
        fields["vendor"] = opts
    options = Options(**fields)
    if isinstance(opts, Options):
        return layered(options, opts)
    return options


def _field(args: object, name: str) -> object:
    try:
        return getattr(args, name, None)
    except KeyError:  # A dict with attribute access raises this for a missing name.
        return None


class InstanceEpochs:
    """A separate count of epochs for each instance on which a decorated method is called.

    That way, two trainers with the same seed get the same batches.
    """

    def __init__(self) -> None:
        self._shared = ScopeEpochs()
        self._by_id: dict[int, ScopeEpochs] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceEpochs, ()

    def of(self, instance: object) -> ScopeEpochs:
        """Return the count of epochs for `instance`, which lasts as long as the instance does."""
        key = id(instance)
        if key not in self._by_id:
            try:
                weakref.finalize(instance, self._by_id.pop, key, None).atexit = False
            except TypeError:
                # No weak reference can be made to some objects, or to a plain function's None.
                return self._shared
            self._by_id[key] = ScopeEpochs()
        return self._by_id[key]
