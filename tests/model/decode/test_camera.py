"""Cameras over HTTP. Every clip here is synthetic, and every server is the test's own."""

import base64
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import trustme
from cryptography.hazmat.primitives import ciphers, padding

from gaitdef.model.decode import camera
from gaitdef.model.decode.camera import Camera
from gaitdef.model.errors import CameraError
from harness.cameras import PASSWORD, HttpCamera
from harness.live import wait_until
from harness.recorders import encode_recording, write_playlist

END = b"#EXT-X-ENDLIST\n"


def record_level(level, container="mpegts", **options):
    return encode_recording(np.full((30, 48, 64, 3), level, np.uint8), container=container, **options)


def read_levels(source, max_frames=100):
    """The brightness of each frame of one connection, to the nearest ten, and the error that ended it."""
    levels = []
    with closing(source.read_frames()) as frames, pytest.raises(CameraError) as caught:
        levels.extend(round(frame.to_image().mean(), -1) for frame in islice(frames, max_frames))
    return levels, caught.value


def publish_segment(web, url, segment_url, *tags):
    """Connects to `url`, and then adds `segment_url` to /live.m3u8, which starts with an old segment, and ends it."""
    web.files |= {"/old.ts": record_level(50), "/live.m3u8": write_playlist(["old.ts"], *tags)}
    web.requests.clear()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(read_levels, Camera(url))
        wait_until(lambda: result.done() or [path for path, _ in web.requests].count("/live.m3u8") >= 3)
        web.files["/live.m3u8"] = write_playlist(["old.ts", segment_url], *tags) + END
        return result.result()


def test_hls_over_https_is_verified_against_a_private_authority(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with HttpCamera(tls=context) as web:
        web.files["/new.ts"] = record_level(200)
        levels, error = publish_segment(web, f"{web.url}/live.m3u8", "new.ts")
        assert levels == [] and "certificate" in error.detail
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert publish_segment(web, f"{web.url}/live.m3u8", "new.ts")[0] == [200] * 30


def test_hls_with_a_separate_audio_track_reads_the_largest_video_variant():
    with HttpCamera() as web:
        web.files["/new.ts"] = record_level(200)
        web.files["/audio.m3u8"], web.files["/a.aac"] = (
            write_playlist(["a.aac"]),
            b"\xff\xf1\x50\x80\x01\x3f\xfc\0\0" * 99,
        )
        web.files["/main.m3u8"] = (
            b'#EXTM3U\n#EXT-X-MEDIA:TYPE=AUDIO,GROUP-ID="a",NAME="a",DEFAULT=YES,URI="audio.m3u8"\n'
            b'#EXT-X-STREAM-INF:BANDWIDTH=1000,RESOLUTION=32x24,AUDIO="a"\nsmall.m3u8\n'
            b'#EXT-X-STREAM-INF:BANDWIDTH=9000,RESOLUTION=64x48,AUDIO="a"\nlive.m3u8\n'
        )
        assert publish_segment(web, f"{web.url}/main.m3u8", "new.ts")[0] == [200] * 30


def test_hls_segments_may_be_encrypted_or_fragmented_mp4():
    key, padder = bytes(range(16)), padding.PKCS7(128).padder()
    encryptor = ciphers.Cipher(ciphers.algorithms.AES(key), ciphers.modes.CBC((1).to_bytes(16))).encryptor()
    fragmented = record_level(150, "mp4", muxer_options={"movflags": "frag_keyframe+empty_moov+default_base_moof"})
    split = fragmented.index(b"moof") - 4
    with HttpCamera() as web:
        web.files = {"/key": key, "/init.mp4": fragmented[:split], "/new.m4s": fragmented[split:]}
        web.files["/new.ts"] = encryptor.update(padder.update(record_level(200)) + padder.finalize())
        url = f"{web.url}/live.m3u8"
        assert publish_segment(web, url, "new.ts", '#EXT-X-KEY:METHOD=AES-128,URI="key"')[0] == [200] * 30
        assert publish_segment(web, url, "new.m4s", '#EXT-X-MAP:URI="init.mp4"')[0] == [150] * 30


def test_the_password_goes_only_to_the_camera_and_never_to_a_proxy(monkeypatch):
    with HttpCamera() as web, HttpCamera() as other, HttpCamera() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False)
        other.files["/new.ts"] = record_level(200)
        url = web.url.replace("//", f"//admin:{PASSWORD}@") + "/live.m3u8"
        assert publish_segment(web, url, f"{other.url}/new.ts")[0] == [200] * 30
        assert web.requests[-1][1] == f"Basic {base64.b64encode(f'admin:{PASSWORD}'.encode()).decode()}"
        assert (other.requests, proxy.requests) == ([("/new.ts", None)], [])


def test_no_playlist_or_redirect_leads_to_a_local_file(tmp_path):
    (file := tmp_path / "local.ts").write_bytes(record_level(200))
    with HttpCamera() as web:
        web.files["/list"] = f"ffconcat version 1.0\nfile 'file:{file}'\n".encode()
        web.redirects["/hop.ts"] = f"file://{file}"
        for segment_url in (f"file:{file}", "hop.ts"):
            assert publish_segment(web, f"{web.url}/live.m3u8", segment_url)[0] == []
        for path in ("/hop.ts", "/list"):
            assert read_levels(Camera(web.url + path))[0] == []


def test_an_ended_or_frozen_playlist_and_a_file_are_never_played(monkeypatch):
    monkeypatch.setattr(camera, "TIMEOUT_SECONDS", 3)
    with HttpCamera() as web:
        web.files = {"/a.ts": record_level(50), "/a.mp4": record_level(50, "mp4")}
        web.files |= {"/frozen.m3u8": write_playlist(["a.ts"]), "/ended.m3u8": write_playlist(["a.ts"]) + END}
        for path in web.files:
            levels, error = read_levels(Camera(web.url + path))
            assert (path, levels, error.code) == (path, [], "not_live")


def test_a_file_that_is_served_without_its_length_is_played_only_once():
    with HttpCamera() as web:
        web.files["/a.ts"], web.sends_length = record_level(50), False
        source = Camera(f"{web.url}/a.ts")
        assert read_levels(source)[0][:25] == [50] * 25
        levels, error = read_levels(source)
        assert (levels, error.code) == ([], "not_live")
