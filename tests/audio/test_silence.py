import tarfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from speechmill.audio.reader import read_file
from speechmill.audio.silence import Audio, has_speech, pieces_with_speech
from speechmill.modeling.recogniser import Recogniser

RATE = 16_000
pytestmark = pytest.mark.slow


def sounding(waveform):
    return [piece.waveform for piece in pieces_with_speech(Audio(0, waveform), RATE, 30)]


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * RATE).astype(np.float32)


def hum(seconds):
    return (0.005 * np.sin(np.arange(seconds * RATE) * 2 * np.pi * 50 / RATE)).astype(np.float32)


def music(seconds):
    """Plucked chords, three a second."""
    times = np.arange(RATE // 3) / RATE
    roots = 220 * 2 ** (np.random.default_rng(0).integers(0, 12, (3 * seconds, 1)) / 12)
    chords = sum(np.sin(2 * np.pi * roots * ratio * times) for ratio in (1, 1.26, 1.5, 2))
    return (0.1 * chords * np.exp(-4 * times)).ravel().astype(np.float32)


@pytest.mark.parametrize(
    "quiet",
    [hiss(40, 0), hiss(1, 0) + 0.2, hiss(2, 3e-5), hiss(8, 0.005), hum(8) + hiss(8, 1e-4)],
    ids=["zeros", "offset", "dither", "hiss", "hum"],
)
def test_silence_has_no_pieces(quiet):
    assert sounding(quiet) == []


@pytest.mark.parametrize("gain", [1, 0.02, 0.002])
def test_speech_is_left_whole_however_quiet(real_data, gain):
    for path in sorted(real_data.glob("librispeech/**/*.flac"))[:4]:
        speech = read_file(path, RATE) * np.float32(gain)
        np.testing.assert_array_equal(np.concatenate(sounding(speech)), speech)


def test_quiet_speech_survives_beside_loud_speech_and_long_silences(real_data):
    speech = read_file(min(real_data.glob("librispeech/**/*.flac")), RATE)
    gap = hiss(12, 3e-5)
    pieces = sounding(np.concatenate([gap, speech, gap, speech / 100, gap]))
    energies = [np.square(piece).sum() / np.square(speech).sum() for piece in pieces]
    assert energies == pytest.approx([1, 1e-4], rel=0.02)
    assert all(len(piece) < len(speech) + 1.5 * RATE for piece in pieces)


def test_transcribe_writes_words_only_where_there_is_speech(real_data):
    talker = SimpleNamespace(
        sample_rate=RATE, window_s=30.0, transcribe=lambda clips, *_: ["you" * 99] * len(clips)
    )
    speech, silence = read_file(min(real_data.glob("librispeech/**/*.flac")), RATE), hiss(35, 0)
    recordings = [
        [silence],
        [hiss(5, 0.1)],
        [music(12)],
        [speech, silence],
        [speech, music(9), speech],
    ]
    heard = Recogniser(talker).transcribe(map(np.concatenate, recordings), ["en"] * 5)
    assert [len(transcript.segments) for transcript in heard] == [0, 0, 0, 1, 2]
    first, second = heard[-1].segments
    assert second.start_s - first.end_s > 8


def test_a_long_stretch_is_cut_between_sentences_and_a_quiet_speaker_is_raised(real_data):
    paths = sorted(real_data.glob("librispeech/**/*.flac"), key=lambda path: path.stat().st_size)
    clips = [read_file(path, RATE) / (1 + 39 * (n % 2)) for n, path in enumerate(paths[12:18])]
    clips = [np.pad(clip, (0, RATE // 2)) for clip in clips]
    ends_s = np.cumsum([*map(len, clips)]) / RATE
    pieces = pieces_with_speech(Audio(0, np.concatenate(clips)), RATE, 12)
    assert len(pieces) > 1 and sum(len(piece.waveform) for piece in pieces) == sum(map(len, clips))
    assert all(np.abs(ends_s - 0.25 - piece.end_s).min() < 0.6 for piece in pieces)
    raised = np.split(
        np.concatenate([p.levelled() for p in pieces]), (ends_s[:-1] * RATE).astype(int)
    )
    assert min(map(np.std, raised)) > 0.15 * max(map(np.std, raised))


def test_every_clip_of_the_demo_has_speech():
    for language in ("en", "hi", "ta"):
        with tarfile.open(Path(__file__).parents[2] / f"demo/{language}.tar") as tar:
            for member in islice(tar, 20):
                assert has_speech(soundfile.read(tar.extractfile(member), dtype="float32")[0], RATE)
