"""Cameras and a webhook receiver on loopback, for tests and benchmarks."""

import io
import json
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import httpx
import numpy as np

from harness.live import wait_until

MEDIAMTX = shutil.which("mediamtx")
PASSWORD = "hunter2-of-the-camera"


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Call(NamedTuple):
    at: float
    path: str
    headers: dict[str, str]
    body: bytes


class HttpCamera(ThreadingHTTPServer):
    """Plays `frames` in a loop at /mjpeg, serves `files` and `redirects`, and answers each POST with `status`."""

    def __init__(
        self, frames: Sequence[np.ndarray] = (), fps: float = 25, port: int = 0, tls: ssl.SSLContext | None = None
    ) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.jpegs, self.fps = [cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes() for frame in frames], fps
        self.files: dict[str, bytes] = {}
        self.redirects: dict[str, str] = {}
        self.calls: list[Call] = []
        self.status, self.is_on, self.viewers = 204, True, 0
        self.requests: list[tuple[str, str | None]] = []  # each GET's path and Authorization header
        self.sends_length = True
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.is_on = False
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: HttpCamera

    def do_GET(self) -> None:
        web, path = self.server, self.path.partition("?")[0]
        web.requests.append((path, self.headers["Authorization"]))
        if path in web.redirects:
            self._send_head(302, {"Location": web.redirects[path]})
        elif (content := web.files.get(path)) is not None:
            self._send_head(200, {"Content-Length": len(content)} if web.sends_length else {})
            with suppress(OSError):
                self.wfile.write(content)
        elif path == "/mjpeg" and web.is_on:
            self._send_head(200, {"Content-Type": "multipart/x-mixed-replace; boundary=frame"})
            web.viewers += 1
            with suppress(OSError):
                self._stream_mjpeg()
            web.viewers -= 1
        else:
            self._send_head(404, {})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls.append(Call(time.time(), self.path, dict(self.headers), body))
        self._send_head(self.server.status, {"Location": "/elsewhere", "Content-Length": 0})

    def log_message(self, *_: object) -> None:
        pass

    def _send_head(self, status: int, headers: dict[str, object]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _stream_mjpeg(self) -> None:
        started = time.monotonic()
        for index in count():
            if not self.server.is_on:
                return
            time.sleep(max(started + index / self.server.fps - time.monotonic(), 0))
            jpeg = self.server.jpegs[index % len(self.server.jpegs)]
            part_header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
            self.wfile.write(part_header.encode() + jpeg + b"\r\n")


@contextmanager
def run_rtsp_camera(frames: Sequence[np.ndarray], port: int, fps: int = 25) -> Iterator[tuple[str, float]]:
    """Plays the frames in a loop through MediaMTX. Yields its URL, with a password, and the first frame's Unix time."""
    user = {"user": "camera", "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
    settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"logLevel": "error", "paths": {"door": {}}}
    settings |= {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": [user]}
    url, stop, clip = (
        f"rtsp://camera:{PASSWORD}@127.0.0.1:{port}/door",
        threading.Event(),
        _encode_as_camera(frames, fps),
    )
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mediamtx.yml")
        file.write_text(json.dumps(settings))
        stack.callback(stack.enter_context(subprocess.Popen([MEDIAMTX, file])).kill)
        wait_until(lambda: _is_listening(port))
        source = stack.enter_context(av.open(io.BytesIO(clip)))
        output = stack.enter_context(av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}))
        stream, started = output.add_stream_from_template(source.streams.video[0]), time.time()
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]

        def publish() -> None:
            for index, (data, is_keyframe) in zip(count(), cycle(packets)):
                if stop.wait(max(started + index / fps - time.time(), 0)):
                    return
                packet = av.Packet(data)
                packet.stream, packet.is_keyframe = stream, is_keyframe
                packet.time_base, packet.pts, packet.dts = 1 / source.streams.video[0].average_rate, index, index
                output.mux(packet)

        (publisher := threading.Thread(target=publish)).start()
        stack.callback(publisher.join)
        stack.callback(stop.set)
        yield url, started


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def _encode_as_camera(frames: Sequence[np.ndarray], fps: int) -> bytes:
    """H.264 with a keyframe each second, and no frames out of order."""
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", fps, {"preset": "superfast", "crf": "18", "bf": "0", "g": str(fps)})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def read_events(http: httpx.Client, **headers: str) -> Iterator[dict[str, str]]:
    """The fields of each server-sent event. The first has only an id."""
    with http.stream("GET", "/events", headers=headers) as reply:
        fields = {}
        for line in reply.raise_for_status().iter_lines():
            name, _, value = line.partition(": ")
            if name:
                fields[name] = value
            elif fields:
                yield fields
                fields = {}
