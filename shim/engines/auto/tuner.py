"""num_workers="auto": choosing a count from the timings of the batches that the loop asks for.

Batches are timed in windows. After each, a model predicts the time for a batch at every count,
and what has lately been measured at a count overrides the model. So a wrong guess costs one window.
"""

import multiprocessing

from shim.memory import limits

# What it costs each side to pass a batch from a worker, and to start and end one worker.
_HANDOVER_SECONDS, _START_SECONDS = 1e-4, 0.02
# A larger process takes longer to fork and to end, and its worker has more pages to fault in.
_START_SECONDS_A_BYTE = 0.1 / (1 << 30)
# Workers that only just keep up on average make the loop wait for every slow batch.
_HEADROOM = 1.15
# A batch can take up to this many times as long in a worker, which shares caches and copies pages.
_MOST_SLOWDOWN = 3
# Counts that are this close are equally good, and the smaller one wins.
_TIE = 1.04
# Windows double from the first length to the second, so early choices are quick, later ones sure.
_FIRST_WINDOW, _LONGEST_WINDOW = 0.05, 2.0
# How long a measurement is trusted. This doubles with each change, which makes trials ever rarer.
_FIRST_MEMORY = 5.0
# Workers that mostly wait may outnumber the CPUs: up to the larger of these, and by such steps.
_MOST, _MOST_FOR_A_CPU, _STEP = 64, 2, 8
# The training process holds a socket and two pipe ends for each worker, and more as it starts one.
_DESCRIPTORS_A_WORKER = 4
_LEAST_WORKER_BYTES, _BATCHES_IN_A_WORKER = 64 << 20, 4


class Tuner:
    """One loader's, for all its epochs. Its clock is the sum of the times that it is given."""

    def __init__(self, requested: int, least: int, cpus: int | None = None) -> None:
        self._cpus = cpus or limits.cpus()
        self._counts = range(least, max(_MOST, _MOST_FOR_A_CPU * self._cpus, requested) + 1)
        if multiprocessing.current_process().daemon and not least:
            self._counts = range(1)  # It may have no children.
        self.requested = self.count = min(max(requested, least), self._counts[-1])
        self.largest_batch = 0  # In bytes.
        self.has_run_inline = False  # This is whether there were no workers at the last start.
        self.longest_work = 0.0
        self.why: str | None = None  # Why the count is not free to change.
        self.batches_to_a_start: int | None = None  # None: workers start only once.
        self._window, self._memory, self._now = _FIRST_WINDOW, _FIRST_MEMORY, 0.0
        self._least_start = max(_START_SECONDS, _START_SECONDS_A_BYTE * limits.private_bytes())
        self._start_seconds = self._least_start
        # For each count that has been tried: the time for a batch, and until when that holds.
        self._measured: dict[int, tuple[float, float]] = {}
        # Likewise how far workers fell short of the model, which would go for any number of them.
        self._shortfall = 1.0, 0.0
        self._inline_work = float("inf")  # For a batch, when there were last no workers.
        self.move_to(self.count)

    def move_to(self, count: int) -> None:
        self.count = count
        self._batches = 0
        self._consumer = self._waited = self._work = self._idle = 0.0

    def stay_at(self, count: int, why: str) -> None:
        self._counts, self.requested, self.why = range(count, count + 1), count, why
        self.move_to(count)

    def keep_a_worker(self) -> None:
        self._counts = range(1, self._counts.stop)
        self.move_to(1)

    def note_start(self, seconds: float) -> None:
        """The first batch from the workers came so much later than its own work explains."""
        self._start_seconds = max(seconds / self.count, self._least_start)

    def note(self, consumer: float, waited: float, work: float, idle: float = 0.0) -> None:
        """The `consumer` took so long, then `waited` for a batch that took `work` to make.

        `idle` is the part of that work which was a wait, and `work` leaves out any for a CPU.
        """
        self._batches += 1
        self._consumer += consumer
        self._waited += waited
        self._work += work
        self._idle += idle
        if self._consumer + self._waited > self._window and self._batches > 2 * self.count + 1:
            self._now += self._consumer + self._waited
            self._window = min(2 * self._window, _LONGEST_WINDOW)
            best = self._best()
            self._memory *= 1 + (best != self.count)
            self.move_to(best)

    def _best(self) -> int:
        consumer, work = self._consumer / self._batches, self._work / self._batches
        computing = work - self._idle / self._batches
        # A queue that was full when the window began makes workers look quicker than they are.
        pace = max(consumer + self._waited / self._batches, work / max(self.count, 1))
        before = self._measured.get(self.count)
        if before is not None and not before[0] / 2 < pace < before[0] * 2:
            self._measured.clear()  # The loop or the data has changed.
        self._measured[self.count] = pace, self._now + self._memory
        if not self.count:
            self._inline_work = work

        def modelled(count: int) -> float:
            if not count:
                return consumer + min(work, max(self._inline_work, work / _MOST_SLOWDOWN))
            # The loop, the workers or the CPUs that they share may be what sets the pace.
            each = (work + _HANDOVER_SECONDS) / count
            each = max(each, _HEADROOM * min(each, consumer))
            shared = (computing + 4 * _HANDOVER_SECONDS) / self._cpus
            return max(consumer + _HANDOVER_SECONDS, each, shared)

        if self.count:
            self._shortfall = max(pace / modelled(self.count), 1.0), self._now + self._memory
        factor = self._shortfall[0] if self._shortfall[1] > self._now else 1.0

        def with_start(count: int, seconds: float) -> float:
            return seconds + count * self._start_seconds / (self.batches_to_a_start or float("inf"))

        def expected(count: int) -> float:
            seconds, until = self._measured.get(count, (0.0, 0.0))
            if until <= self._now:
                seconds = modelled(count) * (factor if count else 1.0)
            return with_start(count, seconds)

        most = max(self._cpus, self.requested, self._most_that_wait(work, computing))
        # Above the number of CPUs a trial is dear, so only doublings are tried.
        doublings = {self._cpus << power for power in range(most.bit_length())} | {self.requested}
        counts = [n for n in self._counts if n <= self._cpus or (n <= most and n in doublings)]
        most_open = self._most_with_descriptors()
        counts = [count for count in counts if count <= most_open]
        costs = {count: expected(count) for count in counts}
        # However old it is, the pace of the caller's own count is the one to beat.
        if (callers := self._measured.get(self.requested)) and self.count != self.requested:
            costs[self.requested] = min(
                costs[self.requested], with_start(self.requested, callers[0])
            )
        return next(count for count, cost in costs.items() if cost <= _TIE * min(costs.values()))

    def _most_with_descriptors(self) -> float:
        """As many as take half of the file descriptors that are free without any workers."""
        free = limits.descriptors_left() + _DESCRIPTORS_A_WORKER * self.count
        return max(free / 2 / _DESCRIPTORS_A_WORKER, self.requested)

    def _most_that_wait(self, work: float, computing: float) -> int:
        """As many as would keep the CPUs busy, and fit in half of the free memory."""
        useful = round(self._cpus * work / max(computing, _HANDOVER_SECONDS))
        if useful <= self._cpus:
            return 0
        each = max(limits.private_bytes(), _LEAST_WORKER_BYTES)
        each += _BATCHES_IN_A_WORKER * self.largest_batch
        fitting = limits.available_bytes() // limits.local_ranks() // 2 // each
        return min(useful, max(fitting, self.count), _STEP * max(self.count, self._cpus))
