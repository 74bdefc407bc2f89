"""The console's pages. They are in one file so that they share a server. Walkers are synthetic, except KTH's."""

import csv
import io
import json
import re
import zipfile
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from gaitdef.cli.demo import ENROLLED
from gaitdef.model import synthetic
from gaitdef.model.errors import VideoModelError
from gaitdef.model.video.encoding import encode_rgb_video
from harness.cameras import PASSWORD, HttpCamera
from harness.live import generate_walk_npy, wait_until
from harness.scenes import Crossing, render_scene

KTH = Path(__file__).parents[4] / "shared/data/kth"
MARKUP = '<img src=x onerror="document.title=1">Zoë'
CONFIRM, REJECT, WITHDRAW, SHOW = (
    re.compile(f"^{label} ") for label in ("Confirm", "Reject", "Withdraw", "Show(?! more| new)")
)


def profiles(*names):
    """Selects the browser profiles in which a test runs by default. See conftest.py."""

    def decorate(test):
        test.profiles = names
        return test

    return decorate


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Videos are WebM, since Debian's Firefox needs another package for H.264. No browser plays MPEG-TS."""
    pair = render_scene([Crossing(ENROLLED["ben"], take=1), Crossing(ENROLLED["chloe"], take=1, start=30)])
    single = render_scene([Crossing(ENROLLED["ada"], take=1)])
    contents = {
        "ada.npy": generate_walk_npy(ENROLLED["ada"], 1, frames=50),
        "ben.npy": generate_walk_npy(ENROLLED["ben"], 1, frames=50),
        "notes.txt": b"This is not a walk.",
        "pair.webm": encode_rgb_video(pair, container="webm"),
        "unplayable.ts": encode_rgb_video(pair, container="mpegts"),
        "portrait.webm": encode_rgb_video(
            np.pad(single, ((0, 0), (240, 240), (0, 0), (0, 0)), "edge"), container="webm"
        ),
        "sideways.webm": encode_rgb_video(np.rot90(single, axes=(1, 2)), container="webm"),
    }
    directory = tmp_path_factory.mktemp("files")
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return SimpleNamespace(**{name.split(".")[0]: directory / name for name in contents})


def list_minutes(count):
    return [(datetime(2027, 1, 4, 8) + timedelta(minutes=index)).isoformat() for index in range(count)]


def assert_box_covers_walker(box):
    """The middle of the box must hold the walker's dark clothes, and the rest of the frame must hold far less."""
    expect(box).to_be_visible()
    wait_until(lambda: box.evaluate("(box) => box.parentElement.querySelector('video').readyState >= 2"))
    inside, overall = box.evaluate("""(box) => {
        const video = box.parentElement.querySelector("video");
        const [area, frame] = [box, video].map((element) => element.getBoundingClientRect());
        const context = new OffscreenCanvas(frame.width, frame.height).getContext("2d");
        context.drawImage(video, 0, 0, frame.width, frame.height);
        const getDarkFraction = (...rectangle) => {
            const greens = context.getImageData(...rectangle).data.filter((_, index) => index % 4 === 1);
            return greens.filter((green) => green < 115).length / greens.length;
        };
        const [x, y] = [area.x - frame.x + area.width / 4, area.y - frame.y + area.height / 4];
        const inside = getDarkFraction(x, y, area.width / 2, area.height / 2);
        return [inside, getDarkFraction(0, 0, frame.width, frame.height)];
    }""")
    assert inside > 0.4 > 2 * overall


# Sessions and galleries


def test_only_a_refused_key_signs_the_user_out(ui, server):
    key = server.create_key("identify")
    ui.page.goto(server.url)
    ui.fill({"API key": "not-a-key"})
    ui.press("Sign in")
    expect(ui.alert).to_contain_text("unknown or revoked. Ask an admin")
    ui.check_page("sign-in")
    ui.fill({"API key": key["key"]})
    ui.press("Sign in")
    expect(ui.page.get_by_role("link")).to_have_text(["Identify", "Compare", "Recordings"])
    server.fail_next("GET /session")
    ui.page.reload()
    ui.expect_text("The service is not available")
    ui.press("Try again")
    expect(ui.page.get_by_role("navigation")).to_be_visible()
    server.http.delete(f"/keys/{key['name']}").raise_for_status()
    ui.follow_link("Recordings")
    ui.expect_text("Signed out")
    assert ui.page.evaluate("sessionStorage.length") == 0


def test_a_limited_key_in_a_reused_tab_gets_its_own_gallery_and_no_filters(ui, server, gallery):
    key = server.create_key("enrol", [gallery])["key"]
    ui.open("sightings", gallery="default", subject="ada")
    ui.press("Sign out")
    ui.fill({"API key": key})
    ui.press("Sign in")
    expect(ui.get_field("Gallery")).to_have_value(gallery)
    ui.follow_link("Sightings")
    expect(ui.get_field("Person's id")).to_have_value("")
    ui.page.goto(f"{server.url}/#sightings?gallery=default")
    ui.expect_text("This key cannot use a gallery named default")
    ui.page.goto(f"{server.url}/#key={server.create_key('identify', ['yard'])['key']}")
    expect(ui.get_field("Gallery")).to_have_value("yard")
    assert "key=" not in ui.page.url


