"""Sources with no text, as `label` reads them."""

import pytest

from speechmill.base.errors import UserError
from speechmill.corpus.opening import open_source
from speechmill.corpus.settings import CorpusSettings

RECORDING = {"duration": 1.0, "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
CUT = {"id": "a", "start": 0, "duration": 1.0, "type": "MonoCut", "recording": RECORDING}


@pytest.fixture
def opened(tmp_path, write, clip):
    write("raw/a.wav", clip(1))
    write("raw/b.wav", clip(2))

    def opened(path, needs_text=False, **source):
        settings = CorpusSettings(sources=[{"path": path, **source}], workers=1)
        with open_source(
            settings, path, tmp_path, tmp_path / "scratch", needs_text=needs_text
        ) as s:
            rows = s.corpus.utterances(range(len(s.corpus)))
        return [(u.sample_id, u.duration_s, u.language, u.transcript) for u in rows]

    return opened


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "name", "content"),
    [
        ("raw", None, None),
        ("raw/*.wav", None, None),
        ("raw", "raw/m.csv", "path\na.wav\nb.wav\n"),
        ("raw/m.tsv", "raw/m.tsv", "id\tfile\ttext\na\ta.wav\t\nb\tb.wav\t[noise]\n"),
        ("raw/files.txt", "raw/files.txt", "a.wav\nb.wav\n"),
        ("raw", "raw/m.jsonl", [{"audio_filepath": "a.wav"}, {"audio_filepath": "b.wav"}]),
        ("raw", "raw/m.parquet", [{"id": "a", "path": "a.wav"}, {"id": "b", "path": "b.wav"}]),
        ("raw", "raw/wav.scp", "a a.wav\nb b.wav\n"),
    ],
)
def test_audio_alone_is_a_source(opened, write, path, name, content):
    if name:
        write(name, content)
    assert opened(path) == [("a", 1.0, "und", ""), ("b", 2.0, "und", "")]


def test_a_file_a_tar_and_a_cut_need_no_text_and_text_that_is_there_stays(opened, write, tar, clip):
    for path in (
        "raw/a.wav",
        write("t.tar", tar([("a.wav", clip(1))])),
        write("raw/c.jsonl", [CUT]),
    ):
        assert opened(path, language="hi") == [("a", 1.0, "hi", "")]
    write("raw/m.csv", "path,text,lang\na.wav,so,en\nb.wav,,\n")
    assert opened("raw/m.csv") == [("a", 1.0, "en", "so"), ("b", 2.0, "und", "")]
    with pytest.raises(UserError, match="is audio"):
        opened("raw/a.wav", needs_text=True, language="en")
