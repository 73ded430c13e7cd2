"""What every speech recognition recipe must do."""

import json
import pickle
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
from typer.testing import CliRunner

import speechmill
from speechmill.base.errors import UserError
from speechmill.cli.main import app
from speechmill.evaluation.speaker import Sampling
from speechmill.evaluation.synthesis.roundtrip import DecodeRequest
from speechmill.inference.blocks import whole_file
from speechmill.modeling.casting import cast_once
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.judge import load_judge
from speechmill.modeling.language_detection import detect_languages
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.round_trip import RoundTrip
from speechmill.params.entry import EvaluateSettings
from tests.models.contract import Contract, cases, make_ready, overfit, preloaded
from tests.models.opened import export_of, open_export, open_recipe
from tests.projects import QUICK_START, SMALL

pytestmark = pytest.mark.slow
STOCK = f"""{QUICK_START}
import json, pickle, runpy, sys
case, export = sys.argv[1:]
with open("clips.pickle", "rb") as clips:
    texts = runpy.run_path(case)["transcribe"](export, *pickle.load(clips))
assert "speechmill" not in sys.modules
with open("texts.json", "w") as out:
    json.dump(texts, out)
"""


@pytest.fixture(scope="module", params=[*cases("cases")])
def case(request):
    with preloaded(request.param) as case:
        yield case


