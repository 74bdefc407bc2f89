"""Drives the console in real browsers, against one service with the shipped model.

A test runs in the profiles of its `profiles` decorator, by default `keyboard`. With CONSOLE_MATRIX=1, every test runs
in every profile. With SCREENSHOTS=DIRECTORY, each page that is checked is saved there.
"""

import asyncio
import os
import re
import shutil
import threading
import uuid
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cache

import httpx
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright
from pydantic import SecretStr
from starlette.responses import JSONResponse

from gaitdef.cli.demo import ENROLLED, serve_in_background
from gaitdef.gallery.storage import catalog
from gaitdef.service.api.app import create_app
from gaitdef.service.settings import Settings
from gaitdef.service.storage import audit, sightings
from harness.live import generate_walk_npy, wait_until

KEY = "the-admin-key-of-the-console-tests"
TIMEOUT_MS = 120_000  # the first upload compiles kernels
DOUBLE_TAP_MS = 550
DESKTOP, PHONE = {"width": 1180, "height": 760}, {"width": 390, "height": 760}
# For each profile: the browser's program, the options of its context, and how it activates a control.
PROFILES = {
    "keyboard": ("chromium", {"viewport": DESKTOP}, lambda control: control.press("Enter")),
    "touch": ("chromium", {"viewport": PHONE, "has_touch": True, "is_mobile": True}, lambda control: control.tap()),
    "firefox": ("firefox-esr", {"viewport": DESKTOP}, lambda control: control.click()),
}
CHROMIUM_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
CHROMIUM_ARGUMENTS += ["--disable-background-networking", "--disable-component-update", "--process-per-site"]
FIREFOX_PREFERENCES = {
    "ui.prefersReducedMotion": 1,
    "browser.download.alwaysOpenPanel": False,  # the panel would take the keyboard focus after a download
    "browser.download.panel.shown": True,
    "fission.autostart": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


def pytest_generate_tests(metafunc):
    if "profile" in metafunc.fixturenames:
        selected = getattr(metafunc.function, "profiles", ["keyboard"])
        metafunc.parametrize("profile", list(PROFILES) if os.environ.get("CONSOLE_MATRIX") else selected)


class Server:
    """ASGI middleware that records requests and can delay or fail one, with helpers that store test data."""

    def __init__(self, app):
        self.app, self.requests, self._interceptors = app, [], []

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            self.service, request = scope["state"]["service"], f"{scope['method']} {scope['path']}"
            self.requests.append(request)
            if interceptor := next((entry for entry in self._interceptors if re.fullmatch(entry[0], request)), None):
                self._interceptors.remove(interceptor)
                if response := await interceptor[1]():
                    return await response(scope, receive, send)
        await self.app(scope, receive, send)

    def count_requests(self, pattern):
        return sum(bool(re.fullmatch(pattern, request)) for request in self.requests)

    def fail_next(self, pattern):
        async def respond():
            return JSONResponse({"code": "database_unavailable", "detail": "The database failed."}, 503)

        self._interceptors.append((pattern, respond))

    @contextmanager
    def delay_next(self, pattern):
        """Delays the next matching request until the block ends. Yields a function that waits for its arrival."""
        arrived, released = threading.Event(), threading.Event()

        async def delay():
            arrived.set()
            await asyncio.to_thread(released.wait)

        self._interceptors.append((pattern, delay))
        try:
            yield lambda: wait_until(arrived.is_set)
        finally:
            released.set()

    def list_items(self, path, **query):
        return self.http.get(path, params=query).raise_for_status().json()["items"]

    def create_key(self, role, galleries=None):
        body = {"name": f"{role}-{uuid.uuid4().hex[:6]}", "role": role, "galleries": galleries}
        return self.http.post("/keys", json=body).raise_for_status().json()

    def enrol(self, gallery, subject, name=None, walker=None):
        walk, fields = generate_walk_npy(ENROLLED[walker or subject], frames=50), {"name": name} if name else {}
        path = f"/galleries/{gallery}/subjects/{subject}/walks"
        self.http.post(path, files={"walk": walk}, data=fields).raise_for_status()

    def add_sightings(self, gallery, subject, times, runner_up=None):
        """Stores a made-up sighting at the camera `door` for each of `times`. Returns their search ids."""
        with self.service.database.write() as db:
            gallery_id = catalog.get_state(db, gallery).id
            references = [catalog.get_subject_id(db, gallery_id, name) for name in (subject, runner_up) if name]
            details = {"candidates": [{"subject_ref": reference} for reference in references]}
            columns = {"camera": "door", "start": 1, "end": 3, "extrapolated": False}
            columns |= {"false_match_probability": 0.001, "false_match_target": 0.01}
            columns["box"] = {"seconds": 2, "left": 100, "top": 40, "right": 160, "bottom": 200}
            fields = {"outcome": "match", "gallery": gallery, "subject_ref": references[0], "details": details}
            search_ids = [uuid.uuid4().hex for _ in times]
            matches = [
                sightings.Match(
                    audit.Event("identify", "camera", id=search_id, search_id=search_id, **fields),
                    columns | {"at": datetime.fromisoformat(f"{time}Z").timestamp()},
                )
                for search_id, time in zip(search_ids, times, strict=True)
            ]
            sightings.store_matches(db, gallery_id, matches)
        return search_ids

    def get_verdicts(self, gallery):
        return [sighting["verdict"] for sighting in self.list_items("/sightings", gallery=gallery)]


class Console:
    """One browser tab."""

    def __init__(self, page, profile, url, download_directory):
        self.page, self.profile, self.url, self.activate = page, profile, url, PROFILES[profile][2]
        self.dialog, self.alert = page.get_by_role("dialog"), page.get_by_role("alert")
        self.rows, self.card = page.locator("tbody tr"), page.get_by_role("article").first
        self._download_directory = download_directory
        self._errors = errors = []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: re.search("Content.Security.Policy", line.text) and errors.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or errors.append(sent.url))
        self.reset()

    def reset(self):
        """Leaves the console and forgets its key. Returns the errors and other sites' URLs since the last reset."""
        errors = self._errors.copy()
        self.page.goto(f"{self.url}/console/console.css")
        self.page.evaluate("sessionStorage.clear()")
        self._errors.clear()
        return errors

    def open(self, name, key=KEY, **query):
        self.page.evaluate("(key) => sessionStorage.setItem('key', key)", key)
        self.page.goto(f"{self.url}/#{name}?{httpx.QueryParams(query)}")
        expect(self.page.get_by_role("heading", level=2)).to_have_text(name.title())
        return self

    def get_button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=isinstance(name, str)).first

    def press(self, name, within=None):
        button = self.get_button(name, within)
        expect(button).to_be_enabled()
        if self.profile == "touch":  # the console ignores a second tap within the double-tap interval
            self.page.wait_for_timeout(DOUBLE_TAP_MS)
        self.activate(button)

    def follow_link(self, name):
        self.activate(self.page.get_by_role("link", name=name, exact=True).first)

    def get_field(self, label):
        return self.page.get_by_label(label, exact=True)

    def fill(self, values):
        for label, text in values.items():
            # In Firefox, `fill` appends to the value of a number input.
            self.get_field(label).evaluate("(input) => { input.value = ''; }")
            self.get_field(label).fill(text)

    def choose_file(self, path, group=None):
        zone = self.page.get_by_role("group", name=group) if group else self.page
        zone.locator("[type=file]").first.set_input_files(path)
        self.expect_text(path.name, zone)

    def expect_text(self, text, within=None):
        expect((within or self.page).get_by_text(text).filter(visible=True).first).to_be_visible()

    def poll_now(self):
        """Reloads polled data, as returning to the tab does."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def download(self, button_name):
        if self.profile != "firefox":
            with self.page.expect_download() as download:
                self.press(button_name)
            return download.value.path().read_bytes()
        # Firefox saves the file, but Playwright emits no event for it.
        earlier = set(self._download_directory.iterdir())

        def read_new_file():
            paths = set(self._download_directory.iterdir()) - earlier
            return len(paths) == 1 and (path := paths.pop()).suffix != ".part" and path.read_bytes()

        self.press(button_name)
        return wait_until(read_new_file, TIMEOUT_MS / 1000)

    def check_page(self, name):
        """Asserts that the settled page fits the viewport's width and has no accessibility violation."""
        expect(self.page.get_by_text(re.compile("^(Drawing|Loading|Saving)…"))).to_have_count(0)
        assert self.page.evaluate("document.documentElement.scrollWidth") <= self.page.viewport_size["width"]
        if directory := os.environ.get("SCREENSHOTS"):
            path = f"{directory}/{name}-{self.profile}.png"
            error_count = len(self._errors)
            self.page.screenshot(path=path, full_page=not self.dialog.count())
            del self._errors[error_count:]  # Playwright injects a style, which Firefox reports as a policy violation
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(Axe().axe_script)
        violations = self.page.evaluate(
            "axe.run({resultTypes: ['violations'], preload: false}).then((r) => r.violations)"
        )
        assert [(rule["id"], rule["nodes"][0]["html"], rule["nodes"][0]["failureSummary"]) for rule in violations] == []


