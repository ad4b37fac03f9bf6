"""The training process's books on one epoch of an iterable dataset."""

from typing import Any

from shim.engine import wire
from shim.engine.outcome import Kind, Outcome
from shim.sampling import partition
from shim.sampling.partition import Share
from shim.sampling.plan import Job, Listener

PROBE = -1  # The position of a job that only looks at the first rows.


class _Pickled(bytes):
    """A dataset's state. Most are never asked for, so they are unpickled only on demand."""


class StreamBook:
    """Writes the jobs for each reader of a stream, and notes what comes back.

    A reader is a worker, or the training process itself.
    """

    def __init__(self, readers: int, mark: dict[str, Any] | None, listener: Listener) -> None:
        self._listener = listener
        self.share: Share | None = None  # Set if every rank reads this stream, and keeps a part.
        self.turn: int = mark["turn"] if mark else 0
        self._taken: list[int] = list(mark["taken"]) if mark else [0] * readers
        self.active: list[bool] = list(mark["active"]) if mark else [True] * readers
        self.states: list[bytes | None] = [None] * readers
        if mark:
            # A reader that has finished would keep its state for the next epoch.
            saved = zip(self.active, mark["states"], strict=True)
            self.states = [wire.dumps(s) if live and s is not None else None for live, s in saved]
        self._sent = list(self._taken)
        self._digests: dict[int, str | None] = {}

    def job_for(self, reader: int) -> Job:
        self._sent[reader] += 1
        return Job(self._sent[reader] - 1, self.share)

    def note(self, outcome: Outcome) -> None:
        """Take in an outcome, in the order of delivery, and give it its `mark`."""
        reader, facts = outcome.worker, outcome.facts
        self._taken[reader] += 1
        self.turn = (reader + 1) % len(self._taken)
        self.states[reader] = None if facts is None else facts.state
        if facts is not None:
            self.active[reader] = not (facts.exhausted or outcome.kind is Kind.END)
            self.count(outcome)
            if facts.digest is not None:
                self._compare(reader, facts.digest)
        readers = zip(self.active, self._taken, self.states, strict=True)
        if any(self.states) and all(
            state or not (live and taken) for live, taken, state in readers
        ):
            outcome.mark = {
                "turn": self.turn,
                "taken": list(self._taken),
                "active": list(self.active),
                "dealt": self.share is not None,
                "states": [each and _Pickled(each) for each in self.states],
            }

    def count(self, outcome: Outcome) -> None:
        if (facts := outcome.facts) is not None:
            self._listener.drop(facts.dropped, of_any_rank=facts.dropped_by_all)
            if facts.uneven and self.share is not None:
                self._listener.notify(partition.uneven_notice(self.share.world))

    def _compare(self, reader: int, digest: str) -> None:
        self._digests[reader] = digest
        count = len(self._taken)
        if len(self._digests) == count > 1 and len(set(self._digests.values())) == 1:
            self._listener.notify(
                f"All {count} workers begin this IterableDataset with the same rows, so each row "
                f"is likely to come {count} times. Split the stream in __iter__ by "
                "torch.utils.data.get_worker_info(), or use one worker."
            )


def stored(mark: dict[str, Any]) -> dict[str, Any]:
    """Return a mark as a loader state holds it: with the dataset's states, not their pickles."""
    states = [wire.loads(each) if isinstance(each, _Pickled) else each for each in mark["states"]]
    return {**mark, "states": states}
