"""Running a batch's work under its seed, and noticing the generators that the seed misses."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shim import interrupts
from shim.sampling import generators
from shim.sampling.seeds import RandomState

T = TypeVar("T")


class HeldGenerators:
    """Those that some objects hold. Looking for more is slow, so it is rare."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.warnings: list[str] = []  # Until somebody takes them.
        self._held = self._find(in_code=False)
        known = set(map(id, self._held.values()))
        self._unseeded = {
            path: each
            for path, each in self._find(in_code=True).items()
            if id(each) not in known and generators.is_on_cpu(each)
        }
        self._batches = 0

    def _find(self, in_code: bool) -> dict[str, Any]:
        roots = self._roots.items()
        found = [generators.reachable(root, name, in_code=in_code) for name, root in roots]
        return {path: each for held in found for path, each in held.items()}

    def call(self, seed: int, work: Callable[[], T], restores: bool, can_repeat: bool) -> T:
        """With `restores`, every generator is left as it was."""

        def attempt() -> T:
            if restores:
                return RandomState(self._held).call(seed, work)
            RandomState(self._held).seed(seed)
            return work()

        self._batches += 1
        if self._batches & (self._batches - 1):  # The first, second, fourth and so on are watched.
            return attempt()
        before, result = generators.states(self._unseeded), attempt()
        after = generators.states(self._unseeded)
        if moved := [path for path, state in after.items() if state != before[path]]:
            self.warnings.append(
                f"The seed does not reach the generator {moved[0]}, which is in a closure or a "
                "module's globals. Its draws may repeat, and depend on the workers. Make it an "
                "attribute of the dataset or collate_fn."
            )
        known, self._held = self._held, self._find(in_code=False)
        if new := [path for path in self._held if path not in known]:
            try:
                if self._batches == 1 and can_repeat:
                    return attempt()
            except Exception:
                interrupts.pass_on()
            self.warnings.append(
                f"The generator {new[0]} was made during an epoch, so the seed missed its first "
                "draws. Make it in the constructor."
            )
        return result
