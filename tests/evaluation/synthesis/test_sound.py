import numpy as np
import pytest
import soundfile

from speechmill.audio.reader import read_file
from speechmill.corpus.store import Utterance
from speechmill.evaluation.synthesis.quality import predict_quality
from speechmill.evaluation.synthesis.roundtrip import kept_audio, kept_speaker
from speechmill.evaluation.synthesis.sound import score_sound

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clips(real_data):
    """Four of each of two readers."""
    files, readers = sorted(real_data.glob("librispeech/**/*.flac")), {}
    for row, file in enumerate(files):
        name, size = file.stem.split("-")[0], file.stat().st_size
        clip = Utterance(row, file.stem, "en", "", 1.0, name, file, 0, size, None)
        readers.setdefault(name, []).append(clip)
    return [found[:4] for found in readers.values() if len(found) >= 4][:2]


def test_quality_is_that_of_the_speechmos_package_and_falls_in_noise(clips):
    from speechmos import dnsmos

    speech = read_file(clips[0][0].audio_path, 16_000)
    speech = np.resize(speech, 9 * 16_000 + 160)  # The package's window.
    expected = dnsmos.run(speech, 16_000)["p808_mos"]
    assert predict_quality(speech, 16_000) == pytest.approx(expected, abs=0.01)
    noise = 0.03 * np.random.default_rng(0).standard_normal(len(speech))
    assert predict_quality(speech + noise, 16_000) < expected - 0.5


def test_likeness_is_to_the_voice_that_the_model_was_asked_for(clips, tmp_path):
    (said, *own), (other, *others) = clips
    soundfile.write(kept_audio(tmp_path, 0), 0.3 * read_file(said.audio_path, 24_000), 24_000)
    right = score_sound([said], own, tmp_path, None)["likeness"]
    assert right["spoken"] == pytest.approx(right["recorded"], abs=0.07) and right["spoken"] > 0.8
    kept_speaker(tmp_path, 0).write_text(other.speaker)
    assert score_sound([said], own + others, tmp_path, None)["likeness"]["spoken"] < 0.7