@profiles("touch")
def test_uploads_go_to_the_displayed_gallery_and_a_mistyped_one_is_reported(ui, server, gallery, files):
    ui.open("enrol", gallery="ware house")
    ui.expect_text("This key cannot use a gallery named ware house")
    ui.get_field("Gallery").select_option("default")
    ui.choose_file(files.ada)
    ui.fill({"Id": "zoe", "Name (optional)": MARKUP, "Consent reference (optional)": "form 7"})
    ui.fill({"Erase this upload on (optional)": "2099-01-31"})
    ui.press("Other gallery")
    ui.fill({"Gallery name": "ware house"})
    ui.press("Open")
    assert ui.page.locator("dialog input:invalid").count() == 1 and "gallery=default" in ui.page.url
    ui.fill({"Gallery name": gallery})
    ui.press("Open")
    ui.expect_text(f"There is no gallery named {gallery}")
    ui.press(f"Create the gallery {gallery} and enrol")
    for text in (f"Enrolled {MARKUP}", f"in the gallery {gallery}", "Consent: form 7", "erased on Jan 31, 2099"):
        ui.expect_text(text, ui.card)
    expect(ui.get_field("Consent reference (optional)")).to_have_value("")
    expect(ui.get_button(f"Enrol in {gallery}")).to_be_visible()
    ui.check_page("enrol")
    assert [path for path in server.requests if path.startswith("POST")] == [
        f"POST /galleries/{gallery}/subjects/zoe/walks"
    ]

    ui.follow_link("Identify")
    ui.choose_file(files.ada)
    ui.get_field("Gallery").select_option("default")
    ui.press("Identify in default")
    ui.expect_text("No one is enrolled", ui.card)
    ui.get_field("Gallery").select_option(gallery)
    ui.press(f"Identify in {gallery}")
    ui.expect_text(f"Match: {MARKUP}", ui.card)


# Enrolling


def test_a_refused_file_keeps_the_typed_values_and_a_pending_enrolment_cannot_be_dismissed(ui, server, gallery, files):
    typed = {"Id": "ada", "Name (optional)": "Ada", "Consent reference (optional)": "form 7"}
    ui.open("enrol", gallery=gallery).fill(typed)
    submit_label = f"Create the gallery {gallery} and enrol"
    ui.press(submit_label)
    ui.expect_text("Choose a walk first")
    ui.choose_file(files.notes)
    with server.delay_next("POST .*/walks") as wait_for_request:
        ui.press(submit_label)
        wait_for_request()
        expect(ui.card.get_by_role("progressbar")).to_be_visible()
        expect(ui.card.get_by_role("button")).to_have_count(0)
    expect(ui.card.get_by_role("alert")).to_be_in_viewport()
    assert {label: ui.get_field(label).input_value() for label in typed} == typed
    ui.press("Dismiss")
    expect(ui.card).to_have_count(0)


def test_an_id_that_is_taken_during_the_upload_raises_the_question(ui, server, gallery, files):
    ui.open("enrol", gallery=gallery).fill({"Id": "emp-1"})
    ui.choose_file(files.ben)
    with server.delay_next("POST .*/walks") as wait_for_request:
        ui.press(f"Create the gallery {gallery} and enrol")
        wait_for_request()
        server.enrol(gallery, "emp-1", "Ada", walker="ada")
    ui.expect_text("This id is taken by Ada (emp-1)", ui.card)
    ui.check_page("enrol-taken")
    path = f"/galleries/{gallery}/subjects/emp-1"
    assert server.http.get(path).json()["walks"] == 1
    ui.press("Add the walk to emp-1")
    ui.expect_text("Enrolled Ada (emp-1)")
    assert server.http.get(path).json()["walks"] == 2


@profiles("touch")
def test_the_video_takes_taps_and_only_a_confirmed_choice_enrols(ui, server, gallery, files, stub_video_models):
    ui.open("enrol", gallery=gallery).fill({"Id": "second"})
    ui.choose_file(files.pair)
    ui.press(f"Create the gallery {gallery} and enrol")
    boxes = ui.page.locator(".box")
    expect(boxes).to_have_text(["Pass 1", "Pass 2"])
    ui.check_page("enrol-choice")
    for box in boxes.all():
        box.scroll_into_view_if_needed()
        area = box.bounding_box()
        point = [area["x"] + area["width"] / 2, area["y"] + area["height"] - 8]  # over the player's controls
        assert ui.page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", point) == "VIDEO"
        (ui.page.touchscreen.tap if ui.profile == "touch" else ui.page.mouse.click)(*point)
    ui.page.evaluate("document.fullscreenElement && document.exitFullscreen()")
    ui.press("Enrol the selected person as second")
    ui.get_field("Pass 2").check()
    assert server.count_requests("POST .*/walks") == 1
    ui.press("Enrol the selected person as second")
    ui.expect_text("Enrolled second")
    chloe = encode_rgb_video(render_scene([Crossing(ENROLLED["chloe"], take=2)]))
    assert server.http.post(f"/identify?gallery={gallery}", content=chloe).json()["subject"] == "second"


# Identifying and comparing


