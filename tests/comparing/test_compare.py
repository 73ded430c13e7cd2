"""`speechmill compare`, on models that read tones and confuse the letters that they are told to."""

import json
import subprocess
from pathlib import Path

import polars as pl
import pytest
import soundfile
import yaml
from typer.testing import CliRunner

from speechmill.base.errors import UserError
from speechmill.base.paths import trust_project
from speechmill.cli.main import app
from speechmill.evaluation.errors.score_files import score_files
from speechmill.modeling.exports import ExportInfo
from speechmill.release.publish import publish
from speechmill.release.store import open_store
from tests.browser import wait_until
from tests.inference.tones import RATE, say

pytestmark = pytest.mark.slow

RECIPE = """
from speechmill.base.errors import UserError
from speechmill.recipe import Recipe
from tests.inference.tones import ToneModel


class Confused(ToneModel):
    def transcribe(self, waveforms, languages, beams=1):
        if {*languages} - {"en"}:
            raise UserError("It knows only English.")
        return super().transcribe(waveforms, languages)

    def decode_frames(self, clips, languages, beams=1):
        return [text.translate(self.swaps) for text in super().decode_frames(clips, languages)]


class Tones(Recipe):
    @classmethod
    def load(cls, folder, device):
        with open("loaded.txt", "a") as log:
            log.write("once ")
        model = Confused()
        model.swaps = {ord(letter): "q" for letter in (folder / "weights.bin").read_text()}
        return model
"""
# Twenty-four sentences of three words: "cat" is in all, "dog" in 12, and "fox" in one.
TEXTS = [f"cat {'dog' if n % 2 else 'hen'} {'fox' if n == 6 else 'elk'}" for n in range(24)]
PARAMS = {"corpus": {"sources": [{"path": "rows.tsv"}]}, "models": {}}


def export(folder, swaps):
    folder.mkdir(parents=True)
    (folder / "weights.bin").write_text(swaps)
    ExportInfo("tones", swaps, "data", 1).save(folder)


def write_rows(root, languages):
    rows = (f"{n}.wav\t{TEXTS[n]}\t{code}\t<i>{n % 2}" for n, code in enumerate(languages))
    (root / "rows.tsv").write_text("\n".join(["path\ttext\tlanguage\troom", *rows]))


@pytest.fixture
def root(tmp_path, monkeypatch):
    (tmp_path / "models/tones").mkdir(parents=True)
    params = yaml.safe_dump(PARAMS)
    files = {"params.yaml": params, "dvc.yaml": "", "models/tones/options.py": ""}
    for name, text in (files | {"models/tones/recipe.py": RECIPE}).items():
        (tmp_path / name).write_text(text)
    trust_project(tmp_path)
    for n, text in enumerate(TEXTS):
        soundfile.write(tmp_path / f"{n}.wav", say(text + " " * (n + 1)), RATE)
    write_rows(tmp_path, ["en"] * len(TEXTS))
    for name, swaps in {"best": "x", "fair": "d", "worst": "cd"}.items():
        export(tmp_path / name, swaps)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def compare(*words, source="rows.tsv"):
    words = ["compare", *words, "--on", source, "--out", "out"]
    output = CliRunner().invoke(app, words, catch_exceptions=False).stdout
    ranking = json.loads(Path("out/ranking.json").read_text())
    return {row["model"]: row for row in ranking}, output


def test_it_ranks_models_names_a_broken_one_and_decodes_nothing_twice(root):
    (root / "empty").mkdir()

    ranking, output = compare("worst", "empty", "best", "fair")

    assert [(name, row["errors"]) for name, row in ranking.items()] == [
        ("best", 1),
        ("fair", 12),
        ("worst", 36),
    ]
    best, fair = ranking["best"], ranking["fair"]
    assert (best["wer"], best["behind_first"], fair["size_bytes"]) == (1 / 72, None, 1)
    assert fair["behind_first"]["difference"] == 11 / 72 and fair["behind_first"]["p_value"] < 0.05
    assert fair["wer_interval"][0] < 12 / 72 < fair["wer_interval"][1]
    assert "Not ranked: empty." in output and "holds no model" in output
    texts = root / "out/texts.tsv"
    assert score_files(texts, texts, hypothesis_column="fair")["errors"] == 12

    loads = (root / "loaded.txt").read_text()
    again, _ = compare("fair", "best")
    assert (root / "loaded.txt").read_text() == loads
    assert again["fair"]["real_time_factor"] == fair["real_time_factor"] > 0


