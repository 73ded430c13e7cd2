"""The corpus report, in a real browser."""

import pytest

from speechmill.corpus.check import check
from speechmill.corpus.settings import CorpusSettings

pytestmark = pytest.mark.slow
# The words, and the paths, that lie on more than one line.
BROKEN = """(() => {
  const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode())
    for (const word of texts.currentNode.data.matchAll(/[\\p{L}\\p{M}\\d.]+/gu)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) broken.push(word[0]);
    }
  return broken;
})()"""


@pytest.fixture
def page(browser, manifest, tmp_path):
    rows = [{"split": "train", "duration": 24, "language": "ml", "text": "വിദ്യാലയങ്ങളിലേക്കുള്ള"}] * 300
    rows += [{"split": "dev", "duration": 9, "text": "an extraordinarily [hum] long one"}] * 10
    rows += [{"split": "test", "duration": 6}] * 5
    rows += [{"duration": 99, "text": f"uncharacteristically long {n}."} for n in range(207)]
    settings = CorpusSettings(sources=[manifest(rows, "transcriptions.jsonl")], max_reject_rate=1)
    check(settings, tmp_path, tmp_path / "out", text_only=True)
    browser.open(tmp_path / "out/report.html")
    return browser


def test_hours_by_split_and_every_reject_are_shown_or_counted(page):
    shown = " ".join(page.ask("document.body.innerText").split())
    assert "All 2.0 h 2.0 h 300 rows 1.5 min 10 rows 30.0 s 5 rows" in shown
    assert "long 5." not in shown and "The other 7 are in" in shown
    page.click("document.querySelector('summary')")
    shown = page.ask("document.body.innerText")
    assert all(f"long {n}." in shown for n in range(200))


def test_no_word_breaks_at_a_phones_width(page):
    phone = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    page.call("goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=phone)
    try:
        assert page.ask(BROKEN) == []
        assert page.ask("document.documentElement.scrollWidth") == 360
        assert page.ask("document.querySelector('table').scrollWidth") <= 360 - 2 * 16
    finally:
        page.call("goog/cdp/execute", cmd="Emulation.clearDeviceMetricsOverride", params={})
