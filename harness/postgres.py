"""A real PostgreSQL on a free loopback port, for benchmarks and tests."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

import psycopg

_DEBIAN_BIN_DIRECTORIES = [
    str(directory) for directory in sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
]
INITDB = shutil.which("initdb", path=os.pathsep.join([os.environ["PATH"], *_DEBIAN_BIN_DIRECTORIES]))
_USER = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Postgres:
    def __init__(self) -> None:
        if INITDB is None:
            raise RuntimeError("PostgreSQL is not installed. On Debian: apt-get install postgresql")
        self.directory, self._port, password = Path(tempfile.mkdtemp()), free_port(), secrets.token_hex(16)
        self._server = f"postgresql://gaitdef:{password}@127.0.0.1:{self._port}"
        (self.directory / "password").write_text(password)
        if _USER:
            shutil.chown(self.directory, _USER)
        options = ["--username=gaitdef", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        subprocess.run(
            [INITDB, *options, "data"], cwd=self.directory, user=_USER, check=True, stdout=subprocess.DEVNULL
        )
        self.start()

    def start(self) -> None:
        command = [Path(INITDB).resolve().with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", ""]
        command += ["-c", "fsync=off"]  # a checkpoint must not wait for other programs' writes to the disk
        with (self.directory / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, "-p", str(self._port)], cwd=self.directory, user=_USER, stderr=log
            )
        deadline = time.monotonic() + 60
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError), psycopg.connect(f"{self._server}/postgres"):
                return
            time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self.directory / 'log').read_text()}")

    def new_database(self) -> str:
        name = f"gaitdef_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self._server}/postgres", autocommit=True) as db:
            db.execute(f"CREATE DATABASE {name}")
        return f"{self._server}/{name}"

    def kill(self) -> None:
        """kill -9 the server and all its child processes."""
        self._send_signal(signal.SIGKILL)
        self._process.wait()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Suspend the server for the length of the block: its sockets stay open, but nothing answers."""
        self._send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._send_signal(signal.SIGCONT)

    def _send_signal(self, signal_number: int) -> None:
        self._process.send_signal(signal.SIGSTOP)  # so that it starts no more processes
        children = subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(self._process.pid)]).split()
        for pid in [*map(int, children), self._process.pid]:
            os.kill(pid, signal_number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        shutil.rmtree(self.directory)
