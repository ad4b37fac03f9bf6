"""Choosing the worker count for num_workers="auto", from the timings of the loop's batches.

Batches are timed in windows. After each, a model predicts the time for a batch at every count,
and what has lately been measured at a count overrides the model. So a wrong guess costs one window.
"""

import math
import multiprocessing
from typing import NamedTuple

from shim.memory import limits

# Passing a batch from a worker costs this long, both in the worker and in the training process.
_HANDOVER_SECONDS = 1e-4
# Starting and ending one worker costs at least this long.
_START_SECONDS = 0.02
# A larger process takes longer to fork and to end, and its worker has more pages to fault in.
_START_SECONDS_PER_BYTE = 0.1 / (1 << 30)
# Workers that only just keep up on average make the loop wait for every slow batch.
_HEADROOM = 1.15
# A batch can take up to this many times as long in a worker, which shares caches and copies pages.
_MAX_SLOWDOWN = 3
# Counts whose costs are within this factor are equally good, and the smaller count wins.
_TIE = 1.04
# Windows double from the first length to the longest, so early choices are quick, later ones sure.
_FIRST_WINDOW_SECONDS = 0.05
_LONGEST_WINDOW_SECONDS = 2.0
# A measurement is trusted for this long at first. The time doubles with each change of the count,
# which makes trials ever rarer.
_FIRST_TRUST_SECONDS = 5.0
# Workers that mostly wait may outnumber the CPUs, up to the larger of these two limits.
_MAX_WORKERS = 64
_MAX_WORKERS_PER_CPU = 2
# The number of such workers grows by at most this factor at a time.
_MAX_GROWTH = 8
# The training process holds a socket and two pipe ends for each worker, and more as it starts one.
_DESCRIPTORS_PER_WORKER = 4
# A worker is taken to need at least this much memory, and room for this many batches besides.
_MIN_WORKER_BYTES = 64 << 20
_BATCHES_PER_WORKER = 4


class _Measurement(NamedTuple):
    value: float
    expires_at: float  # This is a time on the tuner's clock.


