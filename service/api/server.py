"""Runs the application under uvicorn, in one process or several."""

import asyncio
import logging
import os
import resource
import sys
import tempfile
from contextlib import closing
from functools import partial
from socket import socket
from typing import TYPE_CHECKING, Any, ClassVar

import uvicorn
from uvicorn import Config
from uvicorn.config import STARTUP_FAILURE
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from gaitdef.model.concurrency import size_thread_pools
from gaitdef.model.errors import ModelError
from gaitdef.service.settings import Settings, build_logging_config
from gaitdef.service.vocabulary import freeze_imports

if TYPE_CHECKING:
    from fastapi import FastAPI

_MAX_CONNECTIONS = 10_000

_MAX_STARTUP_FAILURES = 2  # consecutive deaths during start-up, per worker
log = logging.getLogger("gaitdef")

_DRAIN_SECONDS = 60
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


# Uvicorn's HTTP protocol, with a deadline and a limit for connections that are waiting on their client.
# Uvicorn's only timeout is for idle connections after a response. Without this class, a client that never finishes its
# headers could hold a file descriptor for ever, without a key.


class ConnectionProtocol(HttpToolsProtocol):
    # This process's connections that are waiting for the client to send a request or read a response, oldest first.
    _waiting: ClassVar[dict[ConnectionProtocol, asyncio.TimerHandle | None]] = {}

    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._stall_timeout = settings.stall_timeout

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # At the limit, drop the connection that has waited longest. A quarter of the descriptors are kept for the
        # database and for new connections.
        if self._waiting and len(self.connections) > min(descriptor_limit * 3 // 4, _MAX_CONNECTIONS):
            oldest = next(iter(self._waiting))
            oldest._stop_waiting()
            oldest.transport.abort()
        self._start_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._start_waiting(timed=False)  # `admission.py` times the body, because it can answer with a 408

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._start_waiting(timed=self.cycle.response_complete)  # time out a client that stalls after a refusal

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._stop_waiting_if_serving()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete:  # otherwise, a pipelined request is being served
            self._start_waiting()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_waiting()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_waiting_if_serving()

    def _start_waiting(self, *, timed: bool = True) -> None:
        self._stop_waiting()
        if self in self.connections:
            # `close` flushes the rest of a response first, so a slow reader loses nothing.
            self._waiting[self] = self.loop.call_later(self._stall_timeout, self.transport.close) if timed else None

    def _stop_waiting_if_serving(self) -> None:
        if self.cycle and not (self.cycle.response_complete or self.cycle.more_body or self.flow.write_paused):
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        if timer := self._waiting.pop(self, None):
            timer.cancel()


class Supervisor(Multiprocess):
    """Counts workers that die before they are ready, and stops the service after too many in a row.

    Uvicorn itself stops only when a worker exits with STARTUP_FAILURE, and keeps replacing one that crashes or is
    killed.
    """

    def __init__(self, config: Config, sockets: list[socket]) -> None:
        super().__init__(config, sockets)
        self._ready_workers: set[Process] = set()
        self._startup_failure_count = 0
        self._has_aborted = False

    @property
    def failed(self) -> bool:
        return self._has_aborted or any(worker.exitcode == STARTUP_FAILURE for worker in self.processes)

    def keep_subprocess_alive(self) -> None:
        starting_workers = set(self.processes) - self._ready_workers
        super().keep_subprocess_alive()
        if self.should_exit.is_set():
            return
        self._ready_workers &= set(self.processes)
        for worker in starting_workers:
            if worker not in self.processes:
                self._startup_failure_count += 1
            elif worker.is_ready(self.config.timeout_worker_healthcheck):
                self._ready_workers.add(worker)
                self._startup_failure_count = 0
        if self._startup_failure_count >= _MAX_STARTUP_FAILURES * self.processes_num:
            log.error("Workers keep dying as they start, so the service is stopping. Check that they have the memory.")
            self._has_aborted = True
            self.should_exit.set()


def worker_app() -> FastAPI:
    try:
        with freeze_imports():
            from gaitdef.model.features import registration_cpu  # loads torch, which a supervisor does not need

            registration_cpu.start_compilation()
            from gaitdef.service.api.app import create_app
        return create_app()
    except ModelError as error:
        log.error("%s", error)
    except Exception:
        log.exception("The service could not start.")
    sys.exit(STARTUP_FAILURE)  # any other status would have the supervisor start this worker again


def run_server(host: str, port: int, workers: int) -> bool:
    """Blocks until stopped. False if the service could not start."""
    size_thread_pools(workers)
    from gaitdef.gallery.storage.database import Database  # loads NumPy, so it comes after the pools are sized

    settings = Settings()
    with closing(Database(settings.database())):
        pass  # open it once here, so that a bad database gives one message, not a traceback from each worker

    config = uvicorn.Config(
        "gaitdef.service.api.server:worker_app",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        http=partial(ConnectionProtocol, settings),  # type: ignore[arg-type]
        lifespan="on",
        ws="none",
        log_config=build_logging_config(settings.log_format, settings.log_level),
        access_log=False,  # URLs hold subject ids, which erasure could not reach in a log
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        timeout_worker_healthcheck=10,
    )
    with config.bind_socket() as listener:
        address, bound_port = listener.getsockname()[:2]
        address = _LOOPBACK_BY_WILDCARD.get(address, address)
        settings.url_file.write_text(f"http://{f'[{address}]' if ':' in address else address}:{bound_port}\n")
        if workers > 1:
            with tempfile.TemporaryDirectory(prefix="gaitdef-metrics-") as metrics_directory:
                os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_directory
                supervisor = Supervisor(config, [listener])
                supervisor.run()
            return not supervisor.failed
        server = uvicorn.Server(config)
        server.run([listener])
        return server.started
