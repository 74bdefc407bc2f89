"""What the threads that watch cameras, search recordings and call webhooks have in common."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from tenacity import RetryCallState, Retrying, retry_if_exception_type, retry_if_not_exception_type, wait_fixed

from gaitdef.gallery.errors import GalleryError, NotFound
from gaitdef.model.concurrency import Cancelled
from gaitdef.model.errors import VideoModelError

_RETRY_DELAY_SECONDS = 2.0
log = logging.getLogger("gaitdef")


def sleep_or_cancel(stop: threading.Event, seconds: float) -> None:
    """Sleep for `seconds`. Raises `Cancelled` as soon as `stop` is set."""
    if stop.wait(seconds):
        raise Cancelled


def retry_while_unavailable[Result](operation: Callable[[], Result], stop: threading.Event) -> Result:
    """Retry `operation` while the database, the gallery or the video models are unavailable.

    Raises `Cancelled` once `stop` is set, or if the gallery has been erased, which removes its jobs and cameras.
    """
    retrying = Retrying(
        retry=retry_if_exception_type((GalleryError, VideoModelError)) & retry_if_not_exception_type(NotFound),
        wait=wait_fixed(_RETRY_DELAY_SECONDS),
        sleep=partial(sleep_or_cancel, stop),
        before_sleep=_log_retry,
    )
    try:
        return retrying(operation)
    except NotFound:
        raise Cancelled from None


def _log_retry(state: RetryCallState) -> None:
    log.warning("A job, camera or webhook is waiting. %s", state.outcome and state.outcome.exception())
