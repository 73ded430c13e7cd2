"""Parakeet in transformers' layout, set beside transformers' own `generate` and losses."""

import json
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import regex
import soundfile
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor
from typer.testing import CliRunner

import speechmill
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.evaluation.recognition.loops import cut_loop
from speechmill.modeling.opening import open_model
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.stock.parakeet_folder import load_parakeet
from tests.models.small_parakeet import save_parakeet, sounds

CLIPS = sounds(1.3, 4.01, 2.5)
LATIN, CYRILLIC = regex.compile(r"\p{Latin}"), regex.compile(r"\p{Cyrillic}")


@pytest.fixture(scope="module", params=["tdt", "rnnt", "ctc"])
def folder(request, tmp_path_factory):
    return save_parakeet(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def network(folder):
    return open_model(folder).network("cpu")


@pytest.fixture
def copy(tmp_path):
    return save_parakeet(tmp_path / "copy")


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_a_batch_gives_what_transformers_writes_for_each_clip(folder, network):
    model, processor = load_parakeet(folder), AutoProcessor.from_pretrained(folder)
    expected = []
    for clip in CLIPS:
        written = model.generate(**processor(clip, sampling_rate=16_000))
        (text,) = processor.decode(getattr(written, "sequences", written), skip_special_tokens=True)
        expected.append(" ".join(text.split()))
    assert len({*expected}) == 3 and all(expected)
    assert network.transcribe(CLIPS, ["und"] * 3) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_a_language_keeps_it_to_its_script(network, beams):
    languages = ["und", "en", "ru", "uk", "lv"]  # The last two are not in the table of languages.
    texts = network.transcribe([CLIPS[1]] * 5, languages, beams)
    found = [(bool(LATIN.search(text)), bool(CYRILLIC.search(text))) for text in texts]
    assert found == [(True, True), (True, False), (False, True), (False, True), (True, False)]
    with pytest.raises(UserError, match='cannot write the language "hi"'):
        network.transcribe(CLIPS[:1], ["hi"], beams)


def test_words_have_times_in_order_and_a_batch_changes_no_likelihood(network):
    model, texts = Recogniser(network), ["one two", 'The "quick" <blank> fox, 3', "", "six " * 999]
    clips = [*CLIPS[:2], np.zeros(0, np.float32), CLIPS[2]]
    *together, endless = model.encode(clips).likelihoods(texts, ["en"] * 4, timed=True)
    assert endless.confidence == 0
    for clip, text, found in zip(clips, texts, together, strict=False):
        (alone,) = model.encode([clip]).likelihoods([text], ["en"])
        assert found.total == pytest.approx(alone.total, abs=1e-2) and found.total <= 0
        assert [word.text for word in found.words] == text.split()
        times = [0, *(time for word in found.words for time in (word.start_s, word.end_s))]
        assert all(a <= b + 0.081 for a, b in pairwise([*times, len(clip) / 16_000]))


def test_each_language_of_an_export_has_its_own_bias(copy, tmp_path):
    weights, key = load_file(copy / "model.safetensors"), "encoder.layers.2.norm_out.bias"
    biases = {"en": weights[key].clone(), "hi": torch.linspace(-1, 1, 32)}
    other = shutil.copytree(copy, tmp_path / "other")
    save_file(weights | {key: biases["hi"]}, other / "model.safetensors")
    expected = [open_model(f).network().transcribe(CLIPS[1:2], ["und"])[0] for f in (copy, other)]
    save_file(biases, copy / "languages.safetensors")
    assert open_model(copy).network().transcribe([CLIPS[1]] * 2, ["en", "hi"]) == expected
    assert expected[0] != expected[1]


def test_a_missing_tensor_is_named(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["joint.head.bias"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 of the tensors .* joint\.head\.bias"):
        speechmill.load(copy)


@pytest.mark.parametrize("name", ["tokenizer.json", "processor_config.json", "model.safetensors"])
def test_a_half_finished_download_names_the_file_and_the_way_out(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:200])
    with pytest.raises(UserError, match=rf"{name}.*[Dd]ownload"):
        speechmill.load(copy)
    (copy / name).unlink()
    with pytest.raises(UserError, match=rf"{name}.*[Dd]ownload"):
        speechmill.load(copy)


def test_too_little_memory_for_a_batch_is_a_message(copy, monkeypatch):
    model = speechmill.load(copy)
    monkeypatch.setattr("torch.nn.Conv2d.forward", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"too little memory to run .* --batch-seconds"):
        model.transcribe(CLIPS[0], "en")


def test_the_searchs_own_word_times_are_those_of_transformers(copy):
    model, processor = load_parakeet(copy), AutoProcessor.from_pretrained(copy)
    written = model.generate(**processor(CLIPS[1], sampling_rate=16_000), max_new_tokens=500)
    _, (tokens,) = processor.decode(written.sequences, durations=written.durations)
    starts = [t["start"] for t in tokens if t is tokens[0] or t["token"].startswith(" ")]
    clips = open_model(copy).network().encode([CLIPS[1]])
    (words,) = clips.word_times(clips.transcribe(["und"]), ["und"])
    assert len(words) > 1 and [word.start_s for word in words] == pytest.approx(starts)
    assert [word.text for word in clips.word_times(["one two"], ["en"])[0]] == ["one", "two"]


def test_the_commands_take_it_and_import_no_nemo(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "nemo", None)
    monkeypatch.setattr("speechmill.curation.audit.task.has_speech", lambda *_: True)
    soundfile.write("a.wav", CLIPS[1], 16_000, "FLOAT")
    soundfile.write("b.wav", CLIPS[2], 16_000, "FLOAT")
    Path("rows.tsv").write_text(
        "path\ttext\tlanguage\na.wav\tone two\ten\nb.wav\tएक\thi\n", "utf-8"
    )

    def command(name, *words):
        done = CliRunner().invoke(app, [name, str(copy), *words], catch_exceptions=False)
        return done.stdout

    (found,) = json.loads(command("transcribe", "a.wav", "--language", "en", "--format", "json"))
    assert found["text"] == speechmill.load(copy).transcribe("a.wav", "en")
    assert [word["text"] for word in found["segments"][0]["words"]] == found["text"].split()
    command("audit", "rows.tsv", "--out", "audited")
    english, hindi = pq.read_table("audited/audit.parquet").sort_by("language").to_pylist()
    (written,) = open_model(copy).network().transcribe(CLIPS[1:2], ["en"])
    assert english["hypothesis"] == cut_loop(written)
    assert hindi["reason"].endswith("_language")