class Tuner:
    """Chooses one loader's worker count, over all of its epochs.

    Its clock is the sum of the times that it is given.
    """

    def __init__(self, requested: int, least: int, cpus: int | None = None) -> None:
        self._cpus = cpus or limits.cpus()
        most = max(_MAX_WORKERS, _MAX_WORKERS_PER_CPU * self._cpus, requested)
        self._counts = range(least, most + 1)
        if multiprocessing.current_process().daemon and not least:
            self._counts = range(1)  # A daemon process may have no children.
        self.requested = min(max(requested, least), self._counts[-1])
        self.count = self.requested
        self.largest_batch = 0  # The size is in bytes.
        self.has_run_inline = False  # This is whether there were no workers at the last start.
        self.longest_work = 0.0
        self.why: str | None = None  # This says why the count is not free to change.
        # Workers are started anew after this many batches, or only once if it is None.
        self.batches_to_a_start: int | None = None
        self._window_seconds = _FIRST_WINDOW_SECONDS
        self._trust_seconds = _FIRST_TRUST_SECONDS
        self._now = 0.0
        self._least_start = max(_START_SECONDS, _START_SECONDS_PER_BYTE * limits.private_bytes())
        self._start_seconds = self._least_start
        # This has the seconds for a batch at each count that has been tried.
        self._measured: dict[int, _Measurement] = {}
        # Workers were slower than the model by this factor, which would hold for any count of them.
        self._shortfall = _Measurement(1.0, 0.0)
        # Making a batch took this many seconds when there were last no workers.
        self._inline_work = math.inf
        self.move_to(self.count)

    def move_to(self, count: int) -> None:
        """Set the count, and begin a new window of timings."""
        self.count = count
        self._batches = 0
        self._consumer = 0.0
        self._waited = 0.0
        self._work = 0.0
        self._idle = 0.0

    def stay_at(self, count: int, why: str) -> None:
        """Fix the count for good. `why` is the reason that the report gives."""
        self._counts = range(count, count + 1)
        self.requested = count
        self.why = why
        self.move_to(count)

    def keep_a_worker(self) -> None:
        self._counts = range(1, self._counts.stop)
        self.move_to(1)

    def note_start(self, seconds: float) -> None:
        """Record how much later the workers' first batch came than its own work explains."""
        self._start_seconds = max(seconds / self.count, self._least_start)

    def note(self, consumer: float, waited: float, work: float, idle: float = 0.0) -> None:
        """Record the timings of one batch, and choose a count if that completes a window.

        Args:
            consumer: The seconds that the loop spent before it asked for the batch.
            waited: The seconds that the loop then waited for it.
            work: The seconds that it took to make, without any time spent waiting for a CPU.
            idle: The part of `work` that was spent waiting for something else, such as a disk.
        """
        self._batches += 1
        self._consumer += consumer
        self._waited += waited
        self._work += work
        self._idle += idle
        elapsed = self._consumer + self._waited
        if elapsed > self._window_seconds and self._batches > 2 * self.count + 1:
            self._now += elapsed
            self._window_seconds = min(2 * self._window_seconds, _LONGEST_WINDOW_SECONDS)
            best = self._best_count()
            if best != self.count:
                self._trust_seconds *= 2
            self.move_to(best)

    def _best_count(self) -> int:
        """Record the pace of the window that has ended, and return the count for the next one."""
        consumer = self._consumer / self._batches
        work = self._work / self._batches
        computing = work - self._idle / self._batches
        # A queue that was full when the window began makes workers look quicker than they are.
        pace = max(consumer + self._waited / self._batches, work / max(self.count, 1))
        before = self._measured.get(self.count)
        if before is not None and not before.value / 2 < pace < before.value * 2:
            self._measured.clear()  # The loop or the data has changed.
        expires_at = self._now + self._trust_seconds
        self._measured[self.count] = _Measurement(pace, expires_at)
        if not self.count:
            self._inline_work = work

        def modelled_pace(count: int) -> float:
            if not count:
                inline_work = max(self._inline_work, work / _MAX_SLOWDOWN)
                return consumer + min(work, inline_work)
            # The loop, the workers or the CPUs that they share may be what sets the pace.
            loop_pace = consumer + _HANDOVER_SECONDS
            worker_pace = (work + _HANDOVER_SECONDS) / count
            worker_pace = max(worker_pace, _HEADROOM * min(worker_pace, consumer))
            cpu_pace = (computing + 4 * _HANDOVER_SECONDS) / self._cpus
            return max(loop_pace, worker_pace, cpu_pace)

        if self.count:
            shortfall = max(pace / modelled_pace(self.count), 1.0)
            self._shortfall = _Measurement(shortfall, expires_at)

        def expected_pace(count: int) -> float:
            measured = self._measured.get(count)
            if measured is not None and measured.expires_at > self._now:
                return measured.value
            if count and self._shortfall.expires_at > self._now:
                return modelled_pace(count) * self._shortfall.value
            return modelled_pace(count)

        costs = {
            count: expected_pace(count) + self._start_cost(count)
            for count in self._candidate_counts(work, computing)
        }
        # However old it is, the pace of the caller's own count is the one to beat.
        requested_pace = self._measured.get(self.requested)
        if requested_pace is not None and self.count != self.requested:
            measured_cost = requested_pace.value + self._start_cost(self.requested)
            costs[self.requested] = min(costs[self.requested], measured_cost)
        good_enough = _TIE * min(costs.values())
        return next(count for count, cost in costs.items() if cost <= good_enough)

    def _start_cost(self, count: int) -> float:
        """Return each batch's share of the seconds that it takes to start `count` workers."""
        batches = self.batches_to_a_start or math.inf
        return count * self._start_seconds / batches

    def _candidate_counts(self, work: float, computing: float) -> list[int]:
        """Return the counts that may be tried, smallest first."""
        most = max(self._cpus, self.requested, self._most_waiting_workers(work, computing))
        # Above the number of CPUs a trial is expensive, so only doublings are tried.
        doublings = {self._cpus << power for power in range(most.bit_length())}
        above_cpus = {count for count in doublings if count <= most}
        above_cpus.add(self.requested)
        counts = [count for count in self._counts if count <= self._cpus or count in above_cpus]
        most_with_descriptors = self._most_with_descriptors()
        return [count for count in counts if count <= most_with_descriptors]

    def _most_with_descriptors(self) -> float:
        """Return how many workers take half of the file descriptors that are free without any."""
        free = limits.descriptors_left() + _DESCRIPTORS_PER_WORKER * self.count
        return max(free / 2 / _DESCRIPTORS_PER_WORKER, self.requested)

    def _most_waiting_workers(self, work: float, computing: float) -> int:
        """Return how many workers would keep the CPUs busy, and fit in half of the free memory."""
        useful = round(self._cpus * work / max(computing, _HANDOVER_SECONDS))
        if useful <= self._cpus:
            return 0
        worker_bytes = max(limits.private_bytes(), _MIN_WORKER_BYTES)
        worker_bytes += _BATCHES_PER_WORKER * self.largest_batch
        fitting = limits.available_bytes() // limits.local_ranks() // 2 // worker_bytes
        growth_limit = _MAX_GROWTH * max(self.count, self._cpus)
        return min(useful, max(fitting, self.count), growth_limit)
