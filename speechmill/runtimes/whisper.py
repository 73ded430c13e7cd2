"""Whisper in CTranslate2, in batches, with the features and limits that its export has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import ctranslate2
import numpy as np
from faster_whisper.feature_extractor import FeatureExtractor
from tokenizers import Tokenizer

from speechmill.base.files import read_json
from speechmill.evaluation.transcriber import Likelihood, words_of
from speechmill.runtimes.converted import Converted, threads

_CLIPS_AT_ONCE = 16  # Each takes the memory of 30 s, however short it is.
_FRAMES_PER_TOKEN, _SPARE_TOKENS = 2, 8  # The limit that ends a repetition loop.
_POSITIONS_PER_SECOND = 50


class CT2Whisper:
    def __init__(self, folder: Path, about: Converted, gpu: int | None) -> None:
        self._folder, self._about = folder, about
        on_gpu = gpu is not None and ctranslate2.get_cuda_device_count() > 0
        self._model = ctranslate2.models.Whisper(
            str(folder),
            device="cuda" if on_gpu else "cpu",
            device_index=gpu if on_gpu else 0,
            intra_threads=threads(),
        )
        self._extractor = FeatureExtractor(**read_json(folder / "preprocessor_config.json"))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True
        self._end = self._tokenizer.token_to_id("<|endoftext|>")
        self.sample_rate, self.window_s = about.sample_rate, about.window_s
        self.languages = list(about.languages or ())

    def transcribe(
        self, waveforms: Sequence[np.ndarray], languages: Sequence[str], beams: int = 1
    ) -> list[str]:
        self._about.names_of(languages, self._folder)
        return self.encode(waveforms).transcribe(languages, beams)

    def encode(self, waveforms: Sequence[np.ndarray]) -> "_Clips":
        mels, encoded = [*map(self._log_mel, waveforms)], []
        for part in _parts(len(mels)):
            window = self._extractor.nb_max_frames
            rows = [np.pad(mel, ((0, 0), (0, window - mel.shape[1])), "edge") for mel in mels[part]]
            encoded.append(self._encode(np.stack(rows, dtype=np.float32)))
        return _Clips(self, encoded, [mel.shape[1] for mel in mels])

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
class _Clips:
    model: CT2Whisper
    encoded: list[Any]  # One for each of `_parts`.
    frames: list[int]

    def transcribe(self, languages: Sequence[str], beams: int = 1) -> list[str]:
        model, texts = self.model, []
        prompts, room = model._prompts(languages), model._about.settings["max_tokens"]
        for part, encoded in zip(_parts(len(prompts)), self.encoded, strict=True):
            limits = [min(n // _FRAMES_PER_TOKEN + _SPARE_TOKENS, room) for n in self.frames[part]]
            # CTranslate2 keeps half of the length for a prompt.
            found = model._model.generate(
                encoded, prompts[part], beam_size=beams, max_length=2 * max(limits)
            )
            for result, limit in zip(found, limits, strict=True):
                ids = [number for number in result.sequences_ids[0][:limit] if number < model._end]
                texts.append(" ".join(model._tokenizer.decode(ids).split()))
        return texts

    def likelihoods(
        self, texts: Sequence[str], languages: Sequence[str], *, timed: bool = False
    ) -> list[Likelihood]:
        """CTranslate2 scores neither the end token nor the model's own choices, so both are 0."""
        model, found = self.model, [*map(Likelihood.impossible, texts)]
        prompts, room = model._prompts(languages), model._about.settings["max_tokens"]
        spelt = [
            [model._tokenizer.encode(f" {word}", add_special_tokens=False).ids for word in words]
            for words in map(str.split, texts)
        ]
        ids = [[number for word in words for number in word] for words in spelt]
        for part, encoded in zip(_parts(len(texts)), self.encoded, strict=True):
            # It takes one prompt for a batch, and no empty text.
            rows = [row if 0 < len(row) < room else [0] for row in ids[part]]
            for prompt in {*map(tuple, prompts[part])}:
                results = model._model.align(encoded, [*prompt[:-1]], rows, self.frames[part])
                for at, result in enumerate(results, part.start):
                    if prompts[at] == [*prompt] and len(ids[at]) < room:
                        found[at] = _likelihood(texts[at], spelt[at], result)
        return found

    def language_probabilities(self) -> list[dict[str, float]] | None:
        model = self.model
        if not model._about.settings["tells_language"]:
            return None
        names = model._about.languages or {}
        rows = [dict(row) for part in self.encoded for row in model._model.detect_language(part)]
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


def _parts(count: int) -> Iterator[slice]:
    return (slice(at, at + _CLIPS_AT_ONCE) for at in range(0, count, _CLIPS_AT_ONCE))