@pytest.fixture(scope="module")
def ready(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp(case.file.stem)
    batch = SMALL["batch"] | {"mix_lengths": False}
    return make_ready(case, folder, features=SMALL["features"], batch=batch)


@pytest.fixture(scope="module")
def overfitted(case, ready):
    project = overfit(case, ready)
    project.prepare().train()
    return project


@pytest.fixture(scope="module")
def learnt(overfitted):
    _, examples = open_recipe(overfitted)
    return SimpleNamespace(
        model=open_export(overfitted),
        clips=[example.audio for example in examples],
        languages=[example.utterance.language for example in examples],
        transcripts=[example.utterance.transcript for example in examples],
    )


def test_a_batch_is_overfitted(overfitted, learnt):
    assert len(set(learnt.transcripts)) == 4
    assert list(overfitted.curve("dev/wer").values())[-1] == 0
    assert learnt.model.transcribe(learnt.clips, learnt.languages) == learnt.transcripts


class TestContract(Contract):
    pass


@pytest.mark.parametrize("beams", [1, 2])
def test_padding_changes_no_transcript(learnt, beams):
    """Also of clips that the model never heard, down to an empty one."""
    model = learnt.model
    backwards = learnt.clips[1][::-1].copy()
    clips = [*learnt.clips, backwards, np.zeros(240, np.float32), np.zeros(0, np.float32)]
    languages = [*learnt.languages, "hi", "en", "hi"]
    alone = [model.transcribe([c], [x], beams)[0] for c, x in zip(clips, languages, strict=True)]
    assert model.transcribe(clips, languages, beams) == alone
    assert alone[:4] == learnt.transcripts


def test_terms_change_what_is_unsure_and_leave_what_is_learnt(learnt, capsys):
    model, clips = Recogniser(learnt.model, keeps_silence=True), learnt.clips

    def texts(terms, clips, languages):
        return [found.text for found in model.with_terms(terms).transcribe(clips, languages)]

    assert texts(("nonesuch",), clips, learnt.languages) == learnt.transcripts
    if model.alphabet:  # Its frames are too sure to change. tests/runtimes has unsure ones.
        assert "such as 'nonesuch'" in capsys.readouterr().err
        return
    blends = [a[: len(b)] + b[: len(a)] for a in clips for b in clips if a is not b]
    languages = [code for code in learnt.languages for _ in clips[1:]]
    words = (*sorted({word for text in learnt.transcripts for word in text.split()}),)
    without = texts(("nonesuch",), blends, languages)
    lists = (learnt.transcripts[0],), words
    assert any(texts(terms, blends, languages) != without for terms in lists)


def test_the_stock_library_gives_the_same_transcripts_offline(
    case, overfitted, learnt, run, tmp_path
):
    (tmp_path / "clips.pickle").write_bytes(pickle.dumps((learnt.clips, learnt.languages)))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    run("python", "-c", STOCK, case.file, export_of(overfitted), cwd=tmp_path, env=offline)
    stock = [text.strip() for text in json.loads((tmp_path / "texts.json").read_text())]
    assert stock == learnt.model.transcribe(learnt.clips, learnt.languages)


def test_an_unsupported_language_is_named_with_those_that_work(learnt):
    with pytest.raises(UserError, match=r'language "or".*\ben\b'):
        learnt.model.transcribe(learnt.clips[:2], ["hi", "or"])


def test_the_text_that_was_said_is_the_likeliest(learnt):
    clips, said = Recogniser(learnt.model).encode(learnt.clips), learnt.transcripts
    assert clips.transcribe(learnt.languages, 2) == said
    right = clips.likelihoods(said, learnt.languages)
    for wrong in (said[1:] + said[:1], [""] * 4, [f"{text} {text}" for text in said]):
        found = clips.likelihoods(wrong, learnt.languages)
        assert all(
            a.total > b.total and a.confidence > b.confidence
            for a, b in zip(right, found, strict=True)
        )
    assert all(0.5 < found.confidence <= 1 for found in right)
    endless = clips.likelihoods([" ".join(said) * 3000, *said[1:]], learnt.languages)
    assert endless[0].confidence == 0
    assert endless[1].total == pytest.approx(right[1].total, abs=1e-3)


def test_padding_changes_no_likelihood_and_words_lie_in_order_in_the_clip(learnt):
    model, clips = learnt.model, [*learnt.clips, np.zeros(0, np.float32)]
    texts = [*(f"{text} {learnt.transcripts[0]}" for text in learnt.transcripts), ""]
    languages = [*learnt.languages, "en"]
    together = Recogniser(model).encode(clips).likelihoods(texts, languages, timed=True)
    for clip, text, language, found in zip(clips, texts, languages, together, strict=True):
        (alone,) = Recogniser(model).encode([clip]).likelihoods([text], [language])
        assert found.total == pytest.approx(alone.total, abs=1e-2)
        assert [word.text for word in found.words] == text.split()
        times = [0, *(time for word in found.words for time in (word.start_s, word.end_s))]
        assert all(a <= b + 0.081 for a, b in pairwise([*times, len(clip) / model.sample_rate]))


def test_the_language_is_detected(learnt):
    clips = Recogniser(learnt.model).encode(learnt.clips)
    assert detect_languages(clips, 4, ["hi", "en"]) == learnt.languages


def test_every_way_of_using_a_model_gives_the_same_text(overfitted, learnt, tmp_path, monkeypatch):
    """`evaluate` and the judge are always told the language, since they score in it."""
    monkeypatch.chdir(tmp_path)
    export, (first, second, *_) = shutil.copytree(export_of(overfitted), Path("m")), learnt.clips
    (export / "trained-audio.parquet").unlink()  # Or `evaluate` would refuse these clips.
    ExportInfo.load(export).save(export)
    paused = np.r_[first, np.zeros(4 * 16_000, np.float32), second]
    clips, told = [*learnt.clips, paused], [*learnt.languages, learnt.languages[0]]
    names = [f"clip{number}.wav" for number in range(len(clips))]
    for name, clip in zip(names, clips, strict=True):
        soundfile.write(name, clip, 16_000, "FLOAT")
    rows = [f"{name}\t{code}\tone\n" for name, code in zip(names, told, strict=True)]
    Path("told.tsv").write_text("path\tlanguage\ttext\n" + "".join(rows))
    Path("untold.tsv").write_text("path\n" + "".join(f"{name}\n" for name in names))

    def command(name, *words):
        return CliRunner().invoke(app, [name, str(export), *words], catch_exceptions=False).stdout

    def transcribed(*options):
        return [
            line.split("\t")[1] for line in command("transcribe", *names, *options).splitlines()
        ]

    def labelled(source):
        command("label", source, "--out", f"labels-{source}", "--min-confidence", "0")
        found = pq.read_table(f"labels-{source}/manifest.parquet").to_pylist()
        return [" ".join(r["transcript"] for r in found if n in r["audio_path"]) for n in names]

    model = speechmill.load(export)
    expected = model.transcribe(clips, told)
    assert expected[:4] == learnt.transcripts and model.transcribe(names, told) == expected
    by_language = {code: transcribed("--language", code) for code in {*told}}
    assert [by_language[code][at] for at, code in enumerate(told)] == expected
    assert labelled("told.tsv") == expected
    command("evaluate", "told.tsv", "--out", "scores")
    assert pq.read_table("scores/utterances.parquet")["hypothesis"].to_pylist() == expected
    judge = load_judge(EvaluateSettings(asr=str(export)), torch.device("cpu"))
    requests = [
        DecodeRequest(whole_file(Path(n), x), "recorded") for n, x in zip(names, told, strict=True)
    ]
    with torch.autocast("cpu", torch.bfloat16):  # As inside a training loop.
        (judged,) = RoundTrip(learnt.model, judge, Sampling()).share(requests)
    assert [hypothesis.text for hypothesis in judged.values()] == expected

    detected = model.transcribe(clips)
    assert detected[:4] == learnt.transcripts
    assert transcribed() == labelled("untold.tsv") == detected
    assert [found.text for found in judge.transcribe(clips, [None] * len(clips))] == detected


def test_weights_that_are_cast_once_give_the_same_transcripts(overfitted, learnt):
    model = open_export(overfitted)
    cast_once(model)
    with torch.autocast("cpu", torch.bfloat16):
        clips = Recogniser(model).encode(learnt.clips)
        assert clips.transcribe(learnt.languages) == learnt.transcripts
        found = clips.likelihoods(learnt.transcripts, learnt.languages, timed=True)
    assert all(likelihood.confidence > 0.5 for likelihood in found)
