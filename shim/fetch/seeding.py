"""Checking that the seed reaches the generators which a dataset and its collate_fn draw from."""

from collections.abc import Mapping
from typing import Any

from shim.sampling import generators


class HeldGenerators:
    """The generators that are seeded for each batch. Looking for more is slow, so it is rare."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.held = self._find(in_code=False)
        known = set(map(id, self.held.values()))
        found = self._find(in_code=True)
        self._unseeded = {
            path: each
            for path, each in found.items()
            # A forked worker must not touch a device's generator.
            if id(each) not in known and str(getattr(each, "device", "cpu")) == "cpu"
        }
        self._before: dict[str, Any] = {}
        self._batches = 0

    def _find(self, in_code: bool) -> dict[str, Any]:
        roots = self._roots.items()
        found = [generators.reachable(root, name, in_code=in_code) for name, root in roots]
        return {path: each for held in found for path, each in held.items()}

    def watches_next_batch(self) -> bool:
        """True for the first, the second, the fourth and so on. Then call `after_the_batch`."""
        self._batches += 1
        if self._batches & (self._batches - 1):
            return False
        self._before = generators.states(self._unseeded)
        return True

    @property
    def is_at_first_batch(self) -> bool:
        return self._batches == 1

    def after_the_batch(self) -> tuple[list[str], list[str]]:
        """Return the paths of the generators that are new, and of unseeded ones that have moved."""
        after = generators.states(self._unseeded)
        moved = [path for path, state in after.items() if state != self._before[path]]
        known, self.held = self.held, self._find(in_code=False)
        return [path for path in self.held if path not in known], moved


def late_notice(path: str) -> str:
    return (
        f"The generator {path} was made during an epoch, so the seed missed its first draws. "
        "Make it in the constructor."
    )


def unreached_notice(path: str) -> str:
    return (
        f"The seed does not reach the generator {path}, which is in a closure or a module's "
        "globals. Its draws may repeat, and depend on the workers. Make it an attribute of the "
        "dataset or collate_fn."
    )