def test_a_model_that_lacks_a_language_is_named_and_the_others_are_ranked(root):
    write_rows(root, ["en", "de"] * 12)
    ranking, output = compare("best", "fair")
    assert ranking["best"]["utterances"] == 12 and "Rows in de, which the ranked models" in output

    recipe = root / "models/tones/recipe.py"
    recipe.write_text(RECIPE.replace('- {"en"}', '- {"en"} and ord("x") in self.swaps'))
    (root / "models/tones").rename(root / "models/wider")
    for name, swaps in {"narrow": "x", "wide": "d"}.items():
        export(root / name, swaps)
        ExportInfo("wider", swaps, "data", 1).save(root / name)
    ranking, output = compare("narrow", "wide")
    assert [*ranking] == ["wide"] and ranking["wide"]["utterances"] == 24
    assert "Not ranked: narrow. It lacks de." in output


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_column_of_accepted_spellings_is_the_reference(root, kind):
    listed = [["cat"], ["dog", "qog"], ["elk"]]
    accepted = {1: listed if kind == "jsonl" else json.dumps(listed)}
    rows = pl.DataFrame(
        [{"path": f"{n}.wav", "text": TEXTS[n], "ok": accepted.get(n)} for n in range(4)]
    )
    (rows.write_ndjson if kind == "jsonl" else rows.write_parquet)(source := f"few.{kind}")
    options = ["--language", "en", "--spellings", "ok"]

    assert compare("fair", *options, source=source)[0]["fair"]["errors"] == 1
    CliRunner().invoke(
        app, ["evaluate", "fair", source, "--out", "one", *options], catch_exceptions=False
    )
    assert json.loads((root / "one/metrics.json").read_text())["errors"] == 1
    with pytest.raises(UserError, match='no row of the test set has a value for "okk"'):
        compare("fair", "--language", "en", "--spellings", "okk", source=source)
    (root / "params.yaml").write_text(yaml.safe_dump(PARAMS | {"scoring": {"spellings": "ok"}}))
    found = compare("fair", "--language", "en", source=source)[0]["fair"]
    assert (found["errors"], found["raw"]["wer"]) == (1, 2 / 12)
    assert compare("fair")[0]["fair"]["errors"] == 12  # Other audio need not have the column.


def test_it_replaces_no_file_of_the_users_and_needs_one_model(root):
    with pytest.raises(UserError, match=r"No model can be ranked.\n  absent: There is no such"):
        compare("absent")
    assert not (root / "out").exists()
    (root / "out").mkdir()
    (root / "out/ranking.json").write_text("[]")
    with pytest.raises(UserError, match=r"ranking\.json is in the way"):
        compare("best")


def test_releases_and_a_sweeps_experiments_are_ranked(root):
    from dvc.repo import Repo

    store = open_store("data/releases", root)
    for name in ("worst", "fair"):
        publish(store, "m", root / name, metrics={}, lineage={})
    stages = {
        f"train-{entry}": {
            "cmd": f"cp -r $(cat {entry}.txt) data/models/{entry}",
            "deps": [f"{entry}.txt"],
        }
        | {"outs": [f"data/models/{entry}"]}
        for entry in ("m", "untouched")
    }
    (root / "dvc.yaml").write_text(yaml.safe_dump({"stages": stages}))
    (root / "data/models").mkdir()
    for entry in ("m", "untouched"):
        (root / f"{entry}.txt").write_text("fair")
    git = "git init -q . && git config user.name a && git config user.email a@example.com"
    subprocess.run(git, shell=True, check=True)
    with Repo.init(force=True) as repo:
        subprocess.run("git add *.txt *.yaml .dvc && git commit -qm start", shell=True, check=True)
        for number, name in enumerate(("worst", "best", "fair"), 1):
            (root / "m.txt").write_text(name)
            repo.experiments.run(name=f"rate-{number}")

    trust_project(root)
    ranking, _ = compare("rate-*")
    assert [(name, row["errors"]) for name, row in ranking.items()] == [
        ("rate-2", 1),
        ("rate-3", 12),
        ("rate-1", 36),
    ]
    ranking, output = compare("m@v1", "m@live", "m@v7", "rate-1:untouched")
    errors = {name: row["errors"] for name, row in ranking.items()}
    assert errors == {"m@live": 12, "rate-1:untouched": 12, "m@v1": 36}
    assert 'Not ranked: m@v7. m has no version "v7"' in output


def test_a_user_finds_and_plays_what_the_winner_broke(root, browser):
    compare("fair", "best", "--slice", "room")
    browser.open(root / "out/compare.html")

    assert browser.texts(".pair summary")[0].startswith("best against fair: mended 12, broke 1")
    assert {"By kind of error", "By language", "By room"} <= {*browser.texts("h3")}
    assert "<i>1" in browser.texts("td") and browser.texts(".mended .words span") == ["dog 12"]
    assert browser.texts(".broke .words span") == ["fox 1"]
    browser.click("document.querySelector('.broke .words a')")
    assert browser.texts(":target mark") == ["foq"]
    audio = "document.querySelector(':target audio')"
    browser.click(audio, from_left=20)
    wait_until(lambda: browser.ask(f"{audio}.currentTime") > 0)
    assert browser.ask(f"{audio}.duration") == pytest.approx(1.8, abs=0.2)
