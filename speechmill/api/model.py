"""`speechmill.load`, and the model that it returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import Any, overload

import numpy as np
import soxr

from speechmill.audio import silence
from speechmill.audio.reader import AudioError
from speechmill.base.errors import UserError
from speechmill.inference.blocks import read_blocks
from speechmill.modeling.opening import StoredModel, open_model
from speechmill.text.terms import Terms, checked_terms, read_terms

File = str | os.PathLike[str]
Audio = File | np.ndarray
_MOST_CHANNELS = 8


@dataclass(frozen=True)
class Speech:
    waveform: np.ndarray  # Mono float32.
    sample_rate: int

    def save(self, file: File) -> None:
        """As .wav, .flac or .ogg."""
        from speechmill.inference.speak import save_speech

        save_speech(self.waveform, self.sample_rate, Path(file))


class Model:
    """A loaded model, for speech recognition or for text to speech. `load` makes one."""

    def __init__(self, stored: StoredModel, device: str | None = None) -> None:
        self.folder, self.recipe, self._stored = stored.folder, stored.recipe, stored
        self._model: Any = stored.speaker(device) if stored.speaks else stored.recogniser(device)
        self.sample_rate: int = self._model.sample_rate
        self.languages = [*(stored.trained_languages or self._model.languages)]
        self.speakers: list[str] = [*getattr(self._model, "speakers", ())]

    def __repr__(self) -> str:
        return f"<speechmill.Model: {self.recipe}, from {self.folder}>"

    @overload
    def transcribe(  # type: ignore[overload-overlap]
        self,
        audio: Audio,
        language: str | None = None,
        *,
        sample_rate: int | None = None,
        beams: int = 1,
        terms: Iterable[str] | os.PathLike[str] = (),
        batch_seconds: float = 50,
    ) -> str: ...

    @overload
    def transcribe(
        self,
        audio: Iterable[Audio],
        language: str | Iterable[str | None] | None = None,
        *,
        sample_rate: int | None = None,
        beams: int = 1,
        terms: Iterable[str] | os.PathLike[str] = (),
        batch_seconds: float = 50,
    ) -> list[str]: ...

    def transcribe(
        self,
        audio: Audio | Iterable[Audio],
        language: str | Iterable[str | None] | None = None,
        *,
        sample_rate: int | None = None,
        beams: int = 1,
        terms: Iterable[str] | os.PathLike[str] = (),
        batch_seconds: float = 50,
    ) -> str | list[str]:
        """The text of a file or an array of any length, or a list with the text of each.

        `language` is one for all, or one for each; where it is None, it is detected.
        `sample_rate` is that of arrays, if it is not the model's. `terms` are names and phrases
        to favour, or the `Path` of a file of them.
        """
        if self._stored.speaks:
            raise UserError(f"{self.folder} is a text-to-speech model. Use `speak`.")
        for name, value in (("beams", beams), ("batch_seconds", batch_seconds)):
            if value < 1:
                raise UserError(f"{name} must be at least 1, not {value}.")
        is_one = _is_one_recording(audio)
        recordings: Any = [audio] if is_one else audio
        if language is None or isinstance(language, str):
            codes: Iterable[str | None] = repeat(self._code(language))
        else:
            recordings, codes = [*recordings], [*map(cache(self._code), language)]
            if len(codes) != len(recordings):
                raise UserError(
                    f"There are {len(recordings):,} recordings, and {len(codes):,} languages."
                )
        blocks = (self._blocks(one, sample_rate, at) for at, one in enumerate(recordings))
        model = replace(
            self._model.with_terms(_terms(terms)), beams=beams, batch_seconds=batch_seconds
        )
        texts = [found.text for found in model.stream(zip(blocks, codes, strict=False))]
        return texts[0] if is_one else texts

    def speak(
        self,
        text: str,
        language: str | None = None,
        *,
        voice: File | None = None,
        voice_text: str | None = None,
        speaker: str | None = None,
        speed: float = 1.0,
        pronunciations: Mapping[str, str] | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        seed: int = 0,
    ) -> Speech:
        """Says a text of any length, as one of `speakers`. A `speed` of 2 is twice as fast.

        `voice` is a few seconds of a voice to copy, and `voice_text` is what it says. `steps` and
        `guidance` default to those that the model was scored with.
        """
        from speechmill.evaluation.synthesis.prompts import sayable
        from speechmill.inference.speak import speak_in_parts

        if not self._stored.speaks:
            raise UserError(f"{self.folder} is a speech recognition model. Use `transcribe`.")
        if not sayable(text):
            raise UserError("text is empty: it has no letter or digit to say.")
        if bool(voice) != bool(voice_text := sayable(voice_text or "")):
            raise UserError("Give voice, a recording, together with voice_text, what it says.")
        if not (code := self._code(language)):
            if len(self.languages) != 1:
                raise UserError(f"Give a language. The model knows: {', '.join(self.languages)}.")
            code = self.languages[0]
        sampling = {"steps": steps, "guidance": guidance, "speaker": speaker, "speed": speed}
        file = Path(voice) if voice else None
        parts = speak_in_parts(
            self._model, self.folder, text, code, sampling, seed, file, voice_text, pronunciations
        )
        return Speech(np.concatenate([*parts]), self.sample_rate)

    def _code(self, label: str | None) -> str | None:
        if label is None or label in self.languages:
            return label
        return self._stored.language_code(label, "language")

    def _blocks(self, recording: Any, sample_rate: int | None, at: int) -> Iterator[silence.Audio]:
        if not isinstance(recording, str | os.PathLike):
            yield silence.Audio(0.0, self._waveform(recording, sample_rate, f"audio[{at}]"))
            return
        try:
            yield from read_blocks(Path(recording), self.sample_rate)
        except AudioError as error:
            raise UserError(str(error)) from None

    def _waveform(self, recording: Any, sample_rate: int | None, where: str) -> np.ndarray:
        samples = np.asarray(recording)
        is_pcm = samples.dtype in (np.int16, np.int32)
        has_channels = samples.ndim == 2 and 0 < min(samples.shape) <= _MOST_CHANNELS
        if not (is_pcm or samples.dtype.kind == "f") or not (samples.ndim == 1 or has_channels):
            raise UserError(
                f"{where} is {samples.dtype} of shape {samples.shape}. Give a path, or an array of "
                "one recording's float, int16 or int32 samples; several go in a list."
            )
        if not np.isfinite(samples).all():
            raise UserError(f"{where} has samples that are NaN or infinite.")
        mono = samples.mean(int(np.argmin(samples.shape))) if has_channels else samples
        mono = (mono / (np.iinfo(samples.dtype).max + 1) if is_pcm else mono).astype(np.float32)
        if sample_rate in (None, self.sample_rate):
            return mono
        if not 1000 <= sample_rate <= 768_000:
            raise UserError(f"sample_rate is in hertz, and cannot be {sample_rate}.")
        return soxr.resample(mono, sample_rate, self.sample_rate)


def _terms(given: Iterable[str] | os.PathLike[str]) -> Terms:
    if isinstance(given, os.PathLike):
        return read_terms(Path(given))
    listed = [*given]
    if isinstance(given, str) or not all(isinstance(term, str) for term in listed):
        raise UserError("terms should be a list of texts, or the pathlib.Path of a file of them.")
    return checked_terms(listed, "terms, number")


def _is_one_recording(audio: Any) -> bool:
    if isinstance(audio, str | os.PathLike | bytes | Mapping) or not isinstance(audio, Iterable):
        return True
    # An array, or a table's column, may hold paths.
    return hasattr(audio, "__array__") and np.asarray(audio).dtype.kind not in "OUS"


def load(
    model: File,
    *,
    url: File | None = None,
    version: str | None = None,
    form: str | None = None,
    device: str | None = None,
    recipe: str | None = None,
) -> Model:
    """Opens the folder of an export, a release or a converted model; an entry; or a hub id.

    With `url`, a folder or s3://bucket/prefix, `model` is the name of a release there: the live one
    or `version`, as its export or as the converted `form`. `device` is PyTorch's name for one; by
    default it is the GPU, if there is one.
    """
    if url is not None:
        model = _fetch_release(os.fspath(model), os.fspath(url), version, form)
    elif version is not None or form is not None:
        raise UserError("version and form choose among the releases at url, so give that too.")
    return Model(open_model(os.fspath(model), recipe), device)


def _fetch_release(name: str, url: str, version: str | None, form: str | None) -> Path:
    from speechmill.base.settings import parse_settings
    from speechmill.params.publishing import PublishSettings
    from speechmill.release.pull import EXPORT, cached_release
    from speechmill.release.store import open_store

    store = open_store(parse_settings(PublishSettings, {"url": url}, file="url").url, Path())
    return cached_release(store, name, version, form or EXPORT)
