"""The training process's books on one epoch of an iterable dataset."""

from collections.abc import Callable, Collection

from shim.fetch.result import FetchResult, place_after
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.sampling import sharding
from shim.sampling.plan import BatchTask, DropReporter
from shim.sampling.sharding import Shard


class StreamTasks:
    """Writes the tasks for each reader of a stream, and notes what comes back."""

    def __init__(
        self, start: StreamState, to_load: Collection[int], reporter: DropReporter
    ) -> None:
        """The readers in `to_load` are not at `start`, and have to be brought there."""
        self._start, self._to_load, self._reporter = start, to_load, reporter
        self.shard: Shard | None = None  # Set if every rank reads this stream, and keeps a part.
        self.turn = start.turn
        self.places = list(start.places)
        # Without workers: gives a snapshot from after so many tasks, if the dataset is just there.
        self.take_snapshot: Callable[[int], Snapshot | None] | None = None
        self._sent = [place.taken for place in start.places]
        self._digests: dict[int, str | None] = {}

    @property
    def active(self) -> list[bool]:
        return [place.active for place in self.places]

    def places_to_go_to(self) -> list[ReaderState]:
        starts = enumerate(self._start.places)
        return [
            p if reader in self._to_load and p.active else ReaderState() for reader, p in starts
        ]

    def task_for(self, reader: int) -> BatchTask:
        self._sent[reader] += 1
        return BatchTask(self._sent[reader] - 1, self.shard)

    def note(self, result: FetchResult) -> None:
        """Take in a result, in the order of delivery, and give it its `mark`."""
        reader, info, places = result.worker, result.info, self.places
        places[reader] = place_after(places[reader], result.kind, info)
        self.turn = (reader + 1) % len(places)
        result.mark = StreamState(tuple(places), self.turn, self.shard is not None)
        if info is not None and not places[reader].active:
            self.count(result)
        if info is not None and info.digest is not None:
            self._compare(reader, info.digest)
        for text in result.diagnostics.notices if result.diagnostics else ():
            self._reporter.notify(text)

    def refreshed(self, mark: StreamState) -> StreamState:
        """Return `mark` with a snapshot from that very point, if one can be taken now."""
        place = mark.places[0]
        if self.take_snapshot is None or (place.snapshot and place.snapshot.taken == place.taken):
            return mark
        if snapshot := self.take_snapshot(place.taken):
            self.places[0] = self.places[0]._replace(snapshot=snapshot)
        newest = self.places[0].snapshot
        is_behind = newest is not None and newest.taken <= place.taken
        return mark._replace(places=(place._replace(snapshot=newest),)) if is_behind else mark

    def next_start(self, may_ask: bool) -> tuple[StreamState, set[int]]:
        """The arguments for the next epoch's book, if it has these same readers."""
        mark = StreamState(tuple(self.places))
        if may_ask and not self.places[0].active:
            mark = self.refreshed(mark)
        places = tuple(ReaderState(snapshot=place.end_of_last_pass) for place in mark.places)
        starts = self._start.places
        return StreamState(places), {
            each for each in self._to_load if self.places[each] is starts[each]
        }

    def count(self, result: FetchResult) -> None:
        if (info := result.info) is not None:
            self._reporter.drop(info.dropped, of_any_rank=info.dropped_by_all)
            if info.uneven and self.shard is not None:
                self._reporter.notify(sharding.uneven_notice(self.shard.world))

    def _compare(self, reader: int, digest: str) -> None:
        self._digests[reader] = digest
        count = len(self.places)
        if len(self._digests) == count > 1 and len(set(self._digests.values())) == 1:
            self._reporter.notify(
                f"All {count} workers begin this IterableDataset with the same rows, so each row "
                f"is likely to come {count} times. Split the stream in __iter__ by "
                "torch.utils.data.get_worker_info(), or use one worker."
            )
