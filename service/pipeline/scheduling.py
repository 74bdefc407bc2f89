"""Shares threads and the network between requests, cameras and jobs: pauses, dynamic batching and the decoder pool."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from gaitdef.model.concurrency import Cancelled, checkpoint, use_checkpoint_handler

_MAX_PAUSE_SECONDS = 0.75  # in one burst. A short request should end within it
_MAX_PAUSED_FRACTION = 0.75  # of the time, on average, so that no load stops long work
_MAX_CAMERA_LAG_SECONDS = 0.5  # past it a camera no longer pauses, and jobs pause for it

_THREAD_COUNT = 8  # each may hold a decoded upload, so this bounds memory too
_MAX_SIMILAR_JOBS = 4  # the most threads for one key's uploads of similar size, which leaves some for other requests
_SIZE_RATIO = 4  # running uploads over this many times a job's size do not count towards its `_MAX_SIMILAR_JOBS`
_LONG_JOB_SECONDS = 0.1
_RUN_TIME_RATIO = 8  # a long job pauses for jobs that have decoded for this many times less time
_PAUSE_POLL, _CONDITION_POLL = 0.005, 0.02  # seconds


class TimeSlice:
    """A token bucket that limits the pauses of one piece of long work. Its threads may share it."""

    def __init__(self) -> None:
        self._refilled_at = 0.0  # when the bucket will be full again, if there is no further pause
        self._pause_lock = threading.Lock()

    @property
    def is_over(self) -> bool:
        """Whether the work has run for long enough to be paused again."""
        return self._refilled_at - time.monotonic() < _MAX_PAUSE_SECONDS * (1 / _MAX_PAUSED_FRACTION - 1)

    @contextmanager
    def yield_slice(self) -> Iterator[None]:
        """Counts the block's duration as a pause."""
        start_time = time.monotonic()
        yield
        self._refilled_at = max(self._refilled_at, start_time) + (time.monotonic() - start_time) / _MAX_PAUSED_FRACTION

    def pause_while(self, condition: Callable[[], bool]) -> None:
        """Blocks until `condition` is false or the bucket is empty."""
        with self._pause_lock:  # other threads wait here, so that a pause is counted once
            while self.is_over and condition():
                with self.yield_slice():
                    time.sleep(_PAUSE_POLL)


# Dynamic batching on one thread. Walks use it to share a forward pass, and audit rows to share a commit.
# It never waits for a batch to fill: a lone item is served at once, and batches grow under load.
# An item is "long" if it costs more than the budget of a whole batch. At each checkpoint in a long item's work, the
# thread drops the item if it was cancelled. Otherwise it may pause it to serve queued items that cost at most half as
# much.


@dataclass(eq=False)
class _Entry[Item, Result]:
    item: Item
    cost: int
    future: Future[Result] = field(default_factory=Future)  # pending until it has a result, so it can be cancelled


