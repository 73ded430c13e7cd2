import shutil

import numpy as np
import pytest
import soundfile

from speechmill.audio import augment
from speechmill.base.errors import UserError

RATE = 16_000


def tone(hz, seconds=1.0, rate=RATE):
    return (0.1 * np.sin(2 * np.pi * hz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def decibels(samples):
    return 10 * np.log10(np.mean(np.square(samples, dtype=float)))


def test_a_slower_clip_is_longer_and_lower():
    slowed = augment.change_speed(tone(1000), 0.8, RATE)
    assert (len(slowed), pitch(slowed)) == (20_000, 800)


@pytest.mark.parametrize("snr_db", [-5, 5, 20])
def test_noise_is_added_at_the_asked_ratio(snr_db):
    speech, noise = tone(300), np.random.default_rng(0).standard_normal(RATE, np.float32)
    added = augment.add_noise(speech, noise, snr_db) - speech
    assert decibels(speech) - decibels(added) == pytest.approx(snr_db, abs=1e-3)


def test_varied_noise_keeps_its_length_and_spans_an_octave_of_pitch_and_15_db_each_way():
    varied = [augment.vary_noise(tone(1000), RATE, np.random.default_rng(s)) for s in range(200)]
    assert {len(noise) for noise in varied} == {RATE}
    pitches = [pitch(noise) for noise in varied]
    assert 499 <= min(pitches) < 550 and 1800 < max(pitches) <= 2001
    gains = [decibels(noise) - decibels(tone(1000)) for noise in varied]
    assert -15.1 < min(gains) < -10 and 10 < max(gains) < 15.1


def test_echoes_follow_the_sound_and_fall_by_60_db_in_the_reverberation_time():
    click = np.zeros(RATE, np.float32)
    click[1000] = 1
    heard = augment.reverberate(click, 0.5, RATE, np.random.default_rng(0))
    assert len(heard) == RATE and np.abs(heard).argmax() == 1000
    assert np.abs(heard[:1000]).max() < 1e-6
    assert decibels(heard[1100:2100]) - decibels(heard[5100:6100]) == pytest.approx(30, abs=1)
    assert decibels(heard) == pytest.approx(decibels(click), abs=1e-3)


@pytest.mark.parametrize(("hz", "passes"), [(100, False), (400, True), (3000, True), (5000, False)])
def test_the_telephone_band_keeps_300_to_3400_hz(hz, passes):
    lost = decibels(tone(hz)) - decibels(augment.telephone_band(tone(hz), RATE))
    assert lost < 0.1 if passes else lost > 25


def test_gain_stops_at_full_scale():
    assert augment.amplify(tone(1000), -20).max() == pytest.approx(0.01)
    assert augment.amplify(tone(1000), 40).max() == pytest.approx(1)


@pytest.mark.parametrize("clip", [np.zeros(800, np.float32), tone(300, 0.01)])
def test_silence_and_very_short_clips_stay_finite_and_float32(clip):
    results = [
        augment.reverberate(clip, 0.8, RATE, np.random.default_rng(0)),
        augment.add_noise(clip, np.zeros_like(clip), 5),
        augment.vary_noise(clip, RATE, np.random.default_rng(0)),
        augment.telephone_band(clip, RATE),
        augment.amplify(clip, 6),
    ]
    for result in results:
        assert (result.shape, result.dtype) == (clip.shape, np.float32)
        assert np.isfinite(result).all()


@pytest.mark.parametrize("seconds", [0.5, 2, 5])
def test_noise_is_resampled_and_cut_or_repeated_and_silent_files_are_passed_over(tmp_path, seconds):
    (tmp_path / "street").mkdir()
    soundfile.write(tmp_path / "street/hum.FLAC", tone(500, 2, 44_100), 44_100)
    soundfile.write(tmp_path / "nothing.wav", np.zeros(RATE), RATE)
    (tmp_path / "README.txt").write_text("Not audio.")
    folder = augment.NoiseFolder(tmp_path, RATE, "noise")
    for seed in range(5):
        noise = folder.draw(int(seconds * RATE), np.random.default_rng(seed))
        assert (len(noise), pitch(noise)) == (seconds * RATE, 500)


def test_a_noise_folder_is_known_by_its_content_and_not_its_place(tmp_path):
    (first := tmp_path / "first").mkdir()
    soundfile.write(first / "a.wav", tone(500), RATE)
    second = shutil.copytree(first, tmp_path / "second")
    assert augment.fingerprint_noise(first, "") == augment.fingerprint_noise(second, "")
    soundfile.write(second / "a.wav", tone(501), RATE)
    assert augment.fingerprint_noise(first, "") != augment.fingerprint_noise(second, "")


def test_an_unusable_noise_folder_is_named(tmp_path):
    with pytest.raises(UserError, match=r"the key: .*gone is not a folder"):
        augment.fingerprint_noise(tmp_path / "gone", "the key")
    with pytest.raises(UserError, match="holds no recordings"):
        augment.fingerprint_noise(tmp_path, "the key")
    (tmp_path / "page.wav").write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r"page\.wav: .* Replace or remove"):
        augment.fingerprint_noise(tmp_path, "the key")
