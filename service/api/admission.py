"""Admission control: limits the number and bytes of uploads in flight, starting before their bodies are read.

One key may fill the queue while no other needs it. When it is full, a request from a key that holds less of it evicts a
request of the key that holds the most.

Nothing here is thread-safe: use it only on the event loop.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gaitdef.service import metrics
from gaitdef.service.api.problems import CLOSE_HEADERS, Problem

_DEFAULT_BODY_LIMIT = 64 << 10  # routes that take a walk raise `state.body_limit` before they read


class QueueSlot:
    """One request's slot in the queue."""

    def __init__(self, key: str) -> None:
        self.key, self.size = key, 0
        self._timer: asyncio.Timeout | None = None
        self._reason: Exception | None = None

    @property
    def is_interruptible(self) -> bool:
        return self._timer is not None

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[None]:
        """A block that `interrupt` may cancel. Use it only around stages that have no side effects."""
        try:
            async with asyncio.timeout(None) as self._timer:
                yield
        except TimeoutError:
            if self._reason is None:
                raise
        finally:
            self._timer = None
        if self._reason is not None:
            try:
                raise self._reason
            finally:
                self._reason = None  # break the traceback's cycle, which would keep the upload in memory

    def stop_interrupting(self) -> None:
        """Let the rest of the `interruptible` block run to its end. Raises if it has already been interrupted."""
        if self._reason is not None:
            raise TimeoutError  # `interruptible` catches this and raises the reason instead
        self._timer = None

    def interrupt(self, reason: Exception) -> None:
        """Cancels what the `interruptible` block is waiting for, and raises `reason` from the block."""
        if self._timer is not None:
            self._timer.reschedule(0)
            self._timer, self._reason = None, reason


class Admission:
    def __init__(self, max_walks: int, max_bytes: int) -> None:
        self._max_walks, self._max_bytes = max_walks, max_bytes
        self._slots: dict[QueueSlot, None] = {}  # in order of arrival
        self._bytes = 0

    @property
    def walks(self) -> int:
        return len(self._slots)

    @contextmanager
    def acquire_slot(self, key: str) -> Iterator[QueueSlot]:
        slot = QueueSlot(key)
        self._slots[slot] = None
        metrics.pending_walks.inc()
        try:
            if self.walks > self._max_walks:
                self._evict_request(key, lambda _: 1)
            yield slot
        finally:
            self._release_slot(slot)

    def spend(self, slot: QueueSlot, size: int) -> None:
        """Add a received chunk's bytes to `slot`, evicting other requests or raising 429 if the queue is full."""
        if slot not in self._slots:
            raise _make_overloaded_problem()
        slot.size += size
        self._bytes += size
        while self._bytes > max(self._max_bytes, slot.size):  # an upload on its own always fits
            self._evict_request(slot.key, lambda other_slot: other_slot.size)

    def _evict_request(self, key: str, weight: Callable[[QueueSlot], int]) -> None:
        """Evict one request from another key that holds more of the queue than `key`, or raise 429 if there is none.

        Only interruptible requests can be evicted. The choice is the key that holds the most, then its request with the
        greatest `weight`, then the newest.
        """
        usage_by_key: dict[str, int] = defaultdict(int)
        for other_slot in self._slots:
            usage_by_key[other_slot.key] += weight(other_slot)
        candidates = [
            other_slot
            for other_slot in reversed(self._slots)
            if other_slot.is_interruptible and usage_by_key[other_slot.key] > usage_by_key[key]
        ]
        if not candidates:
            raise _make_overloaded_problem()
        evicted = max(candidates, key=lambda other_slot: (usage_by_key[other_slot.key], weight(other_slot)))
        evicted.interrupt(_make_overloaded_problem())
        self._release_slot(evicted)

    def _release_slot(self, slot: QueueSlot) -> None:
        if slot in self._slots:
            del self._slots[slot]
            self._bytes -= slot.size
            metrics.pending_walks.dec()


def _make_overloaded_problem() -> Problem:
    return Problem(429, "overloaded", "The queue of walks is full. Retry shortly, with fewer requests at once.")


class BodyLimits:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["state"]["body_limit"] = _DEFAULT_BODY_LIMIT
            receive = _limit_receive(scope, Headers(scope=scope), receive)
        await self.app(scope, receive, send)


def _limit_receive(scope: Scope, headers: Headers, receive: Receive) -> Receive:
    """Wrap `receive` to enforce the size limit and the timeouts.

    Starlette's own limit answers in plain text, and has no deadline for a client that stalls.
    """
    state = scope["state"]
    content_length, received_bytes = int(headers.get("content-length", 0)), 0
    settings, loop = state["service"].settings, asyncio.get_running_loop()
    start_time, is_complete = loop.time(), False
    state["upload_timeout"] = settings.upload_timeout  # the route that takes a recording raises this

    def check_size(size: int) -> None:
        if size > (limit := state["body_limit"]):
            raise Problem(413, "body_too_large", f"The body is over {limit:,} bytes. Send less, or compress it.")

    async def receive_bounded() -> Message:
        nonlocal received_bytes, is_complete
        if is_complete:  # only a disconnect message can follow, so no limit applies
            return await receive()
        check_size(content_length)
        deadline, stall_deadline = start_time + state["upload_timeout"], loop.time() + settings.stall_timeout
        try:
            async with asyncio.timeout_at(min(deadline, stall_deadline)):
                message = await receive()
        except TimeoutError:
            if stall_deadline < deadline:
                detail = f"No more of the body came for {settings.stall_timeout:g} s. Send it again, without a pause."
            else:
                detail = f"The body took over {state['upload_timeout']:g} s. Send less, or compress it."
            raise Problem(408, "upload_timeout", detail, CLOSE_HEADERS) from None
        is_complete = not message.get("more_body", False)
        received_bytes += len(message.get("body", b""))
        check_size(received_bytes)
        return message

    return receive_bounded