class Batcher[Item, Result]:
    def __init__(
        self,
        name: str,
        process_batch: Callable[[list[Item]], Iterable[Result]],
        budget: int,
        cost: Callable[[Item], int] = lambda _: 1,
        shared_faults: tuple[type[Exception], ...] = (),
        first: Callable[[], None] = lambda: None,
    ) -> None:
        """`process_batch` maps a batch of items to their results, and `budget` limits the total `cost` of a batch.

        When a batch fails, its items are retried one by one, unless the error is one of `shared_faults`, which no
        single item causes.

        `first` runs on the batcher's thread before this returns. Use it to set up per-thread state, such as thread
        pools and CUDA.
        """
        self._process_batch, self._budget, self._get_cost, self._shared_errors = (
            process_batch,
            budget,
            cost,
            shared_faults,
        )
        self._queue: dict[Future[Result], _Entry[Item, Result]] = {}  # in order of arrival
        self._lock = threading.Lock()
        self._is_draining = False
        self._executor = ThreadPoolExecutor(1, name)
        self._executor.submit(first).result()

    def submit(self, item: Item) -> Future[Result]:
        entry: _Entry[Item, Result] = _Entry(item, self._get_cost(item))
        entry.future.add_done_callback(self._remove_entry)
        with self._lock:
            if not self._is_draining:
                self._executor.submit(self._drain_queue)
                self._is_draining = True
            self._queue[entry.future] = entry
        return entry.future

    async def __call__(self, item: Item) -> Result:
        return await asyncio.wrap_future(self.submit(item))

    def compute_backlog(self, item: Item) -> int:
        """The cost of the queued items that this one would have to wait for."""
        item_cost = self._get_cost(item)
        with self._lock:
            return sum(entry.cost for entry in self._queue.values() if item_cost > self._get_interrupt_limit(entry))

    def close(self) -> None:
        """Blocks until every queued item has been processed."""
        self._executor.shutdown()

    def _remove_entry(self, future: Future[Result]) -> None:
        with self._lock:
            self._queue.pop(future, None)

    def _get_interrupt_limit(self, entry: _Entry[Item, Result]) -> int:
        """The highest cost of an item that may interrupt this entry. It is 0 unless the entry is long."""
        return entry.cost // 2 if entry.cost > self._budget else 0

    def _drain_queue(self) -> None:
        while True:
            with self._lock:
                batch = self._pop_batch(inf)
                self._is_draining = bool(batch)
            if not batch:
                return
            self._run_batch(batch)

    def _pop_batch(self, max_cost: float) -> list[_Entry[Item, Result]]:
        """The next batch among the entries that cost no more than `max_cost`. Call it with the lock held."""
        batch: list[_Entry[Item, Result]] = []
        total_cost = 0
        for entry in self._queue.values():
            if entry.cost <= max_cost:
                total_cost += entry.cost
                if batch and total_cost > self._budget:
                    break
                batch.append(entry)
        for entry in batch:
            del self._queue[entry.future]
        return batch

    def _handle_checkpoint(self, long_entry: _Entry[Item, Result], time_slice: TimeSlice) -> None:
        if long_entry.future.cancelled():
            raise Cancelled
        if time_slice.is_over:
            with self._lock:
                batch = self._pop_batch(self._get_interrupt_limit(long_entry))
            if batch:
                with time_slice.yield_slice():
                    self._run_batch(batch)

    def _run_batch(self, batch: list[_Entry[Item, Result]]) -> None:
        try:
            # A long entry is always alone in its batch.
            with use_checkpoint_handler(
                partial(self._handle_checkpoint, batch[0], TimeSlice()) if self._get_interrupt_limit(batch[0]) else None
            ):
                results = list(zip(batch, self._process_batch([entry.item for entry in batch]), strict=True))
        except Cancelled:
            return
        except Exception as error:
            is_final_failure = len(batch) == 1 or isinstance(error, self._shared_errors)
            for entry in batch:
                if not is_final_failure:  # retry each item alone, so that one bad item does not fail the others
                    self._run_batch([entry])
                elif entry.future.set_running_or_notify_cancel():
                    entry.future.set_exception(error)
        else:
            for entry, result in results:
                if entry.future.set_running_or_notify_cancel():
                    entry.future.set_result(result)


# The thread pool that decodes uploads, scheduled so that long uploads do not delay short ones.
# Decoding time cannot be known in advance, so a job counts as long once it has run for `_LONG_JOB_SECONDS`. A long job
# no longer counts against the limit of one job per core, and it pauses at its checkpoints while a much shorter request
# is in progress. A thread's CPU time would not do: a video's is nearly all spent on FFmpeg's and the tracker's threads.


@dataclass(eq=False)
class Job:
    """One request, from the end of its upload to its answer."""

    key: str
    size: int  # bytes
    run_seconds: float = 0  # of decoding until its latest checkpoint, without its pauses
    resumed_at: float = 0  # when it began to decode, or left its latest checkpoint
    is_long: bool = False
    has_ended: bool = False
    time_slice: TimeSlice = field(default_factory=TimeSlice)


