"""A live camera's frames, over RTSP, or as MJPEG, MPEG-TS, fragmented MP4 or HLS over HTTP."""

import logging
import ssl
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from queue import Empty, Full, Queue
from urllib.parse import urlsplit

import av
import certifi
import httpx
import m3u8
from av.container import InputContainer
from cryptography.hazmat.primitives import ciphers, padding

from gaitdef.model.concurrency import checkpoint
from gaitdef.model.decode.source import DEMUXER_OPTIONS, Frame, FrameSource, ReceivedPacket, Region
from gaitdef.model.errors import CameraError
from gaitdef.model.request import VideoOptions

_MAX_RESOURCE_BYTES = 64 << 20
_PLAYLIST_POLL_SECONDS = 0.5

TIMEOUT_SECONDS = 15.0  # to connect, to receive a packet, and to reach the first keyframe
_DECODE_TIMEOUT_SECONDS = 5.0  # for packets to give another frame
_MAX_QUEUED_PACKETS = 300
_POLL_SECONDS = 0.1
_PLACEHOLDER_BYTES = 2**31 - 1  # some live servers send a Content-Length of this or more
_COMMON_OPTIONS = {"tls_verify": "1", "fpsprobesize": "0", **DEMUXER_OPTIONS}
# FFmpeg applies these lists to all that it opens for a camera, so no playlist or redirect can lead to a local file.
_RTSP_OPTIONS = {"protocol_whitelist": "tcp,tls", "rtsp_transport": "tcp", "allowed_media_types": "video"}
_HTTP_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls",
    "format_whitelist": "mpjpeg,mpegts,mov",
    "http_proxy": "none",  # or FFmpeg would send the camera's password to any proxy in the environment
}
_SEGMENT_OPTIONS = {"protocol_whitelist": "none", "format_whitelist": "mpegts,mov"}
_NOT_LIVE = "The URL serves a recording, not a live stream. Search recordings with a job."

_QueueItem = FrameSource | ReceivedPacket | Exception


# Reads a live HLS playlist as one stream of bytes.
# FFmpeg's HLS demuxer replays segments at each connection, and cannot verify a segment's TLS certificate on Debian.


logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each URL, which may hold a password


