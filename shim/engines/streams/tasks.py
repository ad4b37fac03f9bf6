"""The tasks of one pass over an iterable dataset, and where each of its readers has got to."""

from collections.abc import Callable, Collection

from shim.fetch.result import FetchResult, state_after
from shim.fetch.stream_state import ReaderState, Snapshot, StreamState
from shim.sampling import sharding
from shim.sampling.plan import PROBE, BatchTask, DropCounter, DropReporter
from shim.sampling.sharding import Shard


class StreamTasks:
    is_sampled = False

    def __init__(self, start: StreamState, to_load: Collection[int] = ()) -> None:
        """The readers in `to_load` are not at `start`, and have to be brought there."""
        self.start = start
        self._to_load = to_load
        self.reporter: DropReporter = DropCounter()
        # It is set if every rank reads this stream, and keeps a part.
        self.shard: Shard | None = None
        self.turn = start.turn
        self.readers = list(start.readers)
        self.finished = {index for index, reader in enumerate(self.readers) if not reader.active}
        # Without workers, this takes a snapshot, if the dataset has done just so many tasks.
        self.take_snapshot: Callable[[int], Snapshot | None] | None = None
        self.state_errors: list[str] = []  # These say why a reader has no recent snapshot.
        self._sent = [reader.taken for reader in start.readers]
        self._digests: dict[int, str | None] = {}

    def starts_to_load(self) -> list[ReaderState]:
        starts = enumerate(self.start.readers)
        return [each if i in self._to_load and each.active else ReaderState() for i, each in starts]

    def next_task(self, worker: int) -> BatchTask:
        self._sent[worker] += 1
        return BatchTask(self._sent[worker] - 1, self.shard)

    def on_result(self, result: FetchResult) -> None:
        """Take in a result, in the order of delivery, and give it its `stream_state`."""
        task = result.task
        result.task = None
        if task is not None and task.position == PROBE:
            return
        worker = result.worker
        info = result.info
        readers = self.readers
        reader = state_after(readers[worker], result)
        readers[worker] = reader
        self.turn = (worker + 1) % len(readers)
        result.stream_state = StreamState(tuple(readers), self.turn, self.shard is not None)
        if info is not None and info.state_errors:
            self.state_errors = list(info.state_errors)
        if info is not None and info.checksum:
            result.fingerprint = f"crc:{info.checksum:x}"
        if not reader.active:
            self.finished.add(worker)
            self.count_drops(result)
        if info is not None and info.digest is not None:
            self._compare(worker, info.digest)
        for text in result.diagnostics.get("warnings", ()) if result.diagnostics else ():
            self.reporter.notify(text)

    def refreshed(self, state: StreamState) -> StreamState:
        """Return `state` with a snapshot from that very point, if one can be taken now."""
        reader = state.readers[0]
        is_fresh = reader.snapshot and reader.snapshot.taken == reader.taken
        if self.take_snapshot is None or is_fresh:
            return state
        if snapshot := self.take_snapshot(reader.taken):
            self.readers[0] = self.readers[0]._replace(snapshot=snapshot)
        newest = self.readers[0].snapshot
        is_behind = newest is not None and newest.taken <= reader.taken
        return state._replace(readers=(reader._replace(snapshot=newest),)) if is_behind else state

    def next_start(self, may_ask: bool) -> tuple[StreamState, set[int]]:
        """Return the arguments for the next pass's tasks, if it has these same readers."""
        state = StreamState(tuple(self.readers))
        starts = self.start.readers
        ends = (self.refreshed(state) if may_ask else state).readers
        unread = {each for each in self._to_load if self.readers[each] is starts[each]}
        return StreamState(tuple(ReaderState(snapshot=e.end_of_last_pass) for e in ends)), unread

    def count_drops(self, result: FetchResult) -> None:
        if (info := result.info) is not None:
            self.reporter.drop(info.dropped, of_any_rank=info.dropped_by_all)
            if info.uneven and self.shard is not None:
                self.reporter.notify(sharding.uneven_notice(self.shard.world))

    def _compare(self, reader: int, digest: str) -> None:
        self._digests[reader] = digest
        count = len(self.readers)
        if len(self._digests) == count > 1 and len(set(self._digests.values())) == 1:
            self.reporter.notify(
                f"All {count} workers begin this IterableDataset with the same rows, so each row "
                f"is likely to come {count} times. Split the stream in __iter__ by "
                "torch.utils.data.get_worker_info(), or use one worker."
            )
