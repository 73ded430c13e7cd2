"""Chromium through WebDriver, started once and shared by all the tests of pages."""

import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

DOWN, UP, ENTER, ESCAPE, TAB = "\ue015", "\ue013", "\ue007", "\ue00c", "\ue004"
BACKSPACE, CONTROL, SHIFT = "\ue003", "\ue009", "\ue008"
_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking mute-audio"
_FLAGS += " disable-component-update disable-sync window-size=1100,700"
_FLAGS += " use-fake-device-for-media-stream use-fake-ui-for-media-stream"
# As a person would, it scrolls only to what is off the screen or under a fixed bar.
_REVEAL = """element => {
    const { x, y, width, height } = element.getBoundingClientRect();
    const seen = document.elementFromPoint(x + width / 2, y + height / 2);
    if (!element.contains(seen)) element.scrollIntoView({ block: "center" });
}"""


class Browser:
    def __init__(self, client, downloads, microphone):
        self.client, self.downloads = client, downloads
        self.microphone = microphone  # A page that records hears this WAV file, once.

    def call(self, path, **values):
        answer = self.client.post(path, json=values)
        assert answer.is_success, answer.text
        return answer.json()["value"]

    def open(self, page):
        self.call("url", url=page if isinstance(page, str) else page.as_uri())

    def ask(self, expression):
        return self.call("execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.ask(f"[...document.querySelectorAll('{selector}')].map(e => e.textContent)")

    def press(self, keys, holding=""):
        actions = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        if holding:
            down, up = ({"type": kind, "value": holding} for kind in ("keyDown", "keyUp"))
            actions = [down, *actions, up]
        self.call("actions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def click(self, element, times=1, from_left=None):
        """`element` is an expression. Neither the mouse nor the wheel moves between the clicks."""
        self.ask(f"({_REVEAL})({element})")
        box = self.ask(f"{element}.getBoundingClientRect().toJSON()")
        x, y = box["x"] + (from_left or box["width"] / 2), box["y"] + box["height"] / 2
        actions = [{"type": "pointerMove", "x": round(x), "y": round(y), "duration": 0}]
        actions += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")] * times
        self.call("actions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def download(self, start):
        """The file that the function `start` has the page save."""

        def files():
            return {file for file in self.downloads.glob("[!.]*") if file.suffix != ".crdownload"}

        before = files()
        start()
        wait_until(lambda: files() - before)
        (file,) = files() - before
        return file


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("needs chromium and chromedriver")
    profile, downloads = map(tmp_path_factory.mktemp, ("profile", "downloads"))
    flags = [*_FLAGS.split(), f"user-data-dir={profile}"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    microphone = tmp_path_factory.mktemp("microphone") / "heard.wav"
    flags += [f"use-file-for-fake-audio-capture={microphone}%noloop"]
    flags += ["no-sandbox"] * (os.geteuid() == 0)
    options = {"binary": chromium, "args": [f"--{flag}" for flag in flags]}
    options["prefs"] = {"download.default_directory": str(downloads)}
    with ExitStack() as opened:
        driver = subprocess.Popen([chromedriver, "--port=0"], stdout=subprocess.PIPE, text=True)
        opened.enter_context(driver)
        opened.callback(driver.terminate)
        started = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
        url = f"http://127.0.0.1:{next(filter(None, started))[1]}"
        client = opened.enter_context(httpx.Client(base_url=url, timeout=120, trust_env=False))
        browser, wanted = Browser(client, downloads, microphone), {"goog:chromeOptions": options}
        session = browser.call("session", capabilities={"alwaysMatch": wanted})["sessionId"]
        client.base_url = f"{url}/session/{session}"
        opened.callback(client.delete, f"{url}/session/{session}")
        yield browser