class HlsReader:
    """A file-like object. It returns only segments that are published after it connects, so none is returned twice.

    `read` returns no bytes when `stop` is set or the stream fails. `error` then has the cause.
    """

    def __init__(self, url: str, ca_file: str, timeout_seconds: float, stop: threading.Event) -> None:
        self._url, self._timeout_seconds, self._stop = httpx.URL(url), timeout_seconds, stop
        context = ssl.create_default_context(cafile=ca_file)
        self._http = httpx.Client(verify=context, timeout=timeout_seconds, follow_redirects=True, trust_env=False)
        self._auth: httpx.Auth | None = None
        self._download_key = lru_cache(1)(self._download)
        self._segments, self._unread = self._download_segments(), memoryview(b"")
        self.error: CameraError | None = None

    def close(self) -> None:
        self._http.close()

    def read(self, size: int, /) -> bytes:
        try:
            self._unread = self._unread or memoryview(next(self._segments, b""))
        except CameraError as error:
            self.error = error
        except httpx.HTTPStatusError as error:  # httpx's own messages include the URL
            self.error = CameraError(f"The HLS server returned {error.response.status_code}.")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            self.error = CameraError(f"An HLS request failed with {type(error).__name__}. Check the certificate too.")
        except ValueError, LookupError, TypeError:  # from the playlist's parser, or from decryption
            self.error = CameraError("The stream is not MJPEG, MPEG-TS, fragmented MP4 or a valid HLS playlist.")
        data, self._unread = self._unread[:size], self._unread[size:]
        return bytes(data)

    def _download_segments(self) -> Iterator[bytes]:
        playlist = self._download_playlist(url := str(self._url))
        if variants := [variant for variant in playlist.playlists if variant.stream_info.bandwidth]:
            # Audio renditions are never requested.
            best = max(
                variants, key=lambda variant: (variant.stream_info.resolution or (), variant.stream_info.bandwidth)
            )
            playlist = self._download_playlist(url := best.absolute_uri)
        if playlist.is_endlist:
            raise CameraError(
                "The HLS playlist has ended, so it is not live. Search recordings with a job.", "not_live"
            )
        next_number, init_url = (playlist.media_sequence or 0) + len(_list_segments(playlist)), None
        timeout_seconds = max(self._timeout_seconds, 3 * min(playlist.target_duration or 0, 60))
        deadline = time.monotonic() + timeout_seconds
        while not playlist.is_endlist and not self._stop.wait(_PLAYLIST_POLL_SECONDS):
            if time.monotonic() > deadline:
                raise CameraError(f"The HLS playlist has had no new segment for {timeout_seconds:g} s.", "not_live")
            playlist, range_end = self._download_playlist(url), 0
            for number, segment in enumerate(_list_segments(playlist), playlist.media_sequence or 0):
                byte_range, range_end = _parse_byte_range(segment.byterange, range_end)
                if number < next_number or segment.gap_tag:
                    continue
                if (init := segment.init_section) and init.absolute_uri != init_url:
                    yield self._download(init_url := init.absolute_uri, _parse_byte_range(init.byterange, 0)[0])[0]
                if data := self._download(segment.absolute_uri, byte_range)[0]:
                    yield self._decrypt(data, segment.key, number)
                next_number, deadline = number + 1, time.monotonic() + timeout_seconds

    def _download_playlist(self, url: str) -> m3u8.M3U8:
        data, final_url = self._download(url)
        if not (text := data.decode("utf-8-sig")).startswith("#EXTM3U"):
            raise ValueError("not a playlist")
        return m3u8.loads(text, uri=final_url)

    def _decrypt(self, data: bytes, key: m3u8.Key | None, sequence_number: int) -> bytes:
        if key is None or key.method == "NONE":
            return data
        if key.method != "AES-128":
            raise CameraError("The HLS segments are encrypted with a method other than AES-128.")
        mode = ciphers.modes.CBC((int(key.iv, 16) if key.iv else sequence_number).to_bytes(16))
        decryptor = ciphers.Cipher(ciphers.algorithms.AES(self._download_key(key.absolute_uri)[0]), mode).decryptor()
        unpadder = padding.PKCS7(128).unpadder()
        return unpadder.update(decryptor.update(data) + decryptor.finalize()) + unpadder.finalize()

    def _download(self, url: str, byte_range: str | None = None) -> tuple[bytes, str]:
        """The content, and the URL after redirects. The camera's credentials go only to the camera's own origin."""
        request = self._http.build_request("GET", url, headers={"Range": byte_range} if byte_range else None)
        is_camera = (request.url.scheme, request.url.netloc) == (self._url.scheme, self._url.netloc)
        credentials = (self._url.username, self._url.password) if is_camera and self._url.userinfo else None
        auth = credentials and (self._auth or httpx.BasicAuth(*credentials))
        with closing(self._http.send(request, auth=auth, stream=True)) as response:
            if credentials and not self._auth and "digest" in response.headers.get("www-authenticate", "").lower():
                self._auth = httpx.DigestAuth(*credentials)
                return self._download(url, byte_range)
            content = bytearray()
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > _MAX_RESOURCE_BYTES or self._stop.is_set():
                    raise CameraError(f"An HLS playlist or segment is over {_MAX_RESOURCE_BYTES >> 20} MiB.")
            return bytes(content), str(response.url)


def _list_segments(playlist: m3u8.M3U8) -> list[m3u8.Segment]:
    """A low-latency playlist ends with the parts of an incomplete segment, which has no URI."""
    return [segment for segment in playlist.segments if segment.uri]


def _parse_byte_range(value: str | None, default_offset: int) -> tuple[str | None, int]:
    """The Range header for HLS's `LENGTH[@OFFSET]`, and the offset at which the range ends."""
    if not value:
        return None, 0
    length, _, offset = value.partition("@")
    start = int(offset or default_offset)
    return f"bytes={start}-{start + int(length) - 1}", start + int(length)


