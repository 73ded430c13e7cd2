import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speechmill.base.errors import UserError
from speechmill.base.paths import REPORT, ModelPaths
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Utterance
from speechmill.evaluation.reports.report import write_project_report
from speechmill.evaluation.reports.results import write_results
from speechmill.evaluation.speaker import Sampling, TooLong
from speechmill.evaluation.synthesis.prompts import read_prompts
from speechmill.evaluation.synthesis.roundtrip import (
    DecodeRequest,
    kept_speaker,
    round_trip_requests,
)
from speechmill.evaluation.synthesis.spoken import ScoredSynthesis
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.round_trip import RoundTrip

PITCH = {"low": 200, "high": 900, "": 500}


def tone(hertz, rate):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate, dtype=np.float32)


class Whistler:
    sample_rate = 24_000

    def speak(self, text, language, sampling, voice=None):
        if text == "endless":
            raise TooLong("The text is too long.")
        loudness = {"hush": 1e-3, "broken": np.nan}.get(text, 1)
        return loudness * tone(PITCH.get(text, 500), self.sample_rate)


class Ear:
    sample_rate, window_s = 16_000, 30

    def transcribe(self, waveforms, languages, beams=1):
        words = {200: "low", 900: "high"}
        return [
            words.get(2 * np.abs(np.fft.rfft(hypothesis)).argmax(), "hum")
            for hypothesis in waveforms
        ]


@pytest.fixture
def scored(tmp_path):
    soundfile.write(clip := tmp_path / "low.wav", tone(200, 16_000), 16_000)
    texts = ["low", "high", "hush", "broken", "endless", "<b>bold", *["low"] * 4]
    prompts = [
        Utterance(n, f"u{n}", "en", text, 0.25, None, clip, 0, clip.stat().st_size, None)
        for n, text in enumerate(texts)
    ]
    requests = [
        DecodeRequest(p, kind) for kind in ("spoken", "recorded", "withheld") for p in prompts
    ]
    trip = RoundTrip(Whistler(), Recogniser(Ear()), Sampling(), tmp_path)
    shares = [
        item
        for rank in range(3)
        for batch in trip.share(requests, rank, 3)
        for item in batch.items()
    ]
    assert sorted(at for at, _ in shares) == [*range(30)]
    hypotheses = [hypothesis for _, hypothesis in sorted(shares)]
    return ScoredSynthesis(requests, hypotheses, {"name": "ear", "fingerprint": "f" * 16}, tmp_path)


def test_silent_and_garbled_speech_is_counted_beside_the_floor_and_the_withheld_text(scored):
    scores = scored.scores()
    assert [hypothesis.text for hypothesis in scored.hypotheses[:6]] == [
        "low",
        "high",
        "",
        "",
        "",
        "hum",
    ]
    assert (scores["silent"], scores["garbled"]) == (3, 1)
    assert scores["errors"] == 4
    assert (scores["floor"]["errors"], scores["text_withheld"]["wer"]) == (5, 1)
    assert scores["duration"] == {"predicted_s": 0.45, "true_s": 0.25, "error_s": 0.25}


def test_the_recordings_are_judged_once_and_a_learnt_speaker_says_their_own_texts(scored, tmp_path):
    class Choir(Whistler):
        speakers = ("ann", "bob")

        def speak(self, text, language, sampling, voice=None):
            return tone({"bob": 900, None: 200}[sampling.speaker], self.sample_rate)

    trip = RoundTrip(Choir(), Recogniser(Ear()), Sampling(), tmp_path)
    bob, eve = (replace(scored.utterances[0], speaker=name) for name in ("bob", "eve"))
    requests = dict(enumerate(round_trip_requests([bob, eve], [bob])))
    for _ in range(2):
        found = trip.run(requests)
        assert [found[at].text for at in requests] == ["high", "low", "low"]
        bob.audio_path.write_bytes(b"")
    assert [kept_speaker(tmp_path, at).read_text() for at in (0, 1)] == ["bob", "ann"]


def test_the_report_plays_and_flags_every_faulty_sample_and_escapes_its_text(scored, tmp_path):
    with chdir(tmp_path):
        (out := ModelPaths("voice").evaluation).mkdir(parents=True)
        write_results({"test": scored}, {"recipe": "r", "run": "x", "step": 1}, out)
        findings = shutil.copytree(out, ModelPaths("old").evaluation) / "findings.json"
        findings.write_text(findings.read_text().replace('"normalizer": "2",', ""))
        write_project_report(["voice", "old"], CorpusSettings(sources=["a.tsv"]))
        assert REPORT.read_text().count("<h2>Text to speech, by normaliser") == 2
        write_project_report(["voice"], CorpusSettings(sources=["a.tsv"]))
        page, flagged = REPORT.read_text(), sorted(f.name for f in out.glob("samples/*-*.wav"))
    assert flagged == ["0003-silent.wav", "0004-silent.wav", "0005-silent.wav", "0006-garbled.wav"]
    assert (page.count('wrong">silent<'), page.count('wrong">garbled<')) == (3, 1)
    for sound in (scored.scores()[key] for key in ("quality", "likeness")):
        assert "{spoken:.2f}&nbsp;/&nbsp;{recorded:.2f}".format(**sound) in page
    assert "&lt;b&gt;bold" in page and "<b>" not in page


def read(tmp_path, data, languages=("en", "hi")):
    (tmp_path / "prompts.tsv").write_bytes(data)
    with chdir(tmp_path):
        return [(p.language, p.transcript) for p in read_prompts(Path("prompts.tsv"), languages)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_are_read_as_editors_and_spreadsheets_save_them(tmp_path, encoding):
    text = 'Language\tText\r\n\r\nHindi\t\u095bरा  सुनो\t\t\r\n"en"\t"say ""text"""\r\nen\ttext'
    expected = [("hi", "ज\u093cरा सुनो"), ("en", 'say "text"'), ("en", "text")]
    assert read(tmp_path, text.encode(encoding)) == expected
    assert read(tmp_path, b"one\nen\ttwo\n", ["en"]) == [("en", "one"), ("en", "two")]


def test_a_header_names_the_columns_and_a_csv_line_never_passes_for_a_text(tmp_path):
    assert read(tmp_path, b"id\tText\tlang\n7\tone\0\ten") == [("en", "one")]
    assert read(tmp_path, b"en\ttext") == [("en", "text")]
    assert read(tmp_path, b"one, two", ["en"]) == [("en", "one, two")]
    for data in (b"en,one", b'"language";"text"\n', b"lang\ttext\nen\tone\ttwo"):
        with pytest.raises(UserError, match="expected language<TAB>text"):
            read(tmp_path, data, ["en"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "prompts.tsv has no prompts"),
        (b"en\tone\ntwo", "line 2: expected language<TAB>text"),
        (b"en\t...", "line 1: there is no text"),
        (b"hindii\tone", 'line 1: unknown language "hindii"; did you mean "hi"'),
        (b"ta\tone", 'line 1: the corpus has no "ta". It has: en, hi'),
    ],
)
def test_a_bad_prompt_is_named_by_its_line(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, data)


@given(st.lists(st.sampled_from([b"en", b"\t", b"\n", b" ", b'"', b"a", b"\xff", b"\x00"])))
def test_any_file_gives_prompts_or_a_message(tmp_path_factory, pieces):
    try:
        prompts = read(tmp_path_factory.getbasetemp(), b"".join(pieces), ["en"])
    except UserError as error:
        assert "prompts.tsv" in str(error)
    else:
        assert prompts and all(code == "en" and text.strip() for code, text in prompts)