class DecoderPool:
    def __init__(self, cores: int) -> None:
        self._core_count = cores
        self._waiting: dict[Job, tuple[Callable[[], Any], Future[Any]]] = {}  # in order of arrival
        self._decoding: dict[Job, Future[Any]] = {}
        self._started: set[Job] = set()  # jobs that are decoding or in a later stage
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, "decode")

    @contextmanager
    def job(self, key: str, size: int) -> Iterator[Job]:
        """Leaving the block cancels whatever remains of the job's decoding."""
        job = Job(key, size)
        try:
            yield job
        finally:
            with self._lock:
                job.has_ended = True
                self._waiting.pop(job, None)
                self._started.discard(job)

    async def run[Result](self, job: Job, decode: Callable[[], Result]) -> Result:
        return await asyncio.wrap_future(self._submit_job(job, decode))

    def wait_until(self, job: Job, condition: Callable[[], bool]) -> None:
        """Block the job's thread until `condition` holds, and let another job use its core meanwhile."""
        while not condition():
            self._mark_long(job)
            time.sleep(_CONDITION_POLL)
            checkpoint()

    @property
    def is_busy(self) -> bool:
        """Whether any request is between the end of its upload and its answer."""
        return bool(self._started)

    def close(self) -> None:
        self._executor.shutdown()

    def _submit_job[Result](self, job: Job, decode: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        with self._lock:
            self._waiting[job] = decode, future
            self._start_jobs()
        return future

    def _start_jobs(self) -> None:
        """Starts each waiting job that the limits allow. Call it with the lock held."""
        for job in list(self._waiting):
            if (
                len(self._decoding) == _THREAD_COUNT
                or sum(not active.is_long for active in self._decoding) >= self._core_count
            ):
                return
            if (
                sum(active.key == job.key and active.size <= _SIZE_RATIO * job.size for active in self._decoding)
                < _MAX_SIMILAR_JOBS
            ):
                decode, self._decoding[job] = self._waiting.pop(job)
                self._started.add(job)
                self._executor.submit(self._run_job, job, decode)

    def _run_job(self, job: Job, decode: Callable[[], object]) -> None:
        # Do not keep the future in a local variable. It would form a reference cycle with an error's traceback, and
        # keep the upload in memory.
        try:
            if self._decoding[job].set_running_or_notify_cancel():
                job.resumed_at = time.monotonic()
                with use_checkpoint_handler(partial(self._handle_checkpoint, job)):
                    self._decoding[job].set_result(decode())
        except BaseException as error:
            self._decoding[job].set_exception(error)
        finally:
            with self._lock:
                del self._decoding[job]
                self._start_jobs()

    def _handle_checkpoint(self, job: Job) -> None:
        job.run_seconds += time.monotonic() - job.resumed_at
        if job.run_seconds > _LONG_JOB_SECONDS:
            self._mark_long(job)
            job.time_slice.pause_while(partial(self._has_shorter_job, job))
        job.resumed_at = time.monotonic()
        if job.has_ended:
            raise Cancelled

    def _has_shorter_job(self, job: Job) -> bool:
        with self._lock:
            return any(_RUN_TIME_RATIO * other_job.run_seconds < job.run_seconds for other_job in self._started)

    def _mark_long(self, job: Job) -> None:
        if not job.is_long:
            with self._lock:
                job.is_long = True
                self._start_jobs()


class StreamScheduler:
    """Pauses this process's cameras and recordings for its requests. Call it at their checkpoints.

    Niceness would make them yield to every other program too, such as a recorder on the same host.
    """

    def __init__(self, decoders: DecoderPool) -> None:
        self._decoders = decoders
        self._camera_lagged_at = -inf

    def report_camera_lag(self, lag_seconds: float) -> float:
        """Call it at each frame. Returns the monotonic time until which the camera may pause without losing frames."""
        now = time.monotonic()
        if lag_seconds > _MAX_CAMERA_LAG_SECONDS:
            self._camera_lagged_at = now
        return now + _MAX_CAMERA_LAG_SECONDS - lag_seconds

    def pause_camera(self, deadline: float) -> None:
        """Blocks while a request is in progress, until at most the `deadline` from `report_camera_lag`."""
        while self._decoders.is_busy and time.monotonic() < deadline:
            time.sleep(_PAUSE_POLL)

    def pause_recording(self, time_slice: TimeSlice) -> None:
        """Blocks while a request is in progress or a camera lags, as far as `time_slice` allows."""
        time_slice.pause_while(
            lambda: self._decoders.is_busy or time.monotonic() - self._camera_lagged_at < _MAX_CAMERA_LAG_SECONDS
        )


class Stopwatch:
    def __init__(self) -> None:
        self.stages: dict[str, float] = {}  # seconds, in order of first appearance
        self._last_lap_time = time.perf_counter()

    def record_stage(self, stage: str) -> None:
        """Adds the time since the last lap to this stage."""
        now = time.perf_counter()
        self.stages[stage], self._last_lap_time = self.stages.get(stage, 0) + now - self._last_lap_time, now
