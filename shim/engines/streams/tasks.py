"""The training process's books on one epoch of an iterable dataset."""

from collections.abc import Callable, Collection

from shim.fetch.result import Outcome, place_after
from shim.fetch.stream_state import Mark, Place, Snapshot
from shim.sampling import sharding
from shim.sampling.plan import Job, Listener
from shim.sampling.sharding import Share


class StreamBook:
    """Writes the jobs for each reader of a stream, and notes what comes back."""

    def __init__(self, start: Mark, to_load: Collection[int], listener: Listener) -> None:
        """The readers in `to_load` are not at `start`, and have to be brought there."""
        self._start, self._to_load, self._listener = start, to_load, listener
        self.share: Share | None = None  # Set if every rank reads this stream, and keeps a part.
        self.turn = start.turn
        self.places = list(start.places)
        # Without workers: gives a snapshot from after so many jobs, if the dataset is just there.
        self.take_snapshot: Callable[[int], Snapshot | None] | None = None
        self._sent = [place.taken for place in start.places]
        self._digests: dict[int, str | None] = {}

    @property
    def active(self) -> list[bool]:
        return [place.active for place in self.places]

    def places_to_go_to(self) -> list[Place]:
        starts = enumerate(self._start.places)
        return [p if reader in self._to_load and p.active else Place() for reader, p in starts]

    def job_for(self, reader: int) -> Job:
        self._sent[reader] += 1
        return Job(self._sent[reader] - 1, self.share)

    def note(self, outcome: Outcome) -> None:
        """Take in an outcome, in the order of delivery, and give it its `mark`."""
        reader, facts, places = outcome.worker, outcome.facts, self.places
        places[reader] = place_after(places[reader], outcome.kind, facts)
        self.turn = (reader + 1) % len(places)
        outcome.mark = Mark(tuple(places), self.turn, self.share is not None)
        if facts is not None and not places[reader].active:
            self.count(outcome)
        if facts is not None and facts.digest is not None:
            self._compare(reader, facts.digest)
        for text in outcome.news.notices if outcome.news else ():
            self._listener.notify(text)

    def refreshed(self, mark: Mark) -> Mark:
        """Return `mark` with a snapshot from that very point, if one can be taken now."""
        place = mark.places[0]
        if self.take_snapshot is None or (place.snapshot and place.snapshot.taken == place.taken):
            return mark
        if snapshot := self.take_snapshot(place.taken):
            self.places[0] = self.places[0]._replace(snapshot=snapshot)
        newest = self.places[0].snapshot
        is_behind = newest is not None and newest.taken <= place.taken
        return mark._replace(places=(place._replace(snapshot=newest),)) if is_behind else mark

    def next_start(self, may_ask: bool) -> tuple[Mark, set[int]]:
        """The arguments for the next epoch's book, if it has these same readers."""
        mark = Mark(tuple(self.places))
        if may_ask and not self.places[0].active:
            mark = self.refreshed(mark)
        places = tuple(Place(snapshot=place.end_of_last_pass) for place in mark.places)
        starts = self._start.places
        return Mark(places), {each for each in self._to_load if self.places[each] is starts[each]}

    def count(self, outcome: Outcome) -> None:
        if (facts := outcome.facts) is not None:
            self._listener.drop(facts.dropped, of_any_rank=facts.dropped_by_all)
            if facts.uneven and self.share is not None:
                self._listener.notify(sharding.uneven_notice(self.share.world))

    def _compare(self, reader: int, digest: str) -> None:
        self._digests[reader] = digest
        count = len(self.places)
        if len(self._digests) == count > 1 and len(set(self._digests.values())) == 1:
            self._listener.notify(
                f"All {count} workers begin this IterableDataset with the same rows, so each row "
                f"is likely to come {count} times. Split the stream in __iter__ by "
                "torch.utils.data.get_worker_info(), or use one worker."
            )
