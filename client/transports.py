"""The synchronous and the asynchronous client, and their shared retry policies."""

import os
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, cast

import httpx
import truststore
from httpx_sse import EventSource, ServerSentEvent
from tenacity import (
    AsyncRetrying,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_fixed,
)

from gaitdef.client.calls import Awaiting, Blocking, Call
from gaitdef.client.errors import Unavailable, Unreachable, parse_error
from gaitdef.client.replies import JobItem, SightingItem
from gaitdef.client.routes import Routes

DEFAULT_URL = "http://127.0.0.1:8000"
LOOPBACK = {"127.0.0.1", "::1", "localhost"}
_NO_EFFECT_CODES = {"overloaded", "upload_timeout", "gallery_changing", "gallery_reembedding"}
_PERSISTENT_CODES = {"storage_full", "video_models_missing"}  # a retry within seconds cannot succeed
_JOB_POLL_SECONDS = 0.25
_RECONNECT_DELAY_SECONDS = 0.5
_OUTAGE_TIMEOUT_SECONDS = 300  # for `follow_job` and `stream_events`
_STREAM_READ_TIMEOUT_SECONDS = 60  # the service pings an event stream more often than this


class Event(NamedTuple):
    id: str  # give it as `after` to resume
    type: str  # "sighting", "review", "sighting_update", "erasure", "job" or "camera"
    data: SightingItem | dict[str, Any]


class _BaseClient[Http: httpx.Client | httpx.AsyncClient](Routes):
    _http: Http

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        retries: int = 4,
        use_proxy: bool = True,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._retries, self._has_connected = retries, False
        self.url = httpx.URL(url or os.environ.get("GAITDEF_URL") or DEFAULT_URL)
        key = key or os.environ.get("GAITDEF_API_KEY")
        ssl_context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.url.scheme == "https" and (ca_file := ca_file or os.environ.get("SSL_CERT_FILE")):
            ssl_context.load_verify_locations(ca_file)
        self._http = self._create_http_client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(600, connect=10),
            trust_env=use_proxy and self.url.host not in LOOPBACK,  # a local service's key must not reach a proxy
            verify=ssl_context,
        )

    def _create_http_client(self, **options: Any) -> Http:
        raise NotImplementedError

    @contextmanager
    def _track_connection(self) -> Iterator[None]:
        """Raise `Unreachable` for a transport error in the block, and record the first success."""
        try:
            yield
        except httpx.TransportError as error:
            remedy = "Start `gaitdef serve`, or set GAITDEF_URL."
            if "certificate" in str(error):
                remedy = "For a private certificate authority, set SSL_CERT_FILE to its certificate."
            detail = f"No answer from {self.url.copy_with(userinfo=b'')} ({error}). {remedy}"
            raise Unreachable("unreachable", detail) from error
        self._has_connected = True

    def _build_request_policy(self, call: Call[Any]) -> dict[str, Any]:
        return {
            "retry": retry_if_exception(partial(self._is_safe_to_retry, call)),
            "stop": stop_after_attempt(self._retries + 1 if call.is_replayable else 1),
            "wait": wait_exponential(0.5, max=4),
            "reraise": True,
        }

    def _is_safe_to_retry(self, call: Call[Any], error: BaseException) -> bool:
        """Whether resending `call` after `error` may succeed, and cannot apply it twice."""
        if not isinstance(error, Unavailable):
            return False
        if isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
            return self._has_connected  # otherwise the URL is probably wrong
        is_idempotent = call.is_repeatable or call.method in ("GET", "PUT") or error.code in _NO_EFFECT_CODES
        return is_idempotent and error.code not in _PERSISTENT_CODES and call.path != "/readyz"

    def _build_outage_policy(self) -> dict[str, Any]:
        return {
            "retry": retry_if_exception(lambda error: isinstance(error, Unavailable) and self._has_connected),
            "stop": stop_after_delay(_OUTAGE_TIMEOUT_SECONDS),
            "wait": wait_fixed(_RECONNECT_DELAY_SECONDS),
            "reraise": True,
        }

    def _build_events_request(self, gallery: str | None, after: str | None) -> httpx.Request:
        query, headers = {"gallery": gallery} if gallery else {}, {"Last-Event-ID": after} if after else {}
        headers["Accept"] = "text/event-stream"
        return self._http.build_request(
            "GET", "/events", params=query, headers=headers, timeout=_STREAM_READ_TIMEOUT_SECONDS
        )


