import asyncio
from types import SimpleNamespace

import pytest

from gaitdef.service.api.multipart import FileHeader, FormReader
from gaitdef.service.api.problems import Problem

CONTENT = b"\xff\x00\r\n--not-the-boundary\r\n--"


def encode_form(*parts):
    encoded_parts = (b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts)
    return b"".join(encoded_parts) + b"--b--\r\n"


def parse_form(body, chunk_size=1 << 16):
    async def iter_chunks():
        for offset in range(0, len(body), chunk_size):
            yield body[offset : offset + chunk_size]

    async def read_files():
        files, request = {}, SimpleNamespace(headers={"content-type": "multipart/form-data; boundary=b"})
        async for event in reader.iter_files(request, iter_chunks()):
            if isinstance(event, FileHeader):
                files[filename := event.filename] = b""
            else:
                files[filename] += event
        return files

    reader = FormReader(["walk"], max_files=2)
    return asyncio.run(read_files()), reader.fields


@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 16])
def test_the_result_does_not_depend_on_chunk_boundaries(chunk_size):
    body = encode_form(
        (b'name="name"', "Zoë".encode()),
        (b'name="walk"', CONTENT),
        (b'name="fps"', b""),
        ('name="walk"; filename="é/1.png"'.encode(), CONTENT),
        (b'name="consent"', "é".encode("latin-1")),
    )
    assert parse_form(body, chunk_size) == ({"": CONTENT, "é/1.png": CONTENT}, {"name": "Zoë", "consent": "é"})


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([(b'name="walk"', b"x")] * 3, "too many files"),
        ([(b'name="fps"', b"")] * 33, "over 32 text fields"),
        ([(b'name="fps"', bytes((1 << 20) + 1))], "text field is over"),
        ([(b'filename="1.png"', b"x")], "has no name"),
        ([(b'name="file"; filename="1.png"', b"x")], "came in another field"),
    ],
)
def test_an_invalid_form_is_refused_with_its_cause(parts, cause):
    with pytest.raises(Problem, match=cause):
        parse_form(encode_form(*parts))
