"""A PostgreSQL connection that times out when the server stops answering.

TCP's own timeouts cannot detect this, because the kernel of a frozen server goes on acknowledging packets.
"""

import time
from typing import Any

import psycopg
from psycopg.abc import PQGen

TIMEOUT_SECONDS = 10.0  # seconds that an ordinary statement waits for a silent server


class Connection(psycopg.Connection[Any]):
    timeout_seconds: float | None = None  # overrides PATIENCE when set

    def wait[Result](self, gen: PQGen[Result], *arguments: Any, **options: Any) -> Result:
        return super().wait(self._enforce_timeout(gen), *arguments, **options)

    def _enforce_timeout[Result](self, exchange: PQGen[Result]) -> PQGen[Result]:
        """Relay an exchange with the server, and close the connection if the server is silent for too long.

        psycopg resumes this generator when the socket is ready, and ten times a second while it is not.
        """
        timeout, last_ready_time = self.timeout_seconds or TIMEOUT_SECONDS, time.monotonic()
        try:
            wait_state = next(exchange)
            while True:
                if ready := (yield wait_state):
                    last_ready_time = time.monotonic()
                elif time.monotonic() - last_ready_time > timeout:
                    self.close()
                    raise psycopg.OperationalError(f"the server has not answered for {timeout:g} s")
                wait_state = exchange.send(ready)
        except StopIteration as stop:
            result: Result = stop.value
            return result
