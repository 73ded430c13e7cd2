"""Speech that a model passes over is decoded again, or else reported."""

import json
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from rapidfuzz import fuzz
from typer.testing import CliRunner

from speechmill.audio.reader import read_file
from speechmill.cli.main import app
from speechmill.modeling.opening import open_model
from speechmill.modeling.recogniser import Recogniser
from speechmill.text.normalize import normalize
from tests.curation.commands import command, sentences, use_model
from tests.inference.tones import LETTER_S, RATE, ToneModel, say

SAID = sentences(4)
PAUSE = " " * 6
TEXT = PAUSE.join(SAID)


class StopsEarly(ToneModel):
    """As Whisper may, it ends its text at the first pause."""

    def _frames(self, waveform):
        frames = super()._frames(waveform)
        letters = np.flatnonzero(frames.argmax(1) > 1)
        for last in letters[:-1][np.diff(letters) > 20][:1]:
            frames[last + 1 :] = np.where(np.arange(28) == 0, -0.001, -10.0)
        return frames


def with_hum(before, after):
    """Two seconds of a sound that passes for speech, and of which the model makes nothing."""
    hum = 0.3 * np.sin(np.arange(2 * RATE, dtype=np.float32) * 2 * np.pi * 4000 / RATE)
    return np.concatenate([say(before + PAUSE), hum, say(PAUSE + after)])


@pytest.mark.parametrize("detail", ["text", "confidence", "times"])
def test_sentences_that_the_model_dropped_are_decoded_again(detail):
    model, clip = Recogniser(StopsEarly(), detail=detail), say(PAUSE.join(SAID[:3]))
    (own,) = replace(model, keeps_silence=True).transcribe([clip], ["en"])
    (found,) = model.transcribe([clip], ["en"])
    assert own.text == SAID[0]
    assert found.text.split() == " ".join(SAID[:3]).split() and not found.missed


def test_a_clip_that_its_text_covers_is_decoded_once_and_unchanged(monkeypatch):
    network, clip, given = ToneModel(), say(TEXT), []
    monkeypatch.setattr(network, "_frames", lambda w: given.append(w) or ToneModel()._frames(w))
    Recogniser(network).transcribe([clip], ["en"])
    np.testing.assert_array_equal(given, [clip])


@pytest.mark.slow
def test_whisper_loses_no_sentence_of_a_quiet_speaker_between_loud_ones(real_data):
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    first, quiet, last = (np.pad(read_file(path, RATE), (0, RATE // 2)) for path in paths[13:16])
    model = open_model("openai/whisper-tiny").recogniser("cpu")
    alone, joined = model.transcribe([quiet, np.concatenate([first, quiet / 50, last])], ["en"] * 2)
    assert fuzz.partial_ratio(normalize(alone.text), normalize(joined.text)) > 85


@pytest.mark.slow
def test_speech_that_still_has_no_text_is_reported_and_is_in_no_label(tmp_path, monkeypatch):
    use_model(ToneModel(), tmp_path, monkeypatch)
    samples = np.concatenate([with_hum(*SAID[:2]), np.zeros(4 * RATE), say(SAID[2])])
    soundfile.write("talk.wav", samples, RATE)
    words = ["transcribe", "model", "talk.wav", "--recipe", "tones", "--format", "json"]
    done = CliRunner().invoke(app, words)
    ((missed,),) = (found["missed"] for found in json.loads(done.stdout))
    start_s = len(SAID[0] + PAUSE) * LETTER_S
    assert [*missed.values()] == pytest.approx([start_s, start_s + 2], abs=0.2)
    assert "talk.wav: the model wrote nothing for the speech at" in done.stderr

    rows, left_out = command("label", "talk.wav", "--language", "en", "--max-seconds", "12")
    assert [row["transcript"] for row in rows] == [SAID[2]]
    assert [row["reason"] for row in left_out] == ["words_missing"]
