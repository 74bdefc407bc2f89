"""The options beside a walk, and the ways in which clients send them."""

import gzip
import io
import json
import tarfile
import zipfile
from functools import cache

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco

from gaitdef.model import synthetic
from harness.live import generate_walk_npy

WALKS = "/galleries/default/subjects/ada/walks"
OPTIONS = {"name": "Zoë Åberg", "consent": "form-7", "expires_at": "2099-01-31T00:00:00Z", "source": "lobby"}
OTHER_FILES = [("README.txt", b"Masks."), ("camera.json", b'{"name": "Camera 2"}')]


@cache
def encode_run_lengths():
    codes = [coco.encode(np.asfortranarray(mask > 0, np.uint8)) for mask in synthetic.render_walk(1, frames=60)]
    return [{"size": code["size"], "counts": code["counts"].decode()} for code in codes]


def build_coco_json(**keys):
    return json.dumps({"masks": encode_run_lengths(), **keys}, ensure_ascii=False)


def build_zip(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in [*OTHER_FILES, ("walk.json", text)]:
            archive.writestr(name, content)
    return file.getvalue()


def build_tar_gz(text):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        entry = tarfile.TarInfo("walk.json")
        entry.size = len(text.encode())
        archive.addfile(entry, io.BytesIO(text.encode()))
    return gzip.compress(file.getvalue())


UPLOAD_FORMATS = {
    "the body": lambda text: {"content": text.encode()},
    "after white space": lambda text: {"content": b" \n" * 50 + text.encode()},
    "with a byte order mark": lambda text: {"content": text.encode("utf-8-sig")},
    "UTF-16": lambda text: {"content": text.encode("utf-16")},
    "UTF-16, big-endian": lambda text: {"content": text.encode("utf-16-be")},
    "a file": lambda text: {"files": {"walk": ("walk.json", text.encode())}},
    "a part with no file name": lambda text: {"files": {"walk": (None, text.encode("utf-16"))}},
    "a folder": lambda text: {"files": [("walk", part) for part in [*OTHER_FILES, ("walk.json", text.encode())]]},
    "a ZIP": lambda text: {"content": build_zip(text)},
    "a tar.gz": lambda text: {"content": build_tar_gz(text)},
}


def get_stored_walk(api):
    [walk] = api.items(WALKS)
    return {**walk, "name": api.get("/galleries/default/subjects/ada").json()["name"]}


@pytest.mark.parametrize("upload_format", UPLOAD_FORMATS)
def test_options_in_coco_json_are_stored_for_every_upload_format(api, upload_format):
    assert api.post(WALKS, **UPLOAD_FORMATS[upload_format](build_coco_json(**OPTIONS))).status_code == 201
    assert get_stored_walk(api).items() >= OPTIONS.items()


def test_request_options_override_file_options(api):
    file = {"walk": build_coco_json(**{**OPTIONS, "source": None}).encode()}
    api.post(WALKS, files=file, data={"name": "Ada"}, params={"consent": "form-8", "source": "gate"})
    assert get_stored_walk(api).items() >= {**OPTIONS, "name": "Ada", "consent": "form-8", "source": "gate"}.items()


def test_a_misspelt_option_is_refused_wherever_it_is_and_nothing_is_enrolled(api):
    keys = ["expire_at", "expiresAt", "expires", "expiry", "expiration", "concent", "Name", "nmae", "FPS", "sorce"]
    for key in keys:
        for request in (
            {"content": build_coco_json(**{key: "SECRET"})},
            {"files": {"walk": build_coco_json(**{key: "SECRET"}).encode("utf-16")}},
            {"files": {"walk": build_coco_json().encode()}, "data": {key: "SECRET"}},
            {"content": build_coco_json(), "params": {key: "SECRET"}},
        ):
            reply = api.post(WALKS, **request)
            assert (reply.status_code, reply.json()["code"]) == (422, "invalid_request"), key
            assert key in reply.json()["detail"]
            assert "SECRET" not in reply.text
    assert api.items("/galleries") == []


def test_a_bad_value_or_a_gallery_in_the_json_is_refused(api):
    assert api.post(WALKS, files={"walk": build_coco_json(expires_at="soon").encode()}).status_code == 422
    assert "URL" in api.post("/identify", content=build_coco_json(gallery="north")).json()["detail"]


def test_standard_coco_keys_are_not_parsed_as_options(api):
    list_keys = "info licenses images categories videos file_names names sources"
    scalar_keys = "type version description date_created height width length id video_id category_id score file_name "
    scalar_keys += "image_id source_video_path subject time size contributor frame_count"
    file = {**{key: [] for key in list_keys.split()}, **dict.fromkeys(scalar_keys.split(), 1), **OPTIONS}
    file["annotations"] = [{"segmentations": encode_run_lengths()}]
    assert api.post(WALKS, files={"walk": json.dumps(file).encode()}).status_code == 201
    assert api.post("/identify", json=file).json()["subject"] == "ada"


def test_parts_with_no_file_name_are_read_as_they_were_sent(api):
    def get_embedding(parts):
        return api.post("/embed", files=[("walk", part) for part in parts]).raise_for_status().json()["embedding"]

    large_npy = generate_walk_npy(1, frames=60) + bytes(1 << 20)  # over the parser's limit for a text field
    assert get_embedding([(None, large_npy)]) == get_embedding([("walk.npy", large_npy)])
    frames = [cv2.imencode(".png", mask)[1].tobytes() for mask in synthetic.render_walk(1, frames=60)]
    assert get_embedding([(None, frame) for frame in frames]) == get_embedding(
        [(f"{n}.png", f) for n, f in enumerate(frames)]
    )


def test_a_label_selects_one_of_two_people_in_a_label_map(api):
    ada, bo = (np.pad(synthetic.render_walk(n, frames=60) > 0, ((0, 0), (9, 9), (9, 9))) for n in (1, 2))
    label_map_file, single_person_file = io.BytesIO(), io.BytesIO()
    np.save(label_map_file, np.concatenate([ada * np.uint8(3), bo * np.uint8(7)], axis=2))
    np.save(single_person_file, bo)
    assert api.post("/embed", content=label_map_file.getvalue()).json()["code"] == "several_people"
    reply = api.post("/embed", params={"label": 7}, content=label_map_file.getvalue()).json()
    assert reply["embedding"] == api.post("/embed", content=single_person_file.getvalue()).json()["embedding"]
