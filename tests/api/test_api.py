"""docs/api.md, and what `import speechmill` does with each kind of input."""

import json
import re
import sys
from contextlib import chdir
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch

import speechmill
from speechmill import UserError
from speechmill.audio.reader import read_file
from speechmill.base.paths import CACHE, CORPUS
from speechmill.corpus.store import Corpus
from speechmill.evaluation.scoring import count_errors
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import StoredModel
from speechmill.release.publish import publish
from speechmill.release.store import open_store
from tests.examples import run_examples
from tests.models.opened import open_recipe, use_speaking_case

TONE = (0.5 * np.sin(np.arange(16_000) / 10)).astype(np.float32)


class Meter:
    """A recogniser that writes each clip's language, seconds and peak."""

    sample_rate, window_s, languages = 16_000, 4.0, ("en", "hi")
    hears_any_sound = True  # The clips are tones.

    def __init__(self):
        self.batches = []

    def transcribe(self, waveforms, languages, beams=1):
        assert all(wave.dtype == np.float32 and wave.ndim == 1 for wave in waveforms)
        self.batches.append(len(waveforms))
        pairs = zip(languages, waveforms, strict=True)
        return [f"{code}:{len(wave) / 16_000:.1f}:{wave.max():.1f}" for code, wave in pairs]


@pytest.fixture
def meter():
    return Meter()


@pytest.fixture
def model(meter, tmp_path):
    with mock.patch.object(StoredModel, "network", return_value=meter):
        return speechmill.load(tmp_path, recipe="ctc")


def test_the_import_loads_no_other_library(run):
    code = "import sys; old = {*sys.modules}; import speechmill; print(*{*sys.modules} - old)"
    loaded = {name.partition(".")[0] for name in run(sys.executable, "-c", code).stdout.split()}
    assert loaded - sys.stdlib_module_names == {"speechmill"}
    assert {*speechmill.__all__} <= {*dir(speechmill)} and not hasattr(speechmill, "lode")


@pytest.mark.slow
def test_the_examples_in_the_docs_run(trained, project, real_data, tmp_path, monkeypatch):
    ours = trained.copy(tmp_path / "trained")
    recipe, _ = open_recipe(use_speaking_case(project, "diffusion", "demo").prepare())
    (voice := ours.root / "data/models/voice").mkdir()
    recipe.export(recipe.build().eval(), voice)
    ExportInfo("diffusion", "", "", 0, ["en", "hi"]).save(voice)
    store = open_store("data/releases", ours.root)
    publish(store, "cohere", ours.root / "data/models/cohere", metrics={}, lineage={})
    clip = min(real_data.glob("librispeech/**/*.flac"))
    soundfile.write(ours.root / "clip.wav", read_file(clip, 22_050), 22_050)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with chdir(ours.run_stages("inventory", "evaluate").root):
        names = run_examples("api.md")

    live, speech, table = names["live"], names["speech"], names["table"]
    assert live.folder == names["first"].folder and live.folder.is_relative_to(tmp_path / "cache")
    assert (live.recipe, sorted(live.languages)) == ("cohere", ["en", "hi"])
    assert live.transcribe(ours.root / "clip.wav", "English") == names["text"]
    lines = next(real_data.glob("librispeech/*.tsv")).read_text().splitlines()
    spoken = next(line for line in lines if clip.name in line)
    heard = names["whisper"].transcribe(clip, "en")
    assert min(speechmill.score(field, heard).wer for field in spoken.split("\t")) < 0.4
    assert soundfile.info(ours.root / "said.wav").frames == len(speech.waveform) > 0
    again, other = (names["voice"].speak("four two", "en", steps=8, seed=n) for n in (1, 2))
    assert np.array_equal(again.waveform, speech.waveform)
    assert not np.array_equal(other.waveform, speech.waveform)
    scores = speechmill.score(table["transcript"], names["hypotheses"], table["language"])
    assert scores.cer == json.loads((ours.root / "metrics/cohere.json").read_text())["cer"]
    with pytest.raises(UserError, match="Use `speak`"):
        names["voice"].transcribe(TONE, "en")
    with pytest.raises(UserError, match='no form "ct2"; choose from: export'):
        speechmill.load("cohere", url=ours.root / "data/releases", form="ct2")


@pytest.mark.parametrize(
    ("audio", "rate"),
    [
        (TONE, None),
        (TONE.astype(np.float64), 16_000),
        (torch.from_numpy(TONE)[None], None),
        ((TONE * 2**15).astype(np.int16), None),
        ((TONE * 2**31).astype(np.int32), None),
        (np.stack([2 * TONE, 0 * TONE]), None),
        (np.stack([2 * TONE, 0 * TONE], 1), None),
        (TONE[::2], 8_000),
    ],
)
def test_every_kind_of_array_reaches_the_model_as_the_same_sound(model, audio, rate):
    assert model.transcribe(audio, "Hindi", sample_rate=rate) == "hi:1.0:0.5"


