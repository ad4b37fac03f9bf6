"""What a framework tells the core, and the one list of frameworks.

Each file of integrations/ has one subclass of `Framework`, and registers it.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from shim.loader.adapter import FrameworkAdapter
from shim.options import OptionsWithRole
from shim.sampling import traits
from shim.sampling.traits import Traits


class Framework:
    """Every default here changes nothing. See also `ScopedFramework`, for loaders in a scope."""

    # These packages have a `worker_init_fn` that does nothing but seed.
    seeding_packages: ClassVar[tuple[str, ...]] = ()
    # This describes its samplers and dataset wrappers, by the dotted names of their classes.
    known_classes: ClassVar[Mapping[str, Traits]] = {}

    def adapter_for_caller(self) -> FrameworkAdapter | None:
        """Return an adapter if this framework's code is what starts the loop."""
        return None

    def is_evaluating(self) -> bool:
        """Whether this framework's evaluation is what starts the loop."""
        return False

    def before_loop(self, loader: DataLoader[Any]) -> None:
        """A loop is about to start, over one of our loaders or over another in a scope."""

    def bases_for(self, cls: type) -> tuple[type, ...] | None:
        """Return the bases of our subclass of `cls`, if its own methods need help."""
        return None

    def before_takeover(
        self, loader: DataLoader[Any], settings: OptionsWithRole
    ) -> OptionsWithRole | None:
        """Return the settings to go on with, or None after taking the loader over itself."""
        return settings


REGISTERED: list[Framework] = []


def register(framework: Framework) -> None:
    REGISTERED.append(framework)
    traits.KNOWN.update(framework.known_classes)