@pytest.fixture(scope="module")
def shared_server(shipped_embedder, tmp_path_factory):
    app = create_app(
        Settings.model_construct(data_dir=tmp_path_factory.mktemp("data"), api_key=SecretStr(KEY)), shipped_embedder
    )
    server, headers = Server(app), {"Authorization": f"Bearer {KEY}"}
    with (
        serve_in_background(server, 0) as url,
        httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=120) as http,
    ):
        server.url, server.http = url, http
        http.get("/session").raise_for_status()
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.requests.clear()
    yield shared_server
    shared_server._interceptors.clear()


@pytest.fixture
def gallery():
    """The name of a gallery that no other test uses."""
    return f"site-{uuid.uuid4().hex[:6]}"


@pytest.fixture(scope="module")
def get_console(shared_server, tmp_path_factory):
    """Returns a profile's tab. Tests share it, since a new one costs more than most tests do."""
    download_directory = tmp_path_factory.mktemp("downloads")

    @cache
    def launch(program):
        if not (path := shutil.which(program)):
            pytest.skip(f"{program} is not on PATH")
        if program == "chromium":
            return stack.enter_context(playwright.chromium.launch(executable_path=path, args=CHROMIUM_ARGUMENTS))
        # This channel drives an unpatched Firefox through WebDriver BiDi.
        options = {"channel": "moz-firefox", "firefox_user_prefs": FIREFOX_PREFERENCES}
        return stack.enter_context(
            playwright.firefox.launch(executable_path=path, downloads_path=download_directory, **options)
        )

    @cache
    def open_tab(profile):
        program, options, _ = PROFILES[profile]
        theme = "dark" if profile == "touch" else "light"  # so that both themes' contrast is checked
        options = options | {"color_scheme": theme, "reduced_motion": "reduce", "timezone_id": "UTC", "locale": "en-US"}
        return Console(
            launch(program).new_context(**options).new_page(), profile, shared_server.url, download_directory
        )

    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright, ExitStack() as stack:
        yield open_tab


@pytest.fixture
def ui(get_console, profile, server):
    console = get_console(profile)
    yield console
    injected_count = console.page.locator("img[src=x]").count()  # users' markup would create one if it were parsed
    errors = console.reset()
    assert (errors, injected_count) == ([], 0)
