"""Whisper's own greedy search, against transformers' and against a forced pass."""

import pytest

from speechmill.audio.reader import read_file
from speechmill.modeling.opening import open_model

pytestmark = pytest.mark.slow


def test_it_gives_the_stock_texts_and_the_forced_times(real_data, monkeypatch):
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    model, codes = open_model("openai/whisper-tiny").recogniser("cpu"), ["en"] * 3
    clips = model.encode([read_file(paths[at], 16_000) for at in (0, 20, 8)])
    texts = clips.transcribe(codes)
    assert len({len(text.split()) for text in texts}) == 3  # So the clips end at different steps.
    timed = [*texts[:2], "Not what it wrote."]
    found = clips.word_times(timed, codes)
    assert [bool(words[0].log_probability) for words in found] == [False, False, True]
    for ours, forced in zip(found, clips.likelihoods(timed, codes, timed=True), strict=True):
        assert [(w.text, w.start_s, w.end_s) for w in ours] == [
            (w.text, w.start_s, w.end_s) for w in forced.words
        ]
    monkeypatch.setattr(f"{type(clips).__module__}.Greedy", lambda _: None)
    assert clips.transcribe(codes) == texts