def test_a_double_click_searches_once_and_options_belong_to_one_file(ui, server, gallery, files):
    server.enrol(gallery, "ada", "Ada")
    server.app.state.samples["sample.npy"] = files.ada.read_bytes()
    ui.open("identify", gallery=gallery).choose_file(files.ben)
    ui.fill({"Frames a second": "30"})
    ui.get_button(f"Identify in {gallery}").dblclick(delay=50)
    ui.expect_text("ben.npy (frames a second: 30)", ui.card)
    ui.expect_text("Unknown.", ui.card)
    assert server.count_requests("POST /tracks") == 1

    ui.press("sample.npy")
    expect(ui.get_field("Frames a second")).to_have_value("")
    with server.delay_next("POST /tracks") as wait_for_request:
        ui.press(f"Identify in {gallery}")
        wait_for_request()
        ui.follow_link("People")
    ui.follow_link("Identify")
    cards = ui.page.get_by_role("article")
    expect(cards).to_have_text([re.compile("^sample.npy in the .*Match: Ada"), re.compile("^ben.npy.*Unknown")])
    server.app.state.samples.clear()

    picture = ui.card.locator(".probe .screen img")
    ui.activate(ui.card.locator(".probe .screen"))  # it starts paused, for reduced motion
    expect(picture).not_to_have_css("object-position", "0% 50%")
    assert picture.evaluate("(image) => image.naturalWidth / image.naturalHeight") == pytest.approx(50 * 192 / 294)


@profiles("firefox")
def test_a_result_takes_one_confirmation_and_drops_an_erased_person(ui, server, gallery, files):
    server.enrol(gallery, "ada", "Ada Lovelace")
    server.enrol(gallery, "ben", "Ben")
    ui.open("identify", gallery=gallery).choose_file(files.ada)
    ui.press(f"Identify in {gallery}")
    ui.press("Confirm ada")
    ui.expect_text("confirmed by (environment)")
    ui.press("Confirm ben")
    expect(ui.alert).to_contain_text("Someone else is confirmed")
    ui.check_page("identify")
    [search] = server.list_items("/audit", gallery=gallery, action="identify")
    report = ui.download("Download the report").decode()
    assert search["verdict"] == "confirmed" and search["input_digest"] in report and "ada.npy" in report

    server.http.delete(f"/galleries/{gallery}/subjects/ada").raise_for_status()
    ui.expect_text("The person who matched has been erased")
    assert "Lovelace" not in ui.page.content() and not ui.get_button("Download the report").count()
    expect(ui.card.get_by_role("img", name="An enrolled walk")).to_have_count(1)


