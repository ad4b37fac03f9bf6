"""Running a batch's work under its seed, and noticing what the seed misses."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from shim import interrupts
from shim.fetch.changes import DatasetWatch
from shim.patches import stdlib_random
from shim.sampling import generators, opencv
from shim.sampling.seeds import RandomState

T = TypeVar("T")


def is_watched(batch: int) -> bool:
    """The first, second, fourth and so on are."""
    return batch.bit_count() == 1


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

        attempt = functools.partial(self._attempt, seed, work, restores)
        self._batches += 1
        return self._watched(attempt, can_repeat) if is_watched(self._batches) else attempt()

    def _attempt(self, seed: int, work: Callable[[], T], restores: bool) -> T:
        if opencv.is_imported():
            work = functools.partial(opencv.call, seed, work)
        if restores:
            return RandomState(self._held).call(seed, work)
        RandomState(self._held).seed(seed)
        return work()

    def _watched(self, attempt: Callable[[], T], can_repeat: bool) -> T:
        before = generators.states(self._unseeded)
        had_opencv = opencv.is_imported()
        with stdlib_random.unseeded_generators(under="shim.fetch") as places:
            result = attempt()
        after = generators.states(self._unseeded)
        if moved := [path for path, state in after.items() if state != before[path]]:
            self.warnings.append(
                f"The seed does not reach the generator {moved[0]}, which is in a closure or a "
                "module's globals. Its draws may repeat, and depend on the workers. Make it an "
                "attribute of the dataset or collate_fn."
            )
        if not had_opencv and opencv.is_imported() and opencv.has_been_used():
            self.warnings.append(
                "cv2 was imported while a batch loaded, so the seed missed its first draws. "
                "Import it at the top of the module."
            )
        known = self._held
        self._held = self._find(in_code=False)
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
        elif places:
            self.warnings.append(_about_unseeded(places[0]))
        return result


def call_watching_entropy(warn: Callable[[str], None], function: Callable[..., T], *args: Any) -> T:
    with stdlib_random.unseeded_generators(under="shim.fetch") as places:
        result = function(*args)
    if places:
        warn(_about_unseeded(places[0]))
    return result


def _about_unseeded(place: str) -> str:
    return (
        f"A generator is seeded by the system at {place}, so its draws may differ between runs. "
        "Seed it from a global generator, as in default_rng(np.random.randint(2**31))."
    )


class SelfChanges:
    """Notices a dataset that changes as it loads. Its samples may depend on those before them."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self._watch: DatasetWatch | None = None
        self._batches = 0
        self._is_done = False
        self.note: str | None = None  # Until somebody takes it.

    def call(self, read: Callable[[Any], T], indices: Any) -> T:
        self._batches += 1
        # The first batch may open files and keep them, which changes no sample.
        if self._is_done or self._batches == 1 or not is_watched(self._batches):
            return read(indices)
        self._guarded(self._start)
        samples = read(indices)
        self._guarded(self._compare)
        return samples

    def _start(self) -> None:
        self._watch = self._watch or DatasetWatch(self._dataset)
        self._watch.accept()

    def _compare(self) -> None:
        if self._watch and (path := self._watch.change()):
            self._is_done = True
            self.note = (
                f"{path} changes while samples load, so if they depend on it, they also depend "
                "on the number of workers and on where a run was resumed"
            )

    def _guarded(self, step: Callable[[], None]) -> None:
        """An object that cannot be inspected must not fail the batch."""
        try:
            step()
        except Exception:
            interrupts.pass_on()
            self._is_done = True
