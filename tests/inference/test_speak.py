import math
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from speechmill.base.errors import UserError
from speechmill.cli.models import app
from speechmill.evaluation.speaker import Sampling, TooLong
from speechmill.inference.speak import save_speech, speak_in_parts
from speechmill.modeling.synthesis import TextCoverage
from speechmill.text.front_end import FrontEnd
from speechmill.text.passages import Cutter

TEXTS = {"en": ["The quick brown fox jumps over the lazy dog, and gives up."]}


class Hummer:
    """Hums for a second, and keeps what it was asked."""

    sample_rate, languages, speakers, sampling = 1000, ("en",), ("ann", "bob"), Sampling(8, 0.5)
    front_end, longest = FrontEnd.fit(TEXTS, phonemes=False), math.inf

    def __init__(self):
        self.texts = []

    def speak(self, text, language, sampling, voice=None):
        if len(text) > self.longest:
            raise TooLong("The text is too long.")
        self.texts.append(text)
        self.asked = sampling
        return np.sin(np.arange(1000, dtype=np.float32))


@pytest.fixture
def model(tmp_path):
    TextCoverage.of(TEXTS).save(tmp_path)
    model = Hummer()

    def say(text, pronunciations=None, **choices):
        parts = speak_in_parts(model, tmp_path, text, "en", choices, pronunciations=pronunciations)
        return [*parts]

    model.say = say
    return model


def test_sentences_are_said_apart_with_pauses_that_follow_the_speed(model):
    text = "Dr. Lee paid Rs. 5 at 3 p.m. today. Go at 4 p.m. Why?\r\n\r\n* * *\n\nThe\nend"
    assert [len(part) - 1000 for part in model.say(text)] == [0, 350, 350, 800]
    assert model.texts == ["Dr. Lee paid Rs. 5 at 3 p.m. today.", "Go at 4 p.m.", "Why?", "The end"]
    assert [len(part) - 1000 for part in model.say(text, speed=2)] == [0, 175, 175, 400]


def test_a_sentence_longer_than_any_in_training_is_cut_at_a_clause_and_never_in_a_number(model):
    model.say("He went on for a long while, about this and that and the other thing.")
    assert model.texts[0] == "He went on for a long while,"
    model.texts, model.longest = [], 12
    model.say("pay $5 million now")
    assert model.texts == ["pay", "$5 million", "now"]
    with pytest.raises(UserError, match="too long"):
        model.say("a" * 13)


@given(st.lists(st.sampled_from(["a", "Mr.", "b.", "c,", "你好。", "{S IY1}", "\n\n", "7"])))
def test_cutting_loses_no_word(words):
    passages = [*Cutter(str, 9).passages(" ".join(words))]
    assert " ".join(passage.text for passage in passages).split() == " ".join(words).split()
    assert all(len(passage.text) <= 9 for passage in passages)


def test_the_models_own_sampling_holds_unless_it_is_replaced(model):
    model.say("Go", {"go": "run"}, steps=None, guidance=0, speaker="bob", speed=1.5)
    assert (model.texts, model.asked) == (["run"], Sampling(8, 0, "bob", 1.5))


def test_a_model_without_a_front_end_that_heard_no_digits_gets_words(model):
    model.front_end = None
    model.say("Get 2")
    assert model.texts == ["Get two"]


@pytest.mark.parametrize(
    ("text", "choices", "message"),
    [
        ("It is fine. So is नमस्ते.", {}, "cannot read the Devanagari script, as in 'नमस्ते.'"),
        ("ñññ a", {}, "cannot say most of this text: its training texts had no 'ñ'"),
        ("Go", {"speaker": "anne"}, 'no speaker "anne"; did you mean "ann"'),
        ("Go", {"speed": 0}, "speed must be from 0.25 to 4"),
        ("Go", {"speed": math.nan}, "speed must be from 0.25 to 4"),
        ("Go", {"pronunciations": {"go": ""}}, "no letter or digit left"),
    ],
)
def test_a_mistake_is_named_before_anything_is_said(model, text, choices, message):
    with pytest.raises(UserError, match=message):
        model.say(text, **choices)
    assert not model.texts


def test_a_foreign_word_with_a_pronunciation_is_said_and_a_rare_letter_is_named(model, capsys):
    assert model.say("नमस्ते, señor", {"नमस्ते": "namaste"})
    assert "training texts had no 'ñ'" in capsys.readouterr().err


def test_the_command_passes_its_options_on_and_reads_stdin(model, tmp_path, monkeypatch):
    stored = SimpleNamespace(folder=tmp_path, language_code=str, speaker=lambda device: model)
    monkeypatch.setattr("speechmill.inference.speak.open_model", lambda name: stored)
    words = ["speak", "m", "-", "--language", "en", "--out", str(out := tmp_path / "a.wav")]
    words += ["--speaker", "bob", "--speed", "2", "--pronounce", "go=run"]
    assert "not UTF-8" in str(CliRunner().invoke(app, words, "Go".encode("utf-16")).exception)
    assert CliRunner().invoke(app, words, "\ufeffGo. Up.".encode()).exit_code == 0
    assert (model.texts, model.asked) == (["run.", "Up."], Sampling(8, 0.5, "bob", 2))
    assert soundfile.info(out).frames == 2175


@pytest.mark.slow
def test_minutes_of_speech_are_saved_as_ogg(tmp_path):
    save_speech(np.zeros(3_000_000, np.float32), 16_000, tmp_path / "long.ogg")
    assert soundfile.info(tmp_path / "long.ogg").frames == 3_000_000