class Camera:
    """A camera that can be connected to repeatedly. A thread receives its packets, so each is timed as it arrives."""

    def __init__(self, url: str, options: VideoOptions | None = None, region: Region | None = None) -> None:
        self._url, self._options, self._region = url, options or VideoOptions(), region
        self._first_packet: tuple[int | None, bytes] | None = None  # of the latest connection over HTTP
        # The seconds that the consumer of `read_frames` has spent working, less the seconds that the frames cover.
        self.lag = 0.0

    def read_frames(self) -> Generator[Frame]:
        """Connects, and yields frames until it is closed.

        Raises `CameraError` when the stream ends, stalls, stops decoding or is not live, and `WalkError` if it cannot
        be decoded at all. Neither message holds the URL.
        """
        queue, stop = Queue[_QueueItem](_MAX_QUEUED_PACKETS), threading.Event()
        threading.Thread(target=self._receive, args=(queue, stop), name="camera", daemon=True).start()
        self.lag, self._updated_at = 0, time.monotonic()
        try:
            if not isinstance(source := self._dequeue(queue), FrameSource):
                assert isinstance(source, Exception)
                raise source
            previous_seconds = 0.0
            for frame in source.read_frames(self._read_packets(queue, source)):
                now = time.monotonic()
                self.lag = max(self.lag + now - self._updated_at - (frame.seconds - previous_seconds), 0)
                self._updated_at, previous_seconds = now, frame.seconds
                yield frame
            raise self._error
        finally:
            stop.set()

    def _read_packets(self, queue: Queue[_QueueItem], source: FrameSource) -> Iterator[ReceivedPacket]:
        """Sets `_error` and returns, instead of raising, so that the frames which `source` holds are still yielded."""
        frame_count, deadline = 0, None
        while isinstance(item := self._dequeue(queue), tuple):
            received_at, has_new_frames = item[1] or 0, source.decoded_frame_count > frame_count
            if deadline is None or has_new_frames:
                frame_count = source.decoded_frame_count
                deadline = received_at + (_DECODE_TIMEOUT_SECONDS if frame_count else TIMEOUT_SECONDS)
            elif received_at > deadline:
                item = CameraError("The camera sends data, but no frame can be decoded from it.", "unreadable_file")
                break
            yield item
        assert isinstance(item, Exception)
        self._error = item
        yield av.Packet(), None  # flushes the decoder

    def _dequeue(self, queue: Queue[_QueueItem]) -> _QueueItem:
        checkpoint()
        if not queue.empty():
            return queue.get()
        while True:
            with suppress(Empty):
                item = queue.get(timeout=_POLL_SECONDS)
                self.lag, self._updated_at = 0, time.monotonic()  # time spent waiting for the camera is not lag
                return item
            checkpoint()

    def _receive(self, queue: Queue[_QueueItem], stop: threading.Event) -> None:
        def enqueue(item: _QueueItem) -> None:
            while not stop.is_set():
                with suppress(Full):
                    return queue.put(item, timeout=_POLL_SECONDS)

        failure: Exception = CameraError("The camera ended its stream.")
        playlist = None
        try:
            with ExitStack() as stack:
                ca_file = ssl.get_default_verify_paths().cafile or certifi.where()  # the first honours SSL_CERT_FILE
                if (container := _open_stream(self._url, ca_file)) is None:
                    playlist = stack.enter_context(closing(HlsReader(self._url, ca_file, TIMEOUT_SECONDS, stop)))
                    container = av.open(playlist, "r", options=_COMMON_OPTIONS | _SEGMENT_OPTIONS)
                source = FrameSource(stack.enter_context(container), self._options, self._region)
                if not playlist and _is_recording(container, source.stream):
                    raise CameraError(_NOT_LIVE, "not_live")
                enqueue(source)
                for index, packet in enumerate(container.demux(source.stream)):
                    if stop.is_set():
                        return
                    if index == 0 and container.format.name not in ("rtsp", "mpjpeg"):
                        self._reject_replay((packet.pts, bytes(packet)))
                    enqueue((packet, time.time()))
        except av.ExitError:
            failure = CameraError(f"The camera sent nothing for {TIMEOUT_SECONDS:g} s.")
        except av.FFmpegError as error:  # its own text includes the URL
            advice = "Check its address, password, certificate and format."
            failure = CameraError(f"The stream cannot be read: {error.strerror}. {advice}")
        except Exception as error:  # raised again on the consumer's thread
            failure = error
        enqueue((playlist and playlist.error) or failure)

    def _reject_replay(self, first_packet: tuple[int | None, bytes]) -> None:
        """A file that is served without its length is recognisable only by starting with the same packet again."""
        if first_packet == self._first_packet:
            raise CameraError(_NOT_LIVE, "not_live")
        self._first_packet = first_packet


def _open_stream(url: str, ca_file: str) -> InputContainer | None:
    """None if the URL's format is not one that FFmpeg may open, as for an HLS playlist."""
    options = _COMMON_OPTIONS | {"ca_file": ca_file}
    if urlsplit(url).scheme in ("rtsp", "rtsps"):
        return av.open(url, "r", "rtsp", options | _RTSP_OPTIONS, timeout=TIMEOUT_SECONDS)
    with suppress(av.ArgumentError):
        return av.open(url, "r", None, options | _HTTP_OPTIONS, timeout=TIMEOUT_SECONDS)
    return None


def _is_recording(container: InputContainer, stream: av.VideoStream) -> bool:
    if container.format.name == "rtsp":
        return bool(container.duration)
    return bool(stream.frames) or 0 < (container.size or 0) < _PLACEHOLDER_BYTES
