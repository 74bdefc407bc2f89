"""Parses a multipart/form-data body as it arrives. The caller decides where each file's bytes go.

Starlette's parser spools files to disk, decodes a part that has no file name as text, and accepts a truncated body.
"""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from typing import BinaryIO, NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from gaitdef.model.decode.limits import MAX_RECORDING_BYTES
from gaitdef.service.api.problems import Problem

_MAX_FIELDS = 32
_MAX_FIELD_BYTES = 1 << 20

_UPLOAD_TIMEOUT_SECONDS = 24 * 3600  # the stall timeout still applies
_MULTIPART_OVERHEAD_BYTES = 1 << 20
_MAX_FILENAME_LENGTH = 255


class FileHeader(NamedTuple):
    field_name: str
    filename: str


class FormReader:
    """Each part in one of `file_fields` is a file. Other parts are text, and are collected in `fields`."""

    def __init__(self, file_fields: Sequence[str], max_files: int) -> None:
        self.fields: dict[str, str] = {}
        self._file_fields, self._max_files = file_fields, max_files
        self._file_count = self._field_count = 0
        self._file_events: list[FileHeader | bytes] = []
        self._header_name = self._header_value = self._disposition = b""
        self._field_name: str | None = None  # None while the current part is a file
        self._field_value = bytearray()
        self._is_complete = False

    async def iter_files(self, request: Request, chunks: AsyncIterable[bytes]) -> AsyncIterator[FileHeader | bytes]:
        """Yield each file's header, followed by its content in pieces. `chunks` is the body of `request`."""
        if not (boundary := parse_options_header(request.headers["content-type"])[1].get(b"boundary")):
            raise _create_syntax_problem("Its Content-Type has no boundary.")
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._append_header_name,
                    "on_header_value": self._append_header_value,
                    "on_header_end": self._end_header,
                    "on_headers_finished": self._begin_content,
                    "on_part_data": self._append_content,
                    "on_part_end": self._end_part,
                    "on_end": self._end_body,
                },
            )
            async for chunk in chunks:
                parser.write(chunk)
                for event in self._file_events:
                    yield event
                self._file_events.clear()
        except FormParserError:
            raise _create_syntax_problem("Its syntax is invalid.") from None
        if not self._is_complete:
            raise _create_syntax_problem("It ends before its closing boundary.")

    def _append_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _append_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _end_header(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _begin_content(self) -> None:
        options, self._disposition = parse_options_header(self._disposition)[1], b""
        if b"name" not in options:
            raise _create_syntax_problem("A part's Content-Disposition has no name.")
        if (name := _decode_text(options[b"name"])) in self._file_fields:
            self._field_name, self._file_count = None, self._file_count + 1
            self._file_events.append(FileHeader(name, _decode_text(options.get(b"filename", b""))))
        elif b"filename" in options:
            raise create_missing_walk_problem(self._file_fields)
        else:
            self._field_name, self._field_count = name, self._field_count + 1
        if self._file_count > self._max_files:
            raise _create_syntax_problem(f"It has too many files: the limit is {self._max_files:,}.")
        if self._field_count > _MAX_FIELDS:
            raise _create_syntax_problem(f"It has over {_MAX_FIELDS} text fields.")

    def _append_content(self, data: bytes, start: int, end: int) -> None:
        if self._field_name is None:
            self._file_events.append(data[start:end])
            return
        self._field_value += data[start:end]
        if len(self._field_value) > _MAX_FIELD_BYTES:
            raise _create_syntax_problem(f"A text field is over {_MAX_FIELD_BYTES:,} bytes.")

    def _end_part(self) -> None:
        if self._field_name is not None and self._field_value:  # an HTML form sends its blank fields too
            self.fields[self._field_name] = _decode_text(self._field_value)
        self._field_value.clear()

    def _end_body(self) -> None:
        self._is_complete = True


def is_multipart(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == "multipart/form-data"


def create_missing_walk_problem(file_fields: Sequence[str] = ("walk",)) -> Problem:
    is_pair = len(file_fields) > 1
    remedy = "the multipart fields 'a' and 'b'" if is_pair else "it as the multipart field 'walk', or as the body"
    return Problem(422, "walk_missing", f"A walk is missing, or came in another field. Send {remedy}.")


def _create_syntax_problem(cause: str) -> Problem:
    detail = f"The multipart body cannot be read. {cause} Send the walk as one file, such as a ZIP."
    return Problem(400, "bad_multipart", detail)


def _decode_text(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")  # what an older client sends


# From an HTTP request to a recording on disk. The body is written as it arrives, so its size costs no memory.


class ReceivedRecording(NamedTuple):
    digest: str  # SHA-256
    size_bytes: int
    filename: str | None
    fields: dict[str, str]  # the form's text fields


async def receive_recording(request: Request, file: BinaryIO, check_space: Callable[[int], None]) -> ReceivedRecording:
    """Write the upload to `file`, durably. `check_space(size)` must raise if the disk cannot take `size` more bytes."""
    request.state.body_limit = MAX_RECORDING_BYTES + _MULTIPART_OVERHEAD_BYTES
    request.state.upload_timeout = _UPLOAD_TIMEOUT_SECONDS
    if (content_length := int(request.headers.get("content-length", 0))) <= request.state.body_limit:
        check_space(content_length)  # a larger body is refused for its size when it is read
    reader, sha256, filename = FormReader(["walk"], max_files=1), hashlib.sha256(), ""

    def write_chunk(chunk: bytes) -> None:
        check_space(len(chunk))
        sha256.update(chunk)
        file.write(chunk)
        file.flush()  # a file whose modification time stops changing is deleted as abandoned

    events: AsyncIterator[FileHeader | bytes] = request.stream()
    if is_multipart(request):
        events = reader.iter_files(request, request.stream())
    async for event in events:
        if isinstance(event, FileHeader):
            filename = "".join(filter(str.isprintable, event.filename))[-_MAX_FILENAME_LENGTH:]
        else:
            await asyncio.to_thread(write_chunk, event)
    if not file.tell():
        raise create_missing_walk_problem()
    await asyncio.to_thread(os.fsync, file.fileno())
    return ReceivedRecording(sha256.hexdigest(), file.tell(), filename or None, reader.fields)