def test_a_dropped_file_and_a_directory_are_sent_and_a_refusal_shows_the_frames(ui, server, tmp_path):
    for index, mask in enumerate(synthetic.render_walk(1, frames=12)):
        cv2.imwrite(str(tmp_path / f"{index}.png"), mask * (index != 5))
    ui.open("identify", key=server.create_key("identify")["key"])
    ui.page.locator(".drop").evaluate("""(zone) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File(["text"], "dropped.txt"));
        zone.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    ui.expect_text("dropped.txt")
    directory_input = ui.page.get_by_label("Choose a folder")
    if ui.profile == "firefox":  # its WebDriver BiDi sets no file, and fires no event, when it is given a directory
        directory_input.evaluate("(input) => Object.assign(input, { webkitdirectory: false, multiple: true })")
    directory_input.set_input_files(list(tmp_path.iterdir()) if ui.profile == "firefox" else tmp_path)
    ui.expect_text("and 11 more files")
    ui.press("Identify in default")
    expect(ui.alert).to_contain_text("dropped: 1 blank")
    expect(ui.card.get_by_role("img")).to_have_count(1)


@profiles("touch")
def test_a_long_name_and_a_portrait_video_leave_the_verdict_in_view(ui, server, gallery, files, stub_video_models):
    server.enrol(gallery, "ada", "W" * 256)
    ui.open("identify", gallery=gallery).choose_file(files.portrait)
    ui.press(f"Identify in {gallery}")
    assert_box_covers_walker(ui.page.locator(".box"))
    expect(ui.card.locator(".note.good")).to_be_in_viewport(ratio=1)
    assert ui.page.locator("video").bounding_box()["height"] < 0.6 * ui.page.viewport_size["height"]
    ui.check_page("portrait")
    server.add_sightings(gallery, "ada", list_minutes(2))
    ui.follow_link("Sightings")
    assert ui.rows.first.bounding_box()["height"] < 300
    ui.check_page("long-name")


@profiles("firefox")
def test_video_options_are_sent_and_boxes_follow_them(ui, server, gallery, files, stub_video_models):
    server.enrol(gallery, "ada", "Ada")
    ui.open("identify", gallery=gallery).choose_file(files.sideways)
    ui.get_field("Rotation").select_option("90")
    ui.fill({"Pixel aspect": "1.05", "Stream": "0"})
    ui.press(f"Identify in {gallery}")
    ui.expect_text("sideways.webm (rotation: 90) (pixel aspect: 1.05) (stream: 0)")
    assert_box_covers_walker(ui.page.locator(".box"))


def test_stills_show_who_is_who_when_the_browser_cannot_play_the_video(ui, server, gallery, files, stub_video_models):
    server.enrol(gallery, "chloe", "Chloe")
    ui.open("identify", gallery=gallery).choose_file(files.unplayable)
    ui.press(f"Identify in {gallery}")
    ui.expect_text("This browser cannot play the file")
    expect(ui.card.locator(".note h3")).to_have_text([re.compile("1. Unknown"), "2. Match: Chloe (chloe)"])
    assert len({still.get_attribute("src") for still in ui.card.locator(".probe .still").all()}) == 2
    ui.check_page("stills")

    ui.follow_link("Compare")
    ui.choose_file(files.ben, "clip A")
    ui.choose_file(files.unplayable, "clip B")
    ui.press("Compare")
    ui.expect_text("Which person in clip B?")
    expect(ui.card.locator(".still")).to_have_count(2)
    ui.get_field("Pass 1").check()
    ui.press("Compare the selected person")
    ui.expect_text("support for the same person", ui.card)
    ui.check_page("compare")
    report = ui.download("Download the report")
    assert b"ben.npy" in report and b"unplayable.ts" in report


@pytest.mark.skipif(not KTH.is_dir(), reason="../shared, with the KTH videos, is absent")
def test_a_real_person_is_enrolled_and_identified_through_the_real_detector(ui, server, gallery, tmp_path):
    try:
        server.service.video_models.load()
    except VideoModelError as error:
        pytest.skip(f"the video models could not be downloaded: {error.__cause__}")
    with av.open(KTH / "person01_d1.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    (first := tmp_path / "first.webm").write_bytes(encode_rgb_video(frames[:85], container="webm"))
    (later := tmp_path / "later.webm").write_bytes(encode_rgb_video(frames[325:440], container="webm"))
    ui.open("enrol", gallery=gallery).fill({"Id": "person01"})
    ui.choose_file(first)
    ui.press(f"Create the gallery {gallery} and enrol")
    expect(ui.card).to_contain_text("Enrolled person01")
    ui.follow_link("Identify")
    ui.choose_file(later)
    ui.press(f"Identify in {gallery}")
    expect(ui.card).to_contain_text("Match: person01")
    expect(ui.page.locator(".box")).to_have_text(["person01"])


# Reviewing sightings


@profiles("keyboard", "firefox")
def test_tab_and_enter_after_a_live_update_act_on_the_same_sighting(ui, server, gallery):
    server.enrol(gallery, "ada")
    server.add_sightings(gallery, "ada", list_minutes(2))
    ui.open("sightings", gallery=gallery)
    ui.get_button(CONFIRM, ui.rows.nth(1)).press("Enter")
    ui.expect_text("confirmed by", ui.rows.nth(1))
    server.add_sightings(gallery, "ada", ["2027-01-05T08:00"])
    ui.expect_text("1 new")
    ui.page.keyboard.press("Tab")
    ui.page.keyboard.press("Enter")
    ui.expect_text("rejected by")
    assert server.get_verdicts(gallery) == [None, None, "rejected"]


def test_200_rows_keep_focus_scroll_and_position_through_live_updates(ui, server, gallery):
    times = list_minutes(200)
    for subject in ("ada", "ben"):
        server.enrol(gallery, subject, f"{subject.title()} Example")
    search_ids = server.add_sightings(gallery, "ada", times[:90] + times[110:])
    server.add_sightings(gallery, "ben", times[90:110])
    ui.open("sightings", gallery=gallery)
    for row_count in (50, 100, 150):
        expect(ui.rows).to_have_count(row_count)
        ui.press("Show more")
    expect(ui.rows).to_have_count(200)
    button = ui.get_button(CONFIRM, ui.rows.nth(111))
    button.evaluate("(button) => { button.scrollIntoView({ block: 'center' }); button.focus(); }")
    position, scroll_offset = button.bounding_box(), ui.page.evaluate("scrollY")

    server.add_sightings(
        gallery, "ada", [f"2027-01-05T08:{minute:02}" for minute in range(59)] + ["2027-01-04T09:28:30"]
    )
    server.http.post(f"/searches/{search_ids[89]}/reviews", json={"verdict": "rejected"}).raise_for_status()
    server.http.delete(f"/galleries/{gallery}/subjects/ben").raise_for_status()
    ui.poll_now()
    expect(ui.page.locator("td[colspan]")).to_have_count(20)
    expect(ui.page.locator(".toolbar p")).to_have_text("60 new")
    ui.expect_text("rejected by", ui.rows.nth(110))
    expect(button).to_be_focused()
    assert (button.bounding_box(), ui.page.evaluate("scrollY")) == (pytest.approx(position, abs=0.5), scroll_offset)
    assert "Ben Example" not in ui.page.content()
    ui.activate(button)
    ui.expect_text("confirmed by", ui.rows.nth(111))
    assert server.http.get(f"/searches/{search_ids[88]}").json()["verdict"] == "confirmed"
    ui.activate(ui.page.get_by_text("Show new"))
    expect(ui.rows).to_have_count(240)


@profiles("touch")
def test_reviewers_cannot_overwrite_each_other_unawares_and_can_withdraw(ui, server, gallery):
    server.enrol(gallery, "ada")
    [search_id] = server.add_sightings(gallery, "ada", list_minutes(1))
    other = server.create_key("enrol")
    ui.open("sightings", gallery=gallery)
    with server.delay_next("POST .*/reviews") as wait_for_request:
        ui.press(CONFIRM)
        wait_for_request()
        headers = {"Authorization": f"Bearer {other['key']}"}
        server.http.post(f"/searches/{search_id}/reviews", json={"verdict": "rejected"}, headers=headers)
    expect(ui.alert).to_contain_text("Not saved")
    expect(ui.rows.get_by_role("status")).to_have_text(f"rejected by {other['name']}")
    ui.press(CONFIRM)
    ui.expect_text(f"{other['name']} rejected ada on", ui.dialog)
    assert server.get_verdicts(gallery) == ["rejected"]
    ui.press("Confirm", ui.dialog)
    ui.expect_text("confirmed by (environment)")
    ui.press(WITHDRAW)
    ui.expect_text("Not reviewed", ui.rows)
    assert server.get_verdicts(gallery) == [None]


def test_a_merge_leaves_one_verdict_on_the_page(ui, server, gallery):
    server.enrol(gallery, "ada")
    server.enrol(gallery, "ada2", walker="ada")
    [search_id] = server.add_sightings(gallery, "ada", list_minutes(1), runner_up="ada2")
    for subject, verdict in (("ada2", "confirmed"), ("ada", "rejected")):
        server.http.post(f"/searches/{search_id}/reviews", json={"subject": subject, "verdict": verdict})
    ui.open("audit", gallery=gallery, action="identify")
    expect(ui.rows.locator(".badge")).to_have_count(2)
    server.http.post(f"/galleries/{gallery}/subjects/ada2/merge", json={"into": "ada"}).raise_for_status()
    ui.poll_now()
    expect(ui.rows.locator(".badge")).to_have_text(["confirmed"])


@profiles("touch")
def test_sightings_are_in_time_order_and_filter_by_second_and_verdict(ui, server, gallery):
    server.enrol(gallery, "ada", "Ada")
    server.add_sightings(gallery, "ada", [f"2027-01-04T{time}" for time in ("08:00:02", "08:01:00", "07:59:58.5")])
    ui.open("sightings", gallery=gallery)

    def expect_times(*times):
        expect(ui.rows.locator("[data-heading=When]")).to_have_text([re.compile(time) for time in times])

    expect_times("8:01:00", "8:00:02", "7:59:58")
    ui.expect_text("Camera door", ui.rows.first)
    ui.check_page("sightings")
    ui.fill({"Until": "2027-01-04T08:00"})
    ui.press("Filter")
    expect_times("8:00:02", "7:59:58")
    ui.fill({"From": "2027-01-04T07:59:58", "Until": "2027-01-04T07:59:58"})
    ui.get_field("Verdict").select_option("unreviewed")
    ui.press("Filter")
    expect_times("7:59:58")
    ui.press(CONFIRM)
    ui.expect_text("confirmed by")  # the row stays, so that the verdict can be withdrawn
    ui.page.reload()
    ui.expect_text("No sighting matches")
    expect(ui.get_field("Verdict")).to_have_value("unreviewed")


def test_confirm_works_with_seven_tabs_open_and_reports_a_timeout(ui, server, gallery):
    server.enrol(gallery, "ada")
    server.add_sightings(gallery, "ada", list_minutes(1))
    ui.open("sightings", gallery=gallery)
    ui.page.evaluate("void (window.tabs = Array.from({ length: 6 }, () => open(location.href)))")
    wait_until(lambda: ui.page.evaluate("tabs.every((tab) => tab.document.querySelector('tbody tr'))"), 90)
    ui.page.bring_to_front()
    ui.press(CONFIRM)
    ui.expect_text("confirmed by")
    ui.page.evaluate("tabs.forEach((tab) => tab.close())")
    ui.page.evaluate("{ const original = setTimeout; setTimeout = (callback, ms) => original(callback, ms / 40); } 0")
    with server.delay_next("POST .*/reviews"):
        ui.press(REJECT)
        expect(ui.alert).to_contain_text("The service did not answer")


# Recordings and cameras


@profiles("firefox")
def test_a_sighting_names_its_recording_and_is_shown_in_the_reviewers_file(
    ui, server, gallery, files, stub_video_models
):
    server.enrol(gallery, "chloe", "Chloe")
    ui.open("recordings", gallery=gallery).expect_text("No recording has been searched")
    ui.choose_file(files.pair)
    ui.fill(
        {"False sightings a day": "100", "It began at (optional)": "2027-01-04T08:00:30", "Camera (optional)": "gate"}
    )
    ui.activate(ui.page.get_by_text("Door line and region"))
    ui.press("Show the picture")
    ui.press("Add a line")
    ui.check_page("recording-line")
    corner = ui.page.locator("canvas").evaluate("(canvas) => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[0]")
    assert corner > 150  # the scene's wall
    ui.press(f"Search in {gallery}")
    expect(ui.rows).to_contain_text(re.compile("done.*0:00:05 of 0:00:05.*1 sighting"))
    ui.check_page("recordings")
    ui.follow_link("Sightings")
    ui.page.reload()  # so that the console no longer has the file
    expect(ui.rows).to_contain_text(re.compile(r"8:00:3\d.*Chloe.*pair.webm at 0:00:0\d.*Camera gate.*Going"))
    [row] = csv.DictReader(io.StringIO(ui.download("Export CSV").decode("utf-8-sig")))
    ui.expect_text(f"Going {row['direction']}", ui.rows)
    ui.press(SHOW)
    ui.dialog.locator("[type=file]").set_input_files(files.portrait)
    expect(ui.alert).to_contain_text("Its size differs")
    ui.dialog.locator("[type=file]").set_input_files(files.pair)
    assert_box_covers_walker(ui.page.locator(".box"))
    ui.check_page("sighting-footage")
    assert server.count_requests("POST /jobs") == 1
    ui.press("Close")
    ui.follow_link("Chloe (chloe)")
    ui.expect_text(re.compile(f"Last seen .*8:00:3.* at gate, going {row['direction']}"))
    ui.check_page("last-seen")


def test_a_job_shows_its_gaps_and_never_says_only_that_no_one_was_seen(
    ui, server, gallery, tmp_path, stub_video_models
):
    server.enrol(gallery, "ada")
    content = encode_rgb_video(render_scene([]).repeat(3, axis=0), container="matroska")
    (cut_short := tmp_path / "cut.mkv").write_bytes(content[: len(content) // 2])
    ui.open("recordings", gallery=gallery).choose_file(cut_short)
    ui.press(f"Search in {gallery}")
    ui.expect_text("done, with gaps")
    ui.follow_link("cut.mkv")
    expect(ui.rows).to_contain_text(re.compile(r"0:00:0\d of 0:00:13.*Not searched: 0:00:0\d to 0:00:13, damaged"))
    ui.expect_text("No one was sighted in the part that has been searched")
    ui.check_page("job")


@profiles("touch")
def test_a_camera_shows_its_state_and_editing_keeps_its_region_and_budget(ui, server, gallery, stub_video_models):
    server.enrol(gallery, "ada", "Ada")
    path = f"/cameras/{gallery}"
    with (
        HttpCamera(render_scene([Crossing(ENROLLED["ada"], take=1, start=10)])) as web,
        HttpCamera(render_scene([]), fps=2) as slow_web,
    ):
        ui.open("cameras", gallery=gallery).press("Add a camera…")
        ui.fill({"Name": gallery, "Address": web.url.replace("//", f"//me:{PASSWORD}@") + "/mjpeg"})
        ui.fill({"Region (optional)": "0, 0, 400, 238", "False sightings a day": "100", "Pixel aspect": "1"})
        ui.press("Add")
        expect(ui.rows).to_contain_text(re.compile("watching.*frames a second.*Region 0, 0, 400, 238.*Budget: 100 "))
        ui.check_page("cameras")
        assert PASSWORD not in ui.page.content()
        ui.follow_link(gallery)
        ui.expect_text("Ada (ada)")

        ui.follow_link("Cameras")
        for address, state in ((f"{slow_web.url}/mjpeg", "stalled"), (f"{web.url}/absent", "offline")):
            ui.press(f"Edit {gallery}")
            ui.fill({"Address": address})
            ui.press("Save")
            expect(ui.rows.locator(".badge")).to_have_text(state)
            ui.expect_text(server.http.get(path).json()["detail"][:20], ui.rows)
        ui.press(f"Edit {gallery}")
        ui.check_page("camera-edit")
        ui.fill({"False sightings a day": "5"})
        ui.press("Save")
        ui.expect_text("Budget: 5 ")
        camera = server.http.get(path).json()
        assert (camera["region"], camera["url"], camera["pixel_aspect"]) == ([0, 0, 400, 238], web.url, 1)
        ui.press(f"Remove {gallery}")
        ui.press("Remove", ui.dialog)
        expect(ui.rows).to_have_text(["Removed"])


@profiles("keyboard", "touch")
def test_a_line_and_a_region_are_drawn_on_the_cameras_picture(ui, server, gallery, stub_video_models):
    server.enrol(gallery, "ada")
    with HttpCamera(render_scene([])[:2], fps=5) as web:
        server.http.put(f"/cameras/{gallery}", json={"url": f"{web.url}/mjpeg", "gallery": gallery, "budget": 7})
        ui.open("cameras", gallery=gallery).press(f"Draw {gallery}")
        ui.press("Add a line")
        ui.press("Add a region")
        handle = ui.get_button(re.compile("^The line's end"))
        if ui.profile == "touch":
            start, picture = handle.bounding_box(), ui.page.locator("canvas").bounding_box()
            x, y = start["x"] + start["width"] / 2, start["y"] + start["height"] / 2
            session = ui.page.context.new_cdp_session(ui.page)
            for kind, offset in (("touchStart", 0), ("touchMove", 0.05), ("touchMove", 0.1), ("touchEnd", None)):
                points = [] if offset is None else [{"x": x + offset * picture["width"], "y": y}]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        else:
            for _ in range(10):
                handle.press("ArrowRight")
        expect(ui.get_field("Door line (optional)")).to_have_value("200, 228, 240, 48")
        ui.press("Swap in and out")
        ui.check_page("camera-draw")
        ui.press("Save")
        ui.expect_text("Door line 240, 48, 200, 228")
        camera = server.http.get(f"/cameras/{gallery}").json()
        assert (camera["region"], camera["budget"]) == ([40, 12, 360, 228], 7)
        server.http.delete(f"/cameras/{gallery}")


# People, the audit log and keys


def test_people_are_found_in_any_spelling_and_a_stale_reply_is_ignored(ui, server, gallery):
    server.enrol(gallery, "ada", "Søren O'Brien")
    server.enrol(gallery, "ben", "Zoë Åberg")
    server.fail_next("POST .*/find")
    ui.open("people", gallery=gallery).expect_text("This could not be loaded")
    ui.press("Try again")
    ui.expect_text(f"2 people in {gallery}")
    ui.check_page("people")
    with server.delay_next("POST .*/find") as wait_for_request:
        ui.fill({"Search by name or id": "soren"})
        wait_for_request()
        ui.fill({"Search by name or id": "Åberg Zoë"})
        ui.expect_text("1 person found")
    ui.poll_now()
    expect(ui.rows).to_have_text([re.compile("Zoë")])
    ui.page.reload()
    expect(ui.get_field("Search by name or id")).to_have_value("Åberg Zoë")
    ui.follow_link("Zoë Åberg (ben)")
    ui.expect_text("1 walk in the gallery")
    server.http.delete(f"/galleries/{gallery}/subjects/ben").raise_for_status()
    ui.expect_text("No one in this gallery has that id")
    expect(ui.page.locator("body")).not_to_contain_text("Åberg")


def test_a_person_is_merged_renamed_exported_and_erased(ui, server, gallery):
    server.enrol(gallery, "js1", "John Smith", walker="ada")
    server.http.post(
        f"/galleries/{gallery}/subjects/js2/walks", content=generate_walk_npy(ENROLLED["ada"], 1, frames=50)
    )
    ui.open("flagged", gallery=gallery).expect_text("resembles other")
    ui.check_page("flagged")
    ui.follow_link("js2")
    ui.press("Merge…")
    ui.fill({"The id that remains": "js1"})
    ui.press("Next")
    ui.expect_text(f"Merge js2 into John Smith (js1) in the gallery {gallery}?")
    ui.press("Merge")
    ui.expect_text("2 walks in the gallery")
    for button, label, value in (("Change id", "New id", "emp-7"), ("Rename", "Name", "Jon Smith")):
        ui.press(f"{button}…")
        ui.fill({label: value})
        ui.press(button)
        expect(ui.dialog).to_have_count(0)
    ui.expect_text("Jon Smith (emp-7)")
    expect(ui.page.get_by_role("img", name="An enrolled walk")).to_have_count(2)
    ui.check_page("person")
    with zipfile.ZipFile(io.BytesIO(ui.download("Export all data"))) as archive:
        assert json.loads(archive.read("person.json"))["name"] == "Jon Smith"
    ui.press("Erase this walk…")
    ui.press("Erase this walk")
    ui.expect_text("1 walk in the gallery")

    ui.press("Erase…")
    server.fail_next("DELETE .*")
    ui.press("Erase")
    expect(ui.dialog.get_by_role("alert")).to_be_in_viewport()
    ui.check_page("erase")
    with server.delay_next("DELETE .*") as wait_for_request:
        ui.press("Erase")
        wait_for_request()
        expect(ui.get_button("Cancel")).to_be_disabled()
        for _ in range(2):
            ui.page.keyboard.press("Escape")
        ui.expect_text("It can no longer be cancelled", ui.dialog)
    ui.expect_text(f"No one is enrolled in {gallery}")


def test_an_erase_dialog_does_not_erase_the_next_holder_of_the_id(ui, server, gallery):
    server.enrol(gallery, "emp-1", "Ada", walker="ada")
    ui.open("person", gallery=gallery, id="emp-1").press("Erase…")
    path = f"/galleries/{gallery}/subjects/emp-1"
    with server.delay_next(f"GET {path}") as wait_for_request:  # so that no poll shows the change
        wait_for_request()
        server.http.delete(path).raise_for_status()
        server.enrol(gallery, "emp-1", "Ben", walker="ben")
        ui.press("Erase")
        ui.expect_text("emp-1 has changed", ui.dialog)
    assert server.http.get(path).json()["name"] == "Ben"


def test_the_audit_export_uses_the_typed_filter_and_runners_up_are_marked(ui, server, gallery):
    server.enrol(gallery, "ada", "=HYPERLINK(1)")
    server.enrol(gallery, "ben")
    server.enrol(f"{gallery}-other", "ada")
    server.add_sightings(gallery, "ada", list_minutes(1), runner_up="ben")
    server.add_sightings(gallery, "ben", list_minutes(2), runner_up="ada")

    def export_rows():
        return list(csv.DictReader(io.StringIO(ui.download("Export CSV").decode("utf-8-sig"))))

    ui.open("audit", gallery=gallery)
    assert [row["gallery"] for row in export_rows()] == [gallery] * 5
    ui.fill({f"Person's id in {gallery}": "ada"})
    assert [row["name"] for row in export_rows()] == ["'=HYPERLINK(1)"] * 2
    expect(ui.rows).to_have_count(2)
    ui.get_field("Searches as a runner-up").select_option("Include")
    ui.press("Filter")
    about = ["only a runner-up"] * 2 + ["=HYPERLINK(1) (ada)"] * 2
    expect(ui.rows.locator("[data-heading=About]")).to_have_text(about)
    ui.check_page("audit")


@profiles("touch")
def test_a_new_keys_secret_is_in_view_and_can_be_copied(ui, server, gallery):
    ui.open("keys").fill({"Name": gallery, "Limited to galleries (optional)": "yard!"})
    ui.press("Make the key")
    expect(ui.alert).to_contain_text("use 1 to 128 letters, digits")
    ui.fill({"Limited to galleries (optional)": "yard, staff"})
    ui.press("Make the key")
    expect(ui.page.locator(".secret")).to_be_in_viewport(ratio=1)
    ui.press("Copy")
    ui.expect_text("Copied")
    ui.check_page("key-secret")
    ui.press("Close")
    ui.get_field("Name").press("Control+v")
    headers = {"Authorization": f"Bearer {wait_until(ui.get_field('Name').input_value)}"}
    assert server.http.get("/session", headers=headers).json()["galleries"] == ["yard", "staff"]
    ui.check_page("keys")
    ui.press(f"Revoke {gallery}")
    ui.press("Revoke")
    expect(ui.rows.filter(has_text=gallery)).to_contain_text("revoked")
    assert server.http.get("/session", headers=headers).status_code == 401


# The inbox


@profiles("keyboard", "touch")
def test_the_inbox_is_worked_by_key_or_tap_and_an_enrolment_is_undone(
    ui, server, gallery, files, stub_video_models, profile
):
    def use_shortcut(label, key):
        expect(ui.get_button(label)).to_be_enabled()
        ui.page.keyboard.press(key) if profile == "keyboard" else ui.press(label)

    def list_reviewers():
        return [walk["reviewer"] for walk in server.list_items(f"/galleries/{gallery}/subjects/ada/walks")]

    server.enrol(gallery, "ada", MARKUP)
    server.enrol(gallery, "ben", "Ben")
    ui.open("inbox", gallery=gallery).press("Change retention")
    ui.fill({"Days": "7"})
    ui.press("Save")
    ui.expect_text("Pictures are kept for 7 days")
    video = encode_rgb_video(render_scene([Crossing(ENROLLED["ada"], take=1)]))
    for content, target in ((files.ben.read_bytes(), 0.01), (files.ben.read_bytes(), 0.01), (video, 1e-300)):
        query = {"gallery": gallery, "source": "door", "false_match_target": target}
        server.http.post("/identify", content=content, params=query).raise_for_status()
    ui.open("people", gallery=gallery).follow_link("Inbox")
    ui.expect_text("Near miss: this may be a stranger")
    for name in ("The person who walked", "This walk", "An enrolled walk of ada"):
        expect(ui.page.get_by_role("img", name=name)).to_be_visible()
    ui.check_page("inbox")

    use_shortcut("Confirm and enrol", "e")
    ui.expect_text("The walk is enrolled")
    ui.expect_text("Named as Ben")
    assert list_reviewers() == [None, "(environment)"]
    use_shortcut("Undo", "u")
    ui.expect_text("Near miss: this may be a stranger")
    assert list_reviewers() == [None]
    use_shortcut(re.compile("^Ben"), "2")
    expect(ui.page.get_by_role("img", name="An enrolled walk of ben")).to_be_visible()
    use_shortcut("Reject", "r")
    ui.expect_text("2 walks to review")

    newer, _ = server.list_items("/reviews/pending", gallery=gallery)
    server.http.post(f"/searches/{newer['search_id']}/reviews", json={"verdict": "confirmed"}).raise_for_status()
    ui.expect_text("This one no longer awaits a verdict")
    ui.page.keyboard.press("r")
    use_shortcut("Next", "j")
    use_shortcut("Confirm", "c")
    ui.expect_text("Nothing awaits a verdict")
    assert [row["outcome"] for row in server.list_items("/audit", gallery=gallery, action="review")] == (
        ["confirmed", "confirmed", "rejected", "withdrawn", "confirmed"]
    )


def test_an_upload_is_confirmed_and_enrolled_with_nothing_kept(ui, server, gallery, files, stub_video_models):
    server.enrol(gallery, "ben", "Ben")
    ui.open("identify", gallery=gallery).choose_file(files.pair)
    ui.fill({"Camera (optional)": "gate"})
    ui.press(f"Identify in {gallery}")
    ui.press(re.compile("^Confirm and enrol ben for 1"))
    ui.expect_text("confirmed and enrolled by (environment)")
    ui.check_page("identify-enrolled")
    walks_path = f"/galleries/{gallery}/subjects/ben/walks"
    assert [walk["source"] for walk in server.list_items(walks_path)] == [None, "gate"]
    ui.press(WITHDRAW)
    wait_until(lambda: len(server.list_items(walks_path)) == 1)


@profiles("keyboard", "touch")
def test_a_trial_shows_each_camera_and_each_persons_coverage(ui, server, gallery):
    server.enrol(gallery, "ada")
    ui.open("trial", gallery=gallery).press("Run a trial")
    expect(ui.alert).to_contain_text("needs two enrolled people")
    for subject, camera, take in (("ada", "door", 1), ("ada", "hall", 2), ("ben", "door", 1)):
        walk = generate_walk_npy(ENROLLED[subject], take, frames=50)
        path = f"/galleries/{gallery}/subjects/{subject}/walks"
        server.http.post(path, files={"walk": walk}, data={"source": camera}).raise_for_status()
    ui.fill({"People who pass a camera in a day": "200"})
    ui.press("Run a trial")
    ui.expect_text("Too few people to know")
    ui.expect_text("If 200 strangers pass")
    ui.expect_text("Enrol ben again from hall (no usable walk).")
    coverage = ui.page.get_by_role("region", name="Coverage by camera").locator("tbody tr", has_text="ben")
    expect(coverage.locator(".badge")).to_have_text(["door: 1 walk, untested", "hall: no walk"])
    ui.check_page("trial")
    ui.follow_link("ben")
    expect(ui.page.get_by_role("heading", level=2)).to_have_text("Person")
