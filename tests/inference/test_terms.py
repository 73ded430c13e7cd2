"""`--terms`, from the file to the scores, on a model that reads tones and hears "k" as "c"."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
from typer.testing import CliRunner

import speechmill
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.conversion.forms import require_convertible
from speechmill.evaluation.errors.listed_words import count_listed
from speechmill.modeling.opening import StoredModel
from speechmill.release.publish import publish
from speechmill.release.pull import pull
from speechmill.release.store import open_store
from speechmill.runtimes.ctc_decoding import Search, TextDecoder
from speechmill.text.terms import read_terms
from tests.host.servers import export, recording, serving
from tests.inference.tones import RATE, ToneModel, say

SAID, HEARD = "ask kestrel", "asc cestrel"
FAVOURED = "asc kestrel"


class Unsure(ToneModel):
    takes_terms, languages = True, ("en", "hi")

    def _frames(self, waveform):
        frames, (c, k) = super()._frames(waveform), map(self.vocabulary.index, "ck")
        (heard,) = np.nonzero(frames.argmax(1) == k)
        frames[heard] = np.where(np.arange(28) == self.blank, 0.0, -20.0)
        frames[np.ix_(heard[np.diff(heard, prepend=-9) > 1], [self.blank, c, k])] = -20, -0.4, -1.1
        return frames

    def decode_frames(self, clips, languages, beams=1, terms=()):
        return [TextDecoder(Path(), self.vocabulary)(c, Search(), terms) for c in clips]


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        StoredModel, "network", lambda m, _: ToneModel() if m.folder.name == "plain" else Unsure()
    )
    export(tmp_path / "model")
    soundfile.write("a.wav", say(SAID), RATE)
    files = {"rows.tsv": f"path\ttext\na.wav\t{SAID}\n", "terms.txt": "Kestrel\n", "no.txt": "emu"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_file_of_terms_is_read_as_editors_and_spreadsheets_save_it(tmp_path):
    (file := tmp_path / "terms.txt").write_text(
        "\ufeffZoe\u0308\r\n\r\n New  York,,\r\nC#\nC#\n,,\n"
    )
    assert read_terms(file) == ("C#", "New York", "Zoë")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no terms"),
        (b"acme\nacme, zenith", "line 2: .* is not one term"),
        (b"acme\t2.5", "line 1: .* is not one term"),
        (b"ACME :2.0", "line 1: .* is not one term"),
        (b"a" * 101, "at most 100 characters"),
        ("acme".encode("utf-16"), "not UTF-8"),
        ("\n".join(map(str, range(100_001))).encode(), "over 100,000 terms"),
    ],
    ids=range(7),
)
def test_a_file_that_is_no_plain_list_is_refused(tmp_path, content, message):
    (file := tmp_path / "terms.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_terms(file)


def test_errors_belong_to_the_references_word_or_to_the_inserted_one():
    pairs = {
        ("acme is new", "acne is knew"): [1, 1],
        ("new york is acme", "is acme"): [2, 3],
        ("it is", "it is acme"): [1, 0],
        ("york is new", "acme is new"): [0, 0],
        ("a b twelve", "a b twenty"): [1, 2],
    }
    found = count_listed(*zip(*pairs, strict=True), ["en"] * 5, ("Acme", "B12", "New York"))
    assert found.tolist() == [*pairs.values()]


@pytest.mark.slow
def test_every_command_favours_the_terms(here):
    assert command("transcribe model a.wav --language en") == f"a.wav\t{HEARD}\n"
    assert command("transcribe model a.wav --language en --terms terms.txt").endswith(
        f"{FAVOURED}\n"
    )
    said = command("evaluate model rows.tsv --language en --terms terms.txt --out scores")
    assert "0 errors in 1 listed words (0.0%), and 1 errors in 1 other words" in said
    said = command("score scores/references.tsv scores/hypotheses.tsv --terms terms.txt --json")
    assert json.loads(said)["terms"]["other"] == {"wer": 1.0, "errors": 1, "words": 1}
    command("label model a.wav --language en --terms terms.txt --min-confidence 0 --out labels")
    assert pq.read_table("labels/manifest.parquet")["transcript"].to_pylist() == [FAVOURED]
    model = speechmill.load("model")
    assert model.transcribe("a.wav", "en", terms=here / "terms.txt") == FAVOURED
    assert model.transcribe("a.wav", "en", terms=["ask", "kestrel"]) == SAID
    with pytest.raises(UserError, match="list of texts"):
        model.transcribe("a.wav", "en", terms="terms.txt")


@pytest.mark.slow
def test_cached_decodings_are_of_one_list_and_a_model_that_cannot_favour_it_is_named(here):
    export(here / "plain", mark="other")
    for terms, wer in (("--terms no.txt", 1.0), ("--terms terms.txt", 0.5), ("", 1.0)):
        said = command(f"compare model plain --on rows.tsv --language en --out out {terms}")
        rows = {row["model"]: row for row in json.loads((here / "out/ranking.json").read_text())}
        assert rows["model"]["wer"] == wer
        assert ("plain cannot favour terms" in said) == ("On terms" in said) == bool(terms)


@pytest.mark.slow
def test_a_requests_keywords_add_to_the_servers_terms(here):
    with serving(here / "model", terms=("ask",), language="en") as server:
        assert server.post(recording(SAID)).json()["text"] == "ask cestrel"
        create = server.api.audio.transcriptions.create
        assert create(model="m", file=recording(SAID), keywords=["Kestrel"]).text == SAID
        refused = server.post(recording(SAID), keywords="ask, kestrel")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "keywords")
    with serving(export(here / "plain"), language="en") as server:
        assert "cannot favour terms" in server.post(recording(SAID), keywords="ask").text


def test_a_release_carries_its_list_and_another_list_is_another_release(here):
    store, versions = open_store("releases", here), []
    for name in ("no.txt", "terms.txt", "terms.txt"):
        shutil.copy(name, "model/terms.txt")
        versions.append(publish(store, "m", here / "model", metrics={}, lineage={}).live[:2])
    assert versions == ["v1", "v2", "v2"]
    pull(store, "m", here / "pulled")
    assert speechmill.load("pulled").transcribe("a.wav", "en") == FAVOURED
    assert speechmill.load("pulled").transcribe("a.wav", "en", terms=["ask"]) == SAID
    with pytest.raises(UserError, match="cannot favour terms"):
        require_convertible(here / "pulled", "whisper", "ct2")
