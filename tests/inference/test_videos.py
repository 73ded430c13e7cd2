"""Times in a video are those that a player shows, and any of its audio tracks can be chosen."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
from typer.testing import CliRunner

from speechmill.audio.reader import AudioReader
from speechmill.cli.main import app
from speechmill.inference.blocks import whole_file
from tests.curation.commands import command, sentences, use_model
from tests.curation.test_label import audio_by_id
from tests.inference.tones import RATE, ToneModel, say


def film(path, tracks, codec="aac", delay_s=0.0, lost_s=(0, 0)):
    """`tracks` has each language's samples. The packets between the times `lost_s` are left out."""
    with av.open(str(path), "w") as out:
        picture = out.add_stream("mpeg4", 5, width=16, height=16)
        sounds = [out.add_stream(codec, RATE, layout="mono") for _ in tracks]
        for sound, language in zip(sounds, tracks, strict=True):
            sound.metadata["language"] = language
        black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        packets = [*picture.encode(black), *picture.encode(None)]
        for sound, samples in zip(sounds, tracks.values(), strict=True):
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate, frame.pts = RATE, round(delay_s * RATE)
            encoded = [*sound.encode(frame), *sound.encode(None)]
            packets += [p for p in encoded if not lost_s[0] < p.pts * p.time_base < lost_s[1]]
        out.mux(packets)
    return path


@pytest.fixture
def transcribe(tmp_path, monkeypatch):
    use_model(ToneModel(), tmp_path, monkeypatch)
    words = ["transcribe", "model", "--recipe", "tones", "--language", "en", "--format", "json"]
    return lambda *more: CliRunner().invoke(app, [*words, *map(str, more)])


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_a_late_track_and_lost_packets_move_no_word(transcribe, name):
    path = film(Path(name), {"eng": say(f"bad{' ' * 37}cab ")}, delay_s=2.0, lost_s=(3, 5))
    (found,) = json.loads(transcribe(path).stdout)
    words = [word for segment in found["segments"] for word in segment["words"]]
    assert [word["start_s"] for word in words] == pytest.approx([2, 6], abs=0.1)
    reader = AudioReader(RATE)
    whole = reader.read(*whole_file(path).clip)
    for start_s in (0.5, 1.8, 4.0, 5.75):
        part = reader.read(path, None, None, start_s, 0.5)
        assert part.std() == pytest.approx(whole[int(start_s * RATE) :][:8000].std(), abs=0.02)


def test_a_track_is_chosen_by_its_number_or_language(transcribe):
    path = film(Path("a.mkv"), {"eng": say("bad "), "hin": say("cab ")}, "flac")
    for options, text in (([], "bad"), (["--track", "1"], "cab"), (["--track", "hi"], "cab")):
        done = transcribe(path, *options)
        assert json.loads(done.stdout)[0]["text"] == text
        assert ("0 (eng), 1 (hin)" in done.stderr) == (not options)
    refusal = str(transcribe(path, "--track", "ta").exception)
    assert refusal == 'a.mkv: has no audio track "ta". Choose from: 0 (eng), 1 (hin).'


@pytest.mark.slow
@pytest.mark.parametrize("name", ["label", "align"])
def test_rows_from_another_track_lead_to_that_track(transcribe, name):
    wrong, right = sentences(2)
    film("a.mkv", {"eng": say(wrong), "hin": say(right)}, "flac", delay_s=1.0)
    Path("a.txt").write_text(right)
    given = ["a.mkv", "a.txt"] if name == "align" else ["a.mkv"]
    for _ in range(2):
        (row,), _ = command(name, *given, "--language", "en", "--track", "1")
    (samples,) = audio_by_id("out").values()
    assert row["transcript"] == right == ToneModel().transcribe([samples], ["en"])[0]
    assert len([*Path("out/_audio").iterdir()]) == 1