def test_many_recordings_are_batched_and_keep_their_order(model, meter, tmp_path):
    soundfile.write(tmp_path / "a.flac", TONE[::2], 8_000)
    seconds = [1.0, 2.0, 2.5] * 20  # With more, so short a text would be decoded again.
    audio = [
        tmp_path / "a.flac",
        np.zeros(16_000),
        np.zeros(0),
        *(np.resize(TONE, int(s * 16_000)) for s in seconds),
    ]
    texts = model.transcribe(iter(audio), "en", batch_seconds=6)
    assert texts == ["en:1.0:0.5", "", "", *(f"en:{s}:0.5" for s in seconds)]
    assert max(meter.batches) == 6 and len(meter.batches) < 30
    paths = np.array([str(tmp_path / "a.flac")] * 2)
    assert model.transcribe(paths, ["hi", "en"]) == ["hi:1.0:0.5", "en:1.0:0.5"]
    assert model.transcribe([], "en") == []
    pieces = [float(p.split(":")[1]) for p in model.transcribe(np.tile(TONE, 9), "en").split()]
    assert max(pieces) <= 4 and sum(pieces) == pytest.approx(9, abs=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.transcribe(TONE), "cannot tell the language"),
        (lambda m: m.transcribe(TONE, "hindii"), 'unknown language "hindii"'),
        (lambda m: m.transcribe([TONE], ["en", "hi"]), "1 recordings, and 2 languages"),
        (lambda m: m.transcribe([TONE], [None]), "cannot tell the language"),
        (lambda m: m.transcribe("missing.wav", "en"), "missing.wav"),
        (lambda m: m.transcribe(__file__, "en"), "test_api.py"),
        (lambda m: m.transcribe([TONE, TONE * np.nan], "en"), "audio[1] has samples that are NaN"),
        (lambda m: m.transcribe(np.ones((9, 99)), "en"), "several go in a list"),
        (lambda m: m.transcribe(TONE.tolist(), "en"), "Give a path, or an array"),
        (lambda m: m.transcribe(b"RIFF", "en"), "Give a path, or an array"),
        (lambda m: m.transcribe(None, "en"), "Give a path, or an array"),
        (lambda m: m.transcribe({"array": TONE}, "en"), "Give a path, or an array"),
        (lambda m: m.transcribe(TONE, "en", sample_rate=16), "in hertz"),
        (lambda m: m.transcribe(TONE, "en", beams=0), "beams must be at least 1"),
        (lambda m: m.speak("one", "en"), "Use `transcribe`"),
        (lambda m: speechmill.load(m.folder), "holds no model"),
        (lambda m: speechmill.load(m.folder / "missing"), "neither a folder nor a hub id"),
        (lambda m: speechmill.load(m.folder, version="v1"), "give that too"),
        (lambda m: speechmill.load("m", url=m.folder), 'no release of "m"'),
        (lambda m: speechmill.load(m.folder, recipe="ctc", device="gpu"), 'cannot use "gpu"'),
        (lambda m: speechmill.load(m.folder, recipe="ctc", device="cuda:99"), 'use "cuda:99"'),
        (lambda m: speechmill.score(["a"], []), "1 references, and 0 hypotheses"),
        (lambda m: speechmill.score(["a"], [None]), "hypotheses[0] is None"),
        (lambda m: speechmill.score(["..."], ["a"]), "no words"),
        (lambda m: speechmill.read_corpus(m.folder), "holds no cleaned corpus"),
        (lambda m: speechmill.read_corpus(m.folder, split="tset"), 'did you mean "test"'),
    ],
)
def test_a_mistake_is_named(model, call, message):
    with pytest.raises(UserError, match=re.escape(message)):
        call(model)


def test_a_score_is_of_normalised_text():
    found = speechmill.score("The cat sat.", "the bat sat", "English")
    assert (found.wer, found.cer) == (1 / 3, 1 / 11) and [*found.languages] == ["en"]
    assert count_errors(["The cat sat."], ["the bat sat"]).summary()["wer"] == 1
    assert speechmill.score(["दिन"], ["दान"]).wer == 1


@pytest.mark.slow
def test_the_table_has_the_rows_that_training_reads(prepared):
    root = prepared.root
    corpus = Corpus.open(root / CORPUS, root=root, cache=root / CACHE)
    expected = corpus.utterances(corpus.rows("train"))
    for place in (root, str(root / CORPUS)):
        table = speechmill.read_corpus(place, split="train")
        assert table.select("sample_id", "transcript", "audio_path", "audio_offset").rows() == [
            (u.sample_id, u.transcript, str(u.audio_path), u.audio_offset) for u in expected
        ]
    assert len(speechmill.read_corpus(root)) == len(corpus) == 32
