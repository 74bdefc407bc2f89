"""Connections that stall, against a real server with few file descriptors."""

import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from harness.live import Server, generate_walk_npy, write_small_model

DESCRIPTOR_LIMIT = 256
LIMITED_COMMAND = ("sh", "-c", f'ulimit -n {DESCRIPTOR_LIMIT} && exec "$@"', "sh", sys.executable, "-m", "gaitdef.cli")
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("connections")
    with Server(directory, command=LIMITED_COMMAND, model=write_small_model(directory), stall_timeout=2) as server:
        server.http.headers["Connection"] = "close"
        yield server


@pytest.fixture
def connect(server):
    def connect(request_bytes):
        url = server.http.base_url
        connection = stack.enter_context(socket.create_connection((url.host, url.port), timeout=10))
        connection.sendall(request_bytes)
        return connection

    with ExitStack() as stack:
        yield connect


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(4096):
            received += chunk
    return received


@pytest.mark.parametrize("stall_stage", ["headers", "body"])
def test_more_stalled_connections_than_descriptors_do_not_block_other_clients(server, connect, stall_stage):
    key = server.http.headers["Authorization"]
    post_request = f"POST /keys HTTP/1.1\r\nHost: test\r\nAuthorization: {key}\r\nContent-Length: 100\r\n\r\n".encode()
    for _ in range(DESCRIPTOR_LIMIT + 50):
        connect(post_request if stall_stage == "body" else post_request[:20])
    assert server.http.get("/healthz").status_code == 200
    assert server.http.post("/identify", content=generate_walk_npy(1)).status_code == 200


def test_a_connection_is_closed_wherever_it_stalls(server, connect):
    post_request = b"POST /identify HTTP/1.1\r\nHost: test\r\nContent-Length: 100\r\n"
    silent, in_headers, in_second_request, refused = map(
        connect, (b"", HEALTH_REQUEST[:20], HEALTH_REQUEST, post_request + b"\r\n")
    )
    in_body = connect(post_request + f"Authorization: {server.http.headers['Authorization']}\r\n\r\nx".encode())
    for connection, status in ((in_second_request, b"200"), (refused, b"401")):
        assert connection.recv(12).endswith(status)
        connection.sendall(b"G")  # which stops uvicorn's own timer
    assert [read_until_closed(stalled) for stalled in (silent, in_headers)] == [b"", b""]
    assert b"key_missing" in read_until_closed(refused)
    assert b'"ok"' in read_until_closed(in_second_request)
    assert b"upload_timeout" in read_until_closed(in_body)
