"""A request as a value, so that each route is described once and can be sent with or without `await`."""

import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import update_wrapper
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, BinaryIO, Self, overload
from urllib.parse import quote

import httpx

from gaitdef.client.errors import Refused, parse_error
from gaitdef.uploads import UploadError, read_upload_files

# The path of a file or of a directory of frames, a file's content, or several files as names and contents.
Walk = str | os.PathLike[str] | bytes | Sequence[tuple[str, bytes]]
Recording = str | os.PathLike[str] | bytes | BinaryIO
Files = list[tuple[str, tuple[str, bytes]]]
_PAGE = 1000


@dataclass(frozen=True)
class Call[Result]:
    method: str
    path: str
    query: Mapping[str, object] = field(default_factory=dict)
    json: Mapping[str, object] | None = None
    form: Mapping[str, object] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    files: Files | None = None
    recording: Recording | None = None  # streamed as the file `walk`
    output_file: BinaryIO | None = None  # receives the response body as it arrives
    is_repeatable: bool = False  # sending it twice does no more than sending it once. A GET or a PUT always is
    is_raw: bool = False  # the result is the body's bytes

    @property
    def is_replayable(self) -> bool:
        """False if a retry could send only the remainder of `recording`, or append to a partial `output_file`."""
        return self.output_file is None and (not hasattr(self.recording, "read") or _is_seekable(self.recording))

    @contextmanager
    def open_request(self, http: httpx.Client | httpx.AsyncClient) -> Iterator[httpx.Request]:
        """Yield the request. If `recording` is a path, its file stays open until the block ends."""
        form = {name: ",".join(map(str, v)) if isinstance(v, list) else str(v) for name, v in _given(self.form).items()}
        with ExitStack() as stack:
            files: Any = self.files
            if (recording := self.recording) is not None:
                if isinstance(recording, str | os.PathLike):
                    recording = stack.enter_context(open(recording, "rb"))  # noqa: PTH123 (`Path("")` is ".")
                content = recording if isinstance(recording, bytes) else _wrap_file(recording)
                filename = PurePath(str(getattr(recording, "name", "recording"))).name
                files = [("walk", (filename.encode(errors="replace").decode(), content))]
            yield http.build_request(
                self.method,
                self.path,
                params=_given(self.query),
                json=self.json,
                data=form,
                files=files,
                headers=self.headers,
            )

    def parse_response(self, response: httpx.Response) -> Result:
        """Raises the service's error, if it answered with one."""
        is_json = response.status_code != 204 and response.headers.get("content-type") == "application/json"
        if not (response.is_success and (is_json or self.is_raw or response.status_code == 204)):
            raise parse_error(response)
        result: Result = response.json() if is_json else response.content if self.is_raw else None  # type: ignore[assignment]
        return result

    def page(self, cursor: str | None) -> Call[Any]:
        paging = {"limit": _PAGE, "cursor": cursor}
        if self.json is None:
            return replace(self, query={**self.query, **paging})
        return replace(self, json={**self.json, **paging})


def _given(values: Mapping[str, object]) -> dict[str, Any]:
    """Those that are not None. A time with no zone is taken to be this machine's."""
    return {
        name: value.astimezone().isoformat() if isinstance(value, datetime) else value
        for name, value in values.items()
        if value is not None
    }


def build_path(*steps: str) -> str:
    """Build a URL path from escaped segments, refusing any id that would lead to another route."""
    if any(not step.strip(".") or "/" in step for step in steps):
        raise Refused(
            "invalid_request", "An id cannot be empty, be dots alone or contain '/'. Use letters, digits and _ . : -"
        )
    return "".join("/" + quote(step, safe="", errors="replace") for step in steps)


def build_multipart_files(walk: Walk, field_name: str = "walk") -> Files:
    """Raises `Refused` if `walk` is a path that `read_upload_files` rejects."""
    if isinstance(walk, bytes):
        walk = [("walk", walk)]
    elif isinstance(walk, str | os.PathLike):
        try:
            walk = read_upload_files(walk)
        except UploadError as error:
            raise Refused(error.code, error.detail) from None
    return [(field_name, (name.encode(errors="replace").decode(), content)) for name, content in walk]


def _is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()


def _wrap_file(file: BinaryIO) -> SimpleNamespace:
    """Hide `fileno` from httpx, which would take Content-Length from it. That is wrong for a pipe or a gzip file."""
    if isinstance(file, io.TextIOBase):
        raise TypeError("`recording` is open in text mode. Open it with 'rb'.")
    if _is_seekable(file):
        return SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
    return SimpleNamespace(read=file.read)


class Blocking:
    def send[Result](self, call: Call[Result]) -> Result:
        raise NotImplementedError

    def pages[Item](self, call: Call[Item]) -> Iterator[Item]:
        page = self.send(call.page(None))
        while True:
            yield from page["items"]
            if page["next"] is None:
                return
            page = self.send(call.page(page["next"]))


class Awaiting:
    async def send[Result](self, call: Call[Result]) -> Result:
        raise NotImplementedError

    async def pages[Item](self, call: Call[Item]) -> AsyncIterator[Item]:
        page = await self.send(call.page(None))
        while True:
            for item in page["items"]:
                yield item
            if page["next"] is None:
                return
            page = await self.send(call.page(page["next"]))


class _Method[**Arguments, Result]:
    def __init__(self, describe: Callable[Arguments, Call[Result]]) -> None:
        self._describe = describe

    def _sent_by(self, send: Callable[[Call[Result]], Any]) -> Any:
        def method(*arguments: Arguments.args, **options: Arguments.kwargs) -> Any:
            return send(self._describe(*arguments, **options))

        return update_wrapper(method, self._describe)


class endpoint[**Arguments, Result](_Method[Arguments, Result]):
    """Makes a function that describes a call into a method that sends it. On an async client, that is awaited."""

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[Arguments, Result]: ...
    @overload
    def __get__(self, client: Awaiting, owner: type) -> Callable[Arguments, Awaitable[Result]]: ...
    def __get__(self, client: Blocking | Awaiting | None, owner: type) -> Any:
        return self if client is None else self._sent_by(client.send)


class listing[**Arguments, Item](_Method[Arguments, Item]):
    """The same for a route that answers in pages. The method yields every item, and fetches pages as it goes."""

    @overload
    def __get__(self, client: None, owner: type) -> Self: ...
    @overload
    def __get__(self, client: Blocking, owner: type) -> Callable[Arguments, Iterator[Item]]: ...
    @overload
    def __get__(self, client: Awaiting, owner: type) -> Callable[Arguments, AsyncIterator[Item]]: ...
    def __get__(self, client: Blocking | Awaiting | None, owner: type) -> Any:
        return self if client is None else self._sent_by(client.pages)
