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
    """Whether the batch of this number gets the slow checks. Batches 1, 2, 4, 8 and so on do."""
    return batch.bit_count() == 1


class HeldGenerators:
    """Seeds the generators that some objects hold. A search for new ones is slow, so it is rare."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = roots
        self.warnings: list[str] = []  # The fetcher removes these as it passes them on.
        self._held = self._find(in_code=False)
        known = set(map(id, self._held.values()))
        # The seed does not reach these generators, which are only in closures and globals.
        self._unseeded = {
            path: each
            for path, each in self._find(in_code=True).items()
            if id(each) not in known and generators.is_on_cpu(each)
        }
        self._batches = 0

    def _find(self, in_code: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, root in self._roots.items():
            found |= generators.reachable(root, name, in_code=in_code)
        return found

    def call(self, seed: int, work: Callable[[], T], restores: bool, can_repeat: bool) -> T:
        """Run one batch's `work` with the global and the held generators seeded from `seed`.

        With `restores`, every generator is left as it was. With `can_repeat`, the first batch is
        run again if it has made a generator, so that the seed reaches that generator too.
        """
        attempt = functools.partial(self._run_seeded, seed, work, restores)
        self._batches += 1
        if is_watched(self._batches):
            return self._run_and_check(attempt, can_repeat)
        return attempt()

    def _run_seeded(self, seed: int, work: Callable[[], T], restores: bool) -> T:
        if opencv.is_imported():
            work = functools.partial(opencv.call, seed, work)
        if restores:
            return RandomState(self._held).call(seed, work)
        RandomState(self._held).seed(seed)
        return work()

    def _run_and_check(self, attempt: Callable[[], T], can_repeat: bool) -> T:
        """Run a batch, and add a warning for each source of randomness that the seed missed."""
        before = generators.states(self._unseeded)
        had_opencv = opencv.is_imported()
        with stdlib_random.unseeded_generators(under="shim.fetch") as places:
            result = attempt()
        after = generators.states(self._unseeded)
        moved = [path for path, state in after.items() if state != before[path]]
        if moved:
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
        new = [path for path in self._held if path not in known]
        if new:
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


def call_watching_entropy(
    warn: Callable[[str], None], function: Callable[..., T], *args: object
) -> T:
    """Call `function`, and `warn` if it makes a generator that the system seeds."""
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
        # This is for the report, and stays until the fetcher takes it.
        self.note: str | None = None

    def call(self, read: Callable[[Any], T], indices: Any) -> T:
        self._batches += 1
        # The first batch may open files and keep them, which changes no sample.
        if self._is_done or self._batches == 1 or not is_watched(self._batches):
            return read(indices)
        self._try_step(self._take_snapshot)
        samples = read(indices)
        self._try_step(self._compare)
        return samples

    def _take_snapshot(self) -> None:
        if self._watch is None:
            self._watch = DatasetWatch(self._dataset, is_thorough=True)
        self._watch.accept()

    def _compare(self) -> None:
        if self._watch is None:
            return
        path = self._watch.change()
        if path:
            self._is_done = True
            self.note = (
                f"{path} changes while samples load, so if they depend on it, they also depend "
                "on the number of workers and on where a run was resumed"
            )

    def _try_step(self, step: Callable[[], None]) -> None:
        """Run `step`, and stop watching if it raises. A failed inspection must not fail a batch."""
        try:
            step()
        except Exception:
            interrupts.pass_on()
            self._is_done = True
