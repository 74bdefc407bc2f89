"""Start times in recorders' paths, and the hours around a change of daylight saving."""

from datetime import datetime
from pathlib import PurePath

import pytest

from gaitdef.cli.output import CommandError
from gaitdef.cli.recorder.start_times import compile_time_format, parse_path_time, parse_time_zone, resolve_local_time

LOCAL, BERLIN = "2027-01-04T20:05:09", parse_time_zone("Europe/Berlin")
TIMES_BY_PATH = {
    "recordings/2027-01-04/20/front_door/05.09.mp4": f"{LOCAL}+00:00",  # Frigate
    "NVR_ch1_main_20270104200509_20270104210000.dav": LOCAL,  # Dahua
    "2027-01-04/001/dav/20/20.05.09-20.06.00[M][0@0][0].dav": LOCAL,
    "192.168.0.64_01_20270104200509939.mp4": LOCAL,  # Hikvision
    "2027-01-03/RecM02_DST20270104_200509_200534_6732828_983366.mp4": LOCAL,  # Reolink
    "Cam1.20270104_200509Z.mp4": f"{LOCAL}+00:00",
    "20270104-200509-001000_192.168.1.11-CH2.avi": LOCAL,
    "door/2027-01-04_20-05-09-123456.mp4": LOCAL,
    "2027-01-04/20-05-09.mp4": LOCAL,
    "2027/01/04/20.05.09.mkv": LOCAL,
    "record/20270104/20/05.mp4": "2027-01-04T20:05:00",
    "2025060107/46M14S_1748735174.mp4": "2025-05-31T23:46:14+00:00",
    "PXL_20270104_200509123.mp4": f"{LOCAL}+00:00",
    "2027-01-04T20:05:09-05:00.mp4": f"{LOCAL}-05:00",
    "2027-01-04T20-05-09.250+0530.mp4": f"{LOCAL}+05:30",
    "door 2027-01-04 20.05.09 GMT+1.mp4": f"{LOCAL}+01:00",
    "2027-01-04_20-05-09-0900.mp4": LOCAL,
    "2027-01-04_20-05-09zone1.mp4": LOCAL,
    "Clip 2027-01-04 at 8.05.09\u202fPM.mov": LOCAL,
    "2027-01-04_12.05.09am.mp4": "2027-01-04T00:05:09",
    "2027-01-04_20h05m09s.ts": LOCAL,
    "2027-01-04_20-05_12.mp4": "2027-01-04T20:05:00",
    "door 4-Jan-2027 20.05.09.mp4": LOCAL,
    "Door - January 4, 2027 at 8.05.09 PM.mp4": LOCAL,
    "2027-JAN-04_200509.mp4": LOCAL,
    "20270104_0001.mp4": None,
    "2027-01-04/123456/123456-video.mp4": None,
    "export_20270104_200509/door.mp4": None,
    "20271304_200509.mp4": None,
    "00010000123000000.mp4": None,
    "serial_2999999999.mp4": None,
}


def test_each_recorders_path_gives_its_start_time():
    path_times = {path: parse_path_time(PurePath("/", path)) for path in TIMES_BY_PATH}
    assert {path: found and found.time.isoformat() for path, found in path_times.items()} == TIMES_BY_PATH


@pytest.mark.parametrize(
    ("name", "time_format"),
    [
        ("04-01-2027 20.05.09", "%d-%m-%Y %H.%M.%S"),
        ("Door 1-4-2027, 8.05.09pm EST", "%m-%d-%Y, %I.%M.%S%p"),
        ("04_01_2027_20_05_09", "%d_%m_%Y*_%H_%M_%S"),
    ],
)
def test_a_date_with_the_day_or_month_first_needs_a_format(name, time_format):
    with pytest.raises(CommandError, match="--time-format"):
        parse_path_time(path := PurePath(f"/{name}.mp4"))
    assert parse_path_time(path, compile_time_format(time_format)).time.isoformat() == LOCAL


@pytest.mark.parametrize("time_format", ["%H%M", "%Y%m%d%H%M%Q", "%Y%m%d%H%M%M", "%Y%m%d%I%M", "%Y%m%d%H%M%"])
def test_an_incomplete_format_is_refused(time_format):
    with pytest.raises(CommandError, match="needs each of"):
        compile_time_format(time_format)


def test_a_repeated_hour_is_resolved_only_by_a_close_estimate():
    local_time = datetime(2026, 10, 25, 2, 30)
    for expected in ("2026-10-25T02:30:00+02:00", "2026-10-25T02:30:00+01:00"):
        estimate = datetime.fromisoformat(expected).timestamp() + 3
        assert resolve_local_time(local_time, BERLIN, estimate).isoformat() == expected
    for estimate in (None, datetime.fromisoformat("2026-10-26T09:00Z").timestamp()):
        with pytest.raises(CommandError, match=r"came twice.*\+01:00 or \+02:00"):
            resolve_local_time(local_time, BERLIN, estimate)


def test_a_skipped_hour_needs_a_fixed_offset():
    with pytest.raises(CommandError, match=r"was skipped.*--time-zone"):
        resolve_local_time(local_time := datetime(2027, 3, 28, 2, 30), BERLIN)
    assert resolve_local_time(local_time, parse_time_zone("+01:00")).isoformat() == "2027-03-28T02:30:00+01:00"
    edges = (datetime(2027, 3, 28, 1, 59, 59), datetime(2027, 3, 28, 3))
    before, after = (resolve_local_time(edge, BERLIN).timestamp() for edge in edges)
    assert after - before == 1
