"""Reading tables and Geolife directories. Every file here is synthetic."""

import bz2
import gzip
import lzma
import zipfile

import pytest

from gaitdef.traces import TraceError
from gaitdef.traces.source import read_source

HEADER = "user,time,lat,lon\n"
CLEAN_CSV = HEADER + "Zoë,2024-03-01T08:30:00Z,48.5,-2.25\nZoë,2024-03-14T17:00:00Z,-8.125,2.5\n"
EXPECTED_FIXES = [[0, 1709281800, 48.5, -2.25], [0, 1710435600, -8.125, 2.5]]
PREAMBLE = (
    "Geolife trajectory\r\nWGS 84\r\nAltitude is in Feet\r\nReserved 3\r\n0,2,255,My Track,0,0,2,8421376\r\n0\r\n"
)


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="fixes.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(tmp_path / name, **options)

    return write_and_read


def make_csv(*times):
    return HEADER + "".join(
        f'a,"{time}",{lat},{lon}\n' for time, (*_, lat, lon) in zip(times, EXPECTED_FIXES, strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        *(CLEAN_CSV.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(CLEAN_CSV.replace("\n", ending) for ending in ("\r\n", "\r", ",\n", "\n\n,,,\n")),
        *(CLEAN_CSV.replace(",", delimiter) for delimiter in ("\t", "|", " , ")),
        "sep=;\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
        "Fixes by user, March\n\n" + CLEAN_CSV,
        CLEAN_CSV + HEADER,
        CLEAN_CSV.replace(HEADER, "User ID,Timestamp (UTC),Latitude,LNG\n"),
        CLEAN_CSV.replace(HEADER, "user_id,tracked_at,latitude,longitude\n"),
        CLEAN_CSV.replace("Zoë", "Zoë\N{NO-BREAK SPACE}Li", 1).replace("Zoë,", "Zoë Li,"),
        CLEAN_CSV.replace("Zoë", "Zoe\N{COMBINING DIAERESIS}", 1),
        CLEAN_CSV.replace("-2.25", "2.25° W").replace("-8", "\N{MINUS SIGN}8"),
        'lon,note,lat,date,time,uid\n2.5,"two\nlines",-8.125,14.03.2024,17:00,7\n-2.25,,48.5,1.3.2024,8:30,7\n',
        "7\t2024-03-14T17:00:00Z\t-8.125\t2.5\tab12\n7\t2024-03-01T08:30:00Z\t48.5\t-2.25\tcd34\n",
        make_csv(1709281800, 1710435600),
        make_csv(1709281800000, 1710435600000),
        make_csv(45352.3541667, 45365.7083333),
        make_csv(20240301083000, 20240314170000),
        make_csv("2024-03-01 09:30+01:00", "2024/03/14 17:00"),
        make_csv("3/1/2024 8:30 AM", "3/14/2024 5:00 PM"),
        make_csv("1 Mar 2024 08:30", "March 14, 2024 17:00"),
    ],
    ids=lambda content: ascii(content[:40]),
)
def test_csv_dialects_and_time_formats_parse_to_the_same_fixes(read_content, content):
    source = read_content(content)
    assert source.fixes.to_numpy().tolist() == EXPECTED_FIXES
    assert source.counts == {"rows": 2, "bad_rows": 0, "zero_fixes": 0}


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_read_and_truncated_files_rejected(read_content, suffix, codec):
    compressed = codec.compress(CLEAN_CSV.encode())
    assert read_content(compressed, f"fixes.csv.{suffix}").fixes.to_numpy().tolist() == EXPECTED_FIXES
    with pytest.raises(TraceError, match="cannot be read"):
        read_content(compressed[:-20], f"fixes.csv.{suffix}")


def test_zip_archive_must_contain_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "fixes.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN_CSV)
    assert read_source(tmp_path / "fixes.zip").fixes.to_numpy().tolist() == EXPECTED_FIXES
    with zipfile.ZipFile(tmp_path / "fixes.zip", "a") as archive:
        archive.writestr("b.csv", CLEAN_CSV)
    with pytest.raises(TraceError, match="Multiple files"):
        read_source(tmp_path / "fixes.zip")


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (make_csv("01/03/2024 08:30", "02/03/2024 17:00"), "'01/03/2024 08:30' on line 2.*--dates", {}),
        (make_csv("13/03/2024 08:30", "03/14/2024 17:00"), "--dates", {}),
        (make_csv("01/03/24 08:30", "14/03/24 17:00"), "--dates", {}),
        (make_csv("08:30", "17:00"), "no valid time, such as '08:30' on line 2", {}),
        (make_csv(1, 2), "no valid time", {}),
        (make_csv("1.70928E+12", "1.71044E+12"), "no valid time", {}),
        (CLEAN_CSV.replace("user,", "user,device_id,"), "'user' or 'device_id'.*--column user=", {}),
        (CLEAN_CSV.replace("lat,lon", "y,x"), "no lat column", {}),
        (CLEAN_CSV.removeprefix(HEADER), "needs a header", {}),
        (CLEAN_CSV.replace("48.5", "116.5"), "line 2.*swapped", {}),
        (CLEAN_CSV.replace(".", ","), "line 2 does not match the header", {}),
        (CLEAN_CSV.replace("Zoë", '"Zoë', 1), "unclosed quote", {}),
        (HEADER + "a,2024-03-01,0,0\n", r"\(0, 0\)", {}),
        (HEADER, "no rows", {}),
        ("", "empty", {}),
        (gzip.compress(CLEAN_CSV.encode() * 9, mtime=0), "not text", {}),
        (CLEAN_CSV, "not a time zone", {"timezone": "Mars/Olympus"}),
        (CLEAN_CSV, "--dates takes", {"dates": "myd"}),
        (CLEAN_CSV, "ROLE=NAME", {"columns": ["who"]}),
        (CLEAN_CSV, "no leg column", {"columns": ["trip=leg"]}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_ambiguous_or_invalid_input_raises_a_specific_error(read_content, content, message, options):
    with pytest.raises(TraceError, match=message):
        read_content(content, **options)


def test_options_resolve_ambiguous_columns_and_dates(read_content):
    content = make_csv("01/03/24 09:30", "14/03/24 17:00Z").replace("lat,lon", "y,x")
    source = read_content(content, columns=["lat=y", "lon=X"], dates="dmy", timezone="Europe/Oslo")
    assert source.fixes.to_numpy().tolist() == EXPECTED_FIXES


def test_bad_rows_and_zero_fixes_are_counted(read_content):
    valid_row = "a,2024-03-01T08:30:00Z,0,5\n"
    bad_rows = "a,soon,1,1\n,2024-03-01,1,1\na,2024-03-01,91,1\na,2024-03-01,1\na,2024-03-01,1,5,2\n"
    source = read_content(HEADER + valid_row * 30 + bad_rows + "a,2024-03-01,0.0,0\n")
    assert source.counts == {"rows": 36, "bad_rows": 5, "zero_fixes": 1, "first_bad_line": 32}
    assert len(source.fixes) == 30


def test_geolife_directory_is_read_by_user_and_file(tmp_path):
    with pytest.raises(TraceError, match=r"no \.plt files"):
        read_source(tmp_path)
    line = "39.9,116.3,0,492,39744.1201851852,2008-10-23,02:53:04\r\n"
    files = {"000/Trajectory/a": line * 9, "000/Trajectory/b": "", "001/Trajectory/a": "truncated\r\n" + line}
    for name, lines in files.items():
        (path := tmp_path / "Data" / f"{name}.plt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PREAMBLE + lines)
    source = read_source(tmp_path)
    assert source.counts == {"rows": 11, "bad_rows": 1, "zero_fixes": 0}
    assert source.fixes.drop_duplicates().to_numpy().tolist() == [
        [0, 1224730384, 39.9, 116.3, 0],
        [1, 1224730384, 39.9, 116.3, 2],
    ]
