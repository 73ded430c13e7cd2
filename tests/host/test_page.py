"""The page at `/`, in Chromium."""

from base64 import b64encode

import pytest

from tests.browser import ENTER, wait_until
from tests.host.servers import recording

pytestmark = pytest.mark.slow


def element(name):
    return f"document.getElementById('{name}')"


def await_shown(browser, name):
    wait_until(lambda: browser.ask(f"{element(name)}.checkVisibility()"))


def drop(browser, data):
    browser.ask(f"""(() => {{
        const bytes = Uint8Array.from(atob("{b64encode(data).decode()}"), c => c.charCodeAt(0));
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([bytes], "clip"));
        document.body.dispatchEvent(new DragEvent("drop", {{ dataTransfer, bubbles: true }}));
    }})()""")


def test_what_the_microphone_hears_is_shown_word_by_word(start, browser):
    server = start()
    browser.microphone.write_bytes(recording(f"{' ' * 10}hid    a    mug    ", rate=48_000))
    browser.open(server.url)
    await_shown(browser, "record")
    # The stream that the page opens tells how much of the file it has heard.
    browser.ask("""(() => {
        const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        navigator.mediaDevices.getUserMedia = async how => window.microphone = await open(how);
    })()""")
    browser.click(element("record"))
    heard_ms = "window.microphone?.getAudioTracks()[0].stats.deliveredFramesDuration ?? 0"
    wait_until(lambda: browser.ask(heard_ms) > 2800)
    browser.click(element("record"))
    wait_until(lambda: browser.texts("#words span") or browser.texts("#problem") != [""])
    assert browser.texts("#words span") == ["hid", "a", "mug"]
    assert browser.ask("microphone.active") is False


def test_a_dropped_file_gives_words_with_times_and_text_stays_text(start, browser):
    server = start(key="open-sesame")
    server.host.served.model.network.mark = "<b>"
    browser.open(server.url)
    await_shown(browser, "key")
    browser.click(element("key"))
    browser.press(f"open-sesame{ENTER}")
    await_shown(browser, "record")
    drop(browser, b"not audio")
    wait_until(lambda: "file: not audio" in browser.texts("#problem")[0])

    drop(browser, recording("bad      cab"))
    wait_until(lambda: browser.texts("#words span"))
    assert browser.texts("#transcript, #problem, #version, b") == ["v0", "", "bad cab<b>"]
    starts = [float(times.split("–")[0]) for times in browser.texts("#words small")]
    assert starts == pytest.approx([0, 0.9], abs=0.05)
    browser.ask(f"{element('player')}.onplay = e => window.playedFrom = e.target.currentTime")
    browser.click(f"{element('words')}.lastChild")
    wait_until(lambda: browser.ask("window.playedFrom"))
    assert browser.ask("playedFrom") >= starts[1] - 0.01


def test_a_typed_text_is_played(start, browser):
    server = start("diffusion")
    browser.open(server.url)
    await_shown(browser, "input")
    browser.ask(f"{element('voice')}.value = 'bo'")
    browser.click(element("input"))
    browser.press("a bad cab")
    browser.click(element("speak"))
    wait_until(lambda: browser.ask(f"{element('player')}.ended"))
    assert browser.ask(f"{element('player')}.duration") == pytest.approx(0.9, abs=0.3)
    assert server.host.served.model.asked[-1] == ("en", "bo", 1.0)
