"""Joined clips and timestamps, read back as stock transformers reads them."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from speechmill.audio.reader import read_file
from speechmill.corpus.store import Utterance
from speechmill.params.entry import resolve_entry
from speechmill.recipe import Example, load_recipe, recipe_class

RATE = 16_000
SHAPE = {"mel_bins": 16, "layers": 1, "width": 16, "heads": 2, "feed_forward": 16}


def opened(folder, pretrained=None, **model):
    entry = {"recipe": "whisper", "pretrained": pretrained, "model": SHAPE | model}
    settings = resolve_entry(entry, None, "models.whisper")
    texts = {"en": ["clip 0123456789"], "de": ["clip"]}
    recipe_class("whisper").write_tokenizer(settings, texts, folder)
    return load_recipe(settings, folder)


def example(text, audio, language="en", breaks=()):
    utterance = Utterance(0, text, language, text, len(audio) / RATE, None, Path(), 0, 0, None)
    return Example(utterance, audio, breaks)


def numbered(number, seconds, language="en"):
    """Every sample holds the clip's number."""
    return example(f"clip {number}", np.full(int(seconds * RATE), number, np.float32), language)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    return opened(folder, join_share=1), AutoProcessor.from_pretrained(folder).tokenizer


def windows(recipe, examples, seed, share=0.5):
    rng = np.random.default_rng(seed)
    return recipe._layout.windows(examples, rng, join=True, timestamp_share=share)


def test_each_clip_is_written_once_at_the_times_where_it_sounds(small):
    (recipe, stock), kinds = small, set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        languages = ["en" if number % 4 else "de" for number in range(1, 13)]
        clips = [numbered(n, rng.uniform(0.3, 12), code) for n, code in enumerate(languages, 1)]
        written = []
        for window in windows(recipe, clips, seed):
            prompt = stock.decode(window.prompt, skip_special_tokens=False)
            numbers = [*map(int, re.findall(r"clip (\d+)", stock.decode(window.target)))]
            written += numbers
            assert len(window.audio) <= 30 * RATE
            assert all(f"<|{languages[number - 1]}|>" in prompt for number in numbers)
            assert not {*map(int, re.findall(r"clip (\d+)", prompt))} & {*window.audio[::800]}
            if "<|notimestamps|>" in prompt:
                assert [*dict.fromkeys(window.audio[window.audio > 0][::800])] == numbers
                kinds.add("plain")
                continue
            segments = stock.decode(window.target, output_offsets=True)["offsets"]
            for number, segment in zip(numbers, segments, strict=True):
                start_s, end_s = segment["timestamp"]
                assert end_s - start_s == pytest.approx(
                    len(clips[number - 1].audio) / RATE, abs=0.021
                )
                inside = window.audio[int((start_s + 0.011) * RATE) : int((end_s - 0.011) * RATE)]
                assert (inside == number).all()
            # Only speech that the window cuts off has a start and no text.
            is_cut = len(window.audio) / RATE > end_s + 0.02
            assert is_cut == (window.target[-2] > stock.all_special_ids[-1])
            assert not is_cut or len(window.audio) == 30 * RATE
            kinds |= {"cut" if is_cut else "whole", "<|startofprev|>" in prompt}
        assert sorted(written) == [*range(1, 13)]
    assert kinds == {"plain", "cut", "whole", True, False}


def test_a_batch_takes_few_windows_in_training_and_one_for_each_clip_on_dev(small):
    recipe, clips = small[0], [numbered(n, 4) for n in range(14)]
    first, again = (recipe.collate_for_training(clips, np.random.default_rng(1)) for _ in "12")
    assert len(first.tensors["mel"]) == 2
    assert all(tensor.equal(again.tensors[name]) for name, tensor in first.tensors.items())
    assert recipe.build()(**first.tensors)["text"].isfinite()
    assert len(recipe.collate(clips, np.random.default_rng()).tensors["mel"]) == 14


@pytest.mark.parametrize("letters", [100, 215, 438, 442])
def test_no_window_is_longer_than_the_decoder_takes(small, letters):
    clips = [example("x" * letters, np.ones(9 * RATE, np.float32)) for _ in range(7)]
    for seed in range(10):
        found = windows(small[0], clips, seed, share=1)
        assert max(len(window.prompt) + len(window.target) for window in found) <= 448
        assert sum(small[1].decode(window.target).count("x") for window in found) == 7 * letters


def test_a_long_clips_segments_get_their_own_times(small):
    clip = example("clip 1 clip 2", np.ones(20 * RATE, np.float32), breaks=((2, 0.25),))
    target = windows(small[0], [clip], 0, share=1)[0].target
    text = small[1].decode(target, decode_with_timestamps=True)
    assert text.startswith("<|0.00|> clip 1<|5.00|><|5.00|> clip 2<|20.00|>")


@pytest.mark.slow
def test_the_released_model_finds_where_a_long_clips_sentences_start(real_data, tmp_path):
    with (real_data / "librispeech/transcripts.tsv").open() as file:
        rows = [*csv.DictReader(file, delimiter="\t")]
    clips = [(read_file(real_data / "librispeech" / row["path"], RATE), row) for row in rows]
    clips = [(audio, row) for audio, row in clips if 3 < len(audio) / RATE < 7][:4]
    texts = [f"{row['text'].capitalize()}." for _, row in clips]
    long = example(" ".join(texts), np.concatenate([audio for audio, _ in clips]))
    recipe = opened(tmp_path, "openai/whisper-tiny")
    with torch.no_grad():
        (breaks,) = recipe.segment(recipe.build().eval(), [long])
    assert [word for word, _ in breaks] == np.cumsum([len(t.split()) for t in texts])[:-1].tolist()
    joins_s = np.cumsum([len(audio) for audio, _ in clips])[:-1] / RATE
    found_s = [share * long.utterance.duration_s for _, share in breaks]
    assert found_s == pytest.approx(joins_s, abs=0.7)  # Each clip has silence at both ends.