class Client(_BaseClient[httpx.Client], Blocking):
    """Threads may share one client.

    `url`, `key` and `ca_file` default to GAITDEF_URL, GAITDEF_API_KEY and SSL_CERT_FILE. `ca_file` holds certificate
    authorities to trust in addition to the system's.
    """

    def _create_http_client(self, **options: Any) -> httpx.Client:
        return httpx.Client(**options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def send[Result](self, call: Call[Result]) -> Result:
        result: Result = Retrying(**self._build_request_policy(call))(self._send_once, call)
        return result

    def _send_once[Result](self, call: Call[Result]) -> Result:
        with (
            call.open_request(self._http) as request,
            self._track_connection(),
            closing(self._http.send(request, stream=True)) as response,
        ):
            if call.output_file and response.is_success:
                call.output_file.writelines(response.iter_bytes())
                return cast(Result, None)
            response.read()
            return call.parse_response(response)

    def follow_job(self, job_id: str) -> Iterator[JobItem]:
        """Yield the job a few times a second until it has ended. It continues across a restart of the service."""
        while True:
            yield (job := Retrying(**self._build_outage_policy())(self.read_job, job_id))
            if job["finished_at"]:
                return
            time.sleep(_JOB_POLL_SECONDS)

    def stream_events(self, *, gallery: str | None = None, after: str | None = None) -> Iterator[Event]:
        """Yield sightings and cameras' state changes. After a disconnection it resumes from the last event's id."""
        while True:
            response = Retrying(**self._build_outage_policy())(self._open_event_stream, gallery, after)
            with closing(response), suppress(httpx.TransportError):
                for message in EventSource(response).iter_sse():
                    after = message.id
                    if message.data:  # the first message has only an id
                        yield _parse_event(message)
            time.sleep(_RECONNECT_DELAY_SECONDS)

    def _open_event_stream(self, gallery: str | None, after: str | None) -> httpx.Response:
        with self._track_connection():
            response = self._http.send(self._build_events_request(gallery, after), stream=True)
            if not _is_event_stream(response):
                response.read()
                raise parse_error(response)
            return response


class AsyncClient(_BaseClient[httpx.AsyncClient], Awaiting):
    """The same as `Client`, for `await` and `async for`."""

    def _create_http_client(self, **options: Any) -> httpx.AsyncClient:
        return httpx.AsyncClient(**options)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def send[Result](self, call: Call[Result]) -> Result:
        return await AsyncRetrying(**self._build_request_policy(call))(self._send_once, call)

    async def _send_once[Result](self, call: Call[Result]) -> Result:
        with call.open_request(self._http) as request, self._track_connection():
            async with aclosing(await self._http.send(request, stream=True)) as response:
                if call.output_file and response.is_success:
                    async for chunk in response.aiter_bytes():
                        call.output_file.write(chunk)
                    return cast(Result, None)
                await response.aread()
                return call.parse_response(response)

    async def follow_job(self, job_id: str) -> AsyncIterator[JobItem]:
        while True:
            async for attempt in AsyncRetrying(**self._build_outage_policy()):
                with attempt:
                    job = await self.read_job(job_id)
            yield job
            if job["finished_at"]:
                return
            await _sleep(_JOB_POLL_SECONDS)

    async def stream_events(self, *, gallery: str | None = None, after: str | None = None) -> AsyncIterator[Event]:
        while True:
            retrying = AsyncRetrying(**self._build_outage_policy())
            response: httpx.Response = await retrying(self._open_event_stream, gallery, after)
            async with aclosing(response):
                with suppress(httpx.TransportError):
                    async for message in EventSource(response).aiter_sse():
                        after = message.id
                        if message.data:
                            yield _parse_event(message)
            await _sleep(_RECONNECT_DELAY_SECONDS)

    async def _open_event_stream(self, gallery: str | None, after: str | None) -> httpx.Response:
        with self._track_connection():
            response = await self._http.send(self._build_events_request(gallery, after), stream=True)
            if not _is_event_stream(response):
                await response.aread()
                raise parse_error(response)
            return response


def _is_event_stream(response: httpx.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


def _parse_event(message: ServerSentEvent) -> Event:
    return Event(message.id, message.event, message.json())


async def _sleep(seconds: float) -> None:
    import asyncio  # slow to import, and the commands never need it

    await asyncio.sleep(seconds)
