"""The tutorials, typed through: every block comes from the pages themselves.

A block with a `title` is saved under that name. Other `sh` and `python` blocks are run, and a
`text` block has lines that they print.
"""

import json
import re
import tarfile
from pathlib import Path

import pytest
import soundfile

import speechmill

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.xdist_group("tutorials")]

PAGES = Path(__file__).parents[2] / "docs/tutorials"
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
DOWNLOAD = "git clone --depth 1 https://github.com/Jakobovski/free-spoken-digit-dataset fsdd"


def type_through(run, page, folder, changes):
    """All that the page's commands print, with the working folder written as the pages write it."""
    text = (PAGES / page).read_text("utf-8")
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    printed, here = "", folder
    for language, title, block in BLOCK.findall(text):
        if title:
            (here / title).write_text(block, "utf-8")
        elif language == "python":
            printed += run("python", "-c", block, cwd=here).stdout
        elif language == "sh":
            output = run("bash", "-ec", f"exec 2>&1\n{block}pwd", cwd=here).stdout
            *lines, last = output.splitlines(keepends=True)
            printed, here = printed + "".join(lines), Path(last.strip())
        else:
            assert language == "text", f"{page} has a block that is never run:\n{block}"
    return printed.replace(f"{folder}/", ".../")


def quoted(page):
    """The lines of the page's `text` blocks."""
    blocks = BLOCK.findall((PAGES / page).read_text("utf-8"))
    return [
        line for language, _, block in blocks if language == "text" for line in block.splitlines()
    ]


def without_figures(lines):
    return {" ".join(re.sub(r"[\w.,+-]*\d[\w.,-]*", "N", line).split()) for line in lines}


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def download(real_data, folder, pattern):
    """What the `git clone` gives, but only the recordings whose names match."""
    for shard in (real_data / "digits").glob("*.tar"):
        with tarfile.open(shard) as tar:
            members = [member for member in tar if re.search(pattern, member.name)]
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Not in Python 3.11.2.
            tar.extractall(folder / "fsdd/recordings", members)


@pytest.fixture(scope="module")
def first_model(run, real_data, tmp_path_factory):
    """After the first tutorial on two speakers: 20 test clips, 10 dev clips and 200 to train on."""
    folder = tmp_path_factory.mktemp("tutorials")
    download(real_data, folder, r"(george|jackson)_(0|1\d)\.|george_5\.")
    changes = {DOWNLOAD: "true", "{steps: 80}": "{steps: 24}"}
    return folder, type_through(run, "first-model.md", folder, changes)


def test_the_first_tutorial_ends_with_a_better_model_in_use(first_model):
    folder, printed = first_model
    scores = read_json(folder / "digits/metrics/mine.json")
    assert scores["utterances"] == 20
    assert scores["wer"] <= 0.2 and scores["base"]["before"]["wer"] >= 0.5
    assert (folder / "digits/data/releases/mine/latest.json").exists()
    assert "openai/whisper-tiny" in (folder / "digits/data/report.html").read_text("utf-8")
    lines = printed.splitlines()
    assert without_figures(quoted("first-model.md")) <= without_figures(lines)
    assert {"../fsdd/recordings/7_jackson_0.wav\tseven", "['seven', 'zero']"} <= set(lines)


def test_the_voice_tutorial_publishes_a_model_that_speaks(run, first_model):
    folder, _ = first_model
    changes = {"{steps: 80}": "{steps: 24}", "{steps: 600}": "{steps: 20}"}
    printed = type_through(run, "voice.md", folder, changes)
    ran = set(re.findall(r"Running stage '(\S+)'", printed))
    assert "train@voice" in ran and not {"index", "train@mine", "evaluate@mine"} & ran
    assert "The judge's WER on real recordings" in printed

    project = folder / "digits"
    scores = read_json(project / "metrics/voice.json")
    assert scores["words"] == 20 and scores["text_withheld"]["wer"] >= 0.75
    assert scores["floor"]["wer"] == read_json(project / "metrics/mine.json")["wer"]
    assert (project / "data/releases/voice/latest.json").exists()
    assert soundfile.read(project / "seven.wav")[0].any()
    assert len({(project / f"four-{name}.wav").read_bytes() for name in ("george", "jackson")}) == 2
    assert soundfile.read(project / "nine.wav")[0].any()


def test_the_corpus_tutorial_prints_what_it_quotes_and_keeps_its_splits(run, real_data, tmp_path):
    download(real_data, tmp_path, r"_(\d|49)\.")
    printed = type_through(run, "own-corpus.md", tmp_path, {DOWNLOAD: "false"})
    assert set(quoted("own-corpus.md")) <= set(printed.splitlines())
    assert printed.count("test speakers are also in train") == 2  # Only before `test_share` is set.
    (speaker, before), (same, after) = re.findall(
        r"^\[\('(\w+)', (\d+)\)\]$", printed, re.MULTILINE
    )
    assert (same, int(after)) == (speaker, int(before) + 50)
    assert speaker not in speechmill.read_corpus(tmp_path / "my-corpus", split="train")["speaker"]
