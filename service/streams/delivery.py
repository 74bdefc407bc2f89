"""Sends the feed to one webhook, in order and at least once, signed as Standard Webhooks describes."""

import asyncio
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from http import HTTPStatus
from operator import not_
from typing import Any

import httpx
import truststore
import urllib3
from standardwebhooks import Webhook
from tenacity import Retrying, retry_if_result, wait_exponential

from gaitdef.gallery.errors import GalleryError
from gaitdef.service import metrics
from gaitdef.service.pipeline.service import Service
from gaitdef.service.schemas.streams import FeedEvent
from gaitdef.service.storage.events import POLL_SECONDS, list_active_webhooks, list_events_after, update_webhook
from gaitdef.service.streams.background import retry_while_unavailable, sleep_or_cancel

_TIMEOUT_SECONDS = 10  # for the whole exchange, from resolving the host to the last response header
_STOP_GRACE_SECONDS = 1  # for an exchange in progress at shutdown, whose event would otherwise be sent again
_MAX_BACKOFF_SECONDS = 30
_RETRY_AFTER_PARSER = urllib3.Retry(retry_after_max=6 * 3600)
_MAX_EVENT_AGE = timedelta(days=3)  # so that an event which the receiver always rejects does not block the rest


class WebhookSender:
    def __init__(self, service: Service, webhook_id: str, stop: threading.Event) -> None:
        self._database, self._webhook_id, self._stop = service.database, webhook_id, stop
        # Changes to the webhook's row that could not be written, as on a full disk. They override the stored values.
        self._unsaved_columns: dict[str, Any] = {}
        self._runner = asyncio.Runner()  # httpx's synchronous timeouts apply to each read, not to the whole response
        self._http = httpx.AsyncClient(
            timeout=None, follow_redirects=False, trust_env=False, verify=truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )

    def run(self) -> None:
        """Deliver events until `stop` is set, and then raise `Cancelled`."""
        retrying = Retrying(
            retry=retry_if_result(not_),
            wait=wait_exponential(max=_MAX_BACKOFF_SECONDS),
            sleep=partial(sleep_or_cancel, self._stop),
        )
        with self._runner:
            try:
                while True:
                    retrying(retry_while_unavailable, self._deliver_next_event, self._stop)
            finally:
                self._runner.run(self._http.aclose())

    def _deliver_next_event(self) -> bool:
        """Returns False if an attempt failed. Each attempt rereads its event, so no erased person's is sent."""
        sleep_or_cancel(self._stop, 0)
        while (webhook := self._read_webhook()) is None or time.time() < (webhook["retry_at"] or 0):
            sleep_or_cancel(self._stop, POLL_SECONDS)
            self._save_columns()
        with self._database.read() as db:
            events, position = list_events_after(db, webhook["delivered"], webhook["galleries"], 1)
        columns = self._send_event(webhook, events[0]) if events else {}
        has_failed = columns.get("failure") is not None
        is_pending = has_failed and datetime.now(UTC) - events[0].timestamp < _MAX_EVENT_AGE
        if not is_pending and position != webhook["delivered"]:
            columns["delivered"] = position
        self._save_columns(**columns)
        if not events:
            sleep_or_cancel(self._stop, POLL_SECONDS)
        return not has_failed

    def _read_webhook(self) -> dict[str, Any] | None:
        """Returns None if the webhook is removed or disabled, or its key is revoked."""
        with self._database.read() as db:
            rows = list_active_webhooks(db, self._webhook_id)
        return rows[0] | self._unsaved_columns if rows and "disabled_at" not in self._unsaved_columns else None

    def _save_columns(self, **columns: object) -> None:
        self._unsaved_columns |= columns
        if self._unsaved_columns:
            with suppress(GalleryError):
                with self._database.write() as db:
                    update_webhook(db, self._webhook_id, **self._unsaved_columns)
                self._unsaved_columns.clear()

    def _send_event(self, webhook: dict[str, Any], event: FeedEvent) -> dict[str, Any]:
        """Returns the columns that record the outcome. `failure` never holds the URL, which may contain a secret."""
        now, body = datetime.now(UTC), event.model_dump_json()
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(webhook["secret"]).sign(event.id, now, body),
        }
        try:
            columns = _parse_response(self._runner.run(self._post(webhook["url"], body, headers)))
        except TimeoutError:
            sleep_or_cancel(self._stop, 0)
            columns = {"failure": f"The receiver did not answer within {_TIMEOUT_SECONDS} s."}
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            columns = {"failure": f"The receiver could not be reached: {type(error).__name__}."}
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                columns["failure"] = (
                    "The receiver's certificate is not trusted. For a private authority, set SSL_CERT_FILE."
                )
        metrics.webhook_attempts.labels("failed" if columns["failure"] else "delivered").inc()
        return columns

    async def _post(self, url: str, body: str, headers: dict[str, str]) -> httpx.Response:
        """Returns the response with its body unread. Raises `TimeoutError` at the timeout, or soon after `stop`."""

        async def expire_on_stop() -> None:
            while not self._stop.is_set():
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.sleep(_STOP_GRACE_SECONDS)
            if not timeout.expired():
                timeout.reschedule(0)

        async with asyncio.timeout(_TIMEOUT_SECONDS) as timeout:
            stop_task = asyncio.create_task(expire_on_stop())
            try:
                async with self._http.stream("POST", url, content=body, headers=headers) as response:
                    return response
            finally:
                stop_task.cancel()


def _parse_response(response: httpx.Response) -> dict[str, Any]:
    """Returns the webhook's columns that record `response`."""
    if response.is_success:
        return {"failure": None}
    if response.status_code == HTTPStatus.GONE:
        failure = "The receiver answered 410, so the webhook is disabled. To resume, remove it and add it again."
        return {"failure": failure, "disabled_at": time.time()}
    columns: dict[str, Any] = {"failure": f"The receiver answered {response.status_code}."}
    with suppress(KeyError, ValueError, urllib3.exceptions.InvalidHeader):
        columns["retry_at"] = time.time() + _RETRY_AFTER_PARSER.parse_retry_after(response.headers["retry-after"])
    return columns
