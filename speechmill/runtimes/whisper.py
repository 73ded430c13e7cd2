"""Whisper in CTranslate2, in batches, with the features and limits that its export has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ctranslate2
import numpy as np
from faster_whisper.feature_extractor import FeatureExtractor
from tokenizers import Tokenizer

from speechmill.base.files import read_json
from speechmill.evaluation.transcriber import (
    EncodedClips,
    EncodingTranscriber,
    Likelihood,
    words_of,
)
from speechmill.runtimes.converted import Converted, threads
from speechmill.text.units import with_spaces

_CLIPS_AT_ONCE = 16  # Each takes the memory of its whole window.
_FRAMES_PER_TOKEN, _SPARE_TOKENS = 2, 8  # The limit that ends a repetition loop.
_FRAMES_PER_SECOND, _POSITIONS_PER_SECOND = 100, 50


class CT2Whisper(EncodingTranscriber):
    pads_to_window = True

    def __init__(self, folder: Path, about: Converted, gpu: int | None) -> None:
        self._folder, self._about = folder, about
        self._model = ctranslate2.models.Whisper(
            str(folder),
            device="cpu" if gpu is None else "cuda",
            device_index=gpu or 0,
            intra_threads=threads(),
        )
        self._extractor = FeatureExtractor(**read_json(folder / "preprocessor_config.json"))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True
        self._end = self._tokenizer.token_to_id("<|endoftext|>")
        self.sample_rate, self.window_s = about.sample_rate, about.window_s
        self.languages = list(about.languages or ())

    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        mels, parts = [*map(self._log_mel, waveforms)], []
        frames = [mel.shape[1] for mel in mels]
        for window, places in _by_window([*map(self._window, frames)]):
            rows = [np.pad(mels[at], ((0, 0), (0, window - frames[at])), "edge") for at in places]
            parts.append((places, self._encode(np.stack(rows, dtype=np.float32))))
        return _Clips(self, parts, frames)

    def _window(self, frames: int) -> int:
        """A short one ends in 0.5 to 1.5 s of silence, as in training with `window: batch`. It
        depends on the clip alone, so that a transcript does not depend on the batch."""
        whole = int(self._extractor.nb_max_frames)
        if not self._about.settings.get("short_window"):
            return whole
        return min(math.ceil(frames / _FRAMES_PER_SECOND + 0.5) * _FRAMES_PER_SECOND, whole)

    def _encode(self, features: np.ndarray) -> Any:
        view = ctranslate2.StorageView.from_array
        if self._model.device != "cpu":
            return self._model.encode(view(features))
        # On a CPU a batch gains nothing here, and its attention scores are slow to allocate.
        states = [self._model.encode(view(clip[None])) for clip in features]
        return view(np.concatenate([*map(np.asarray, states)]))

    def _log_mel(self, waveform: np.ndarray) -> np.ndarray:
        """[mels, frames], as far as the first frame of pure silence. All later ones equal it."""
        hop, most = self._extractor.hop_length, self._extractor.n_samples
        samples = min((len(waveform) // hop + 4) * hop, most)
        return self._extractor(np.pad(waveform, (0, samples))[:samples], padding=0)

    def _prompts(self, languages: Sequence[str]) -> list[list[int]]:
        prompts = []
        for name in self._about.names_of(languages, self._folder):
            asked = [name, "transcribe"] if self._model.is_multilingual else []
            words = ["startoftranscript", *asked, "notimestamps"]
            # Not `encode`, which spells special tokens out, as a transcript needs.
            prompts.append([cast(int, self._tokenizer.token_to_id(f"<|{w}|>")) for w in words])
        return prompts


@dataclass(frozen=True)
class _Clips(EncodedClips):
    model: CT2Whisper
    parts: list[tuple[list[int], Any]]  # Some clips' places, and their encoder states.
    frames: list[int]

    def transcribe(self, languages: Sequence[str], beams: int = 1) -> list[str]:
        model, texts = self.model, [""] * len(self.frames)
        prompts, room = model._prompts(languages), model._about.settings["max_tokens"]
        limits = [min(n // _FRAMES_PER_TOKEN + _SPARE_TOKENS, room) for n in self.frames]
        for places, encoded in self.parts:
            # CTranslate2 keeps half of the length for a prompt.
            length, asked = 2 * max(limits[at] for at in places), [prompts[at] for at in places]
            found = model._model.generate(encoded, asked, beam_size=beams, max_length=length)
            for at, result in zip(places, found, strict=True):
                ids = [n for n in result.sequences_ids[0][: limits[at]] if n < model._end]
                texts[at] = " ".join(model._tokenizer.decode(ids).split())
        return texts

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        """CTranslate2 scores neither the end token nor the model's own choices, so both are 0."""
        model, found = self.model, [*map(Likelihood.impossible, texts)]
        prompts, room = model._prompts(languages), model._about.settings["max_tokens"]
        spelt = [
            [model._tokenizer.encode(word, add_special_tokens=False).ids for word in words]
            for words in map(with_spaces, texts)
        ]
        ids = [[number for word in words for number in word] for words in spelt]
        for places, encoded in self.parts:
            # It takes one prompt for a batch, and no empty text.
            rows = [ids[at] if 0 < len(ids[at]) < room else [0] for at in places]
            frames = [self.frames[at] for at in places]
            for prompt in {tuple(prompts[at]) for at in places}:
                results = model._model.align(encoded, [*prompt[:-1]], rows, frames)
                for at, result in zip(places, results, strict=True):
                    if prompts[at] == [*prompt] and len(ids[at]) < room:
                        found[at] = _likelihood(texts[at], spelt[at], result)
        return found

    def language_probabilities(self) -> list[dict[str, float]] | None:
        model = self.model
        if not model._about.settings["tells_language"]:
            return None
        names = model._about.languages or {}
        found = {
            at: dict(row)
            for places, encoded in self.parts
            for at, row in zip(places, model._model.detect_language(encoded), strict=True)
        }
        rows = (found[at] for at in range(len(found)))
        return [{code: row[f"<|{name}|>"] for code, name in names.items()} for row in rows]


def _likelihood(text: str, words: Sequence[Sequence[int]], aligned: Any) -> Likelihood:
    owners = [place for place, word in enumerate(words) for _ in word]
    if not owners:
        return Likelihood(0.0, 0.0, [])
    taken = np.log(np.maximum(aligned.text_token_probs, 1e-30))
    steps, positions = np.array(aligned.alignments).T
    firsts = np.searchsorted(steps, np.arange(len(owners) + 1)).clip(max=len(steps) - 1)
    edges = positions[firsts] / _POSITIONS_PER_SECOND
    spans_s = np.column_stack([edges[:-1], edges[1:]])
    timed = words_of(text, owners, taken, np.zeros_like(taken), spans_s)
    return Likelihood(float(taken.sum()), 0.0, timed, taken.tolist())


def _by_window(windows: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Each window, with the places of a few clips that have it."""
    for window in sorted({*windows}):
        places = [at for at, own in enumerate(windows) if own == window]
        for first in range(0, len(places), _CLIPS_AT_ONCE):
            yield window, places[first : first + _CLIPS_AT_ONCE]
