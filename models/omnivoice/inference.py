"""Speaks with the package's own unmasking, and opens an export or the released model."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from speechmill.base.files import read_json
from speechmill.base.progress import note
from speechmill.modeling.pretrained import fetch_pretrained, read_pretrained
from speechmill.modeling.weights import load_weights
from speechmill.synthesis import Sampling, TextCoverage, TooLong, Voice
from speechmill.text.languages import Languages

from .codec import Codec, HiggsCodec, codec_in
from .options import Options
from .pace import Pace
from .sequences import LANGUAGE_IDS, Prefix, language_id
from .upstream import (
    LANG_IDS,
    GenerationTask,
    OmniVoice,
    OmniVoiceGenerationConfig,
    RuleDurationEstimator,
)
from .voices import Voices, voiced_frames

LIMITS = "limits.json"
_RELEASED_CODEC = "eustlb/higgs-audio-v2-tokenizer"
_FIRST_LANGUAGE_IDS = {"or": "ory", "ar": "arb"}  # Of an export that records none.
_LONGEST_VOICE_S = 20  # Upstream warns that cloning gets worse beyond it.


@dataclass(frozen=True)
class OmniSpeaker:
    model: Any
    codec: Codec
    pace: Pace | None  # Without one, the package's estimate.
    languages: Collection[str]
    max_seconds: float
    sample_rate: int
    language_ids: Mapping[str, str] = field(default_factory=LANGUAGE_IDS.copy)
    voices: Voices | None = None  # Without them, it goes on from a prompt as upstream does.
    sampling: Sampling = field(default_factory=Sampling)
    spread_text: bool = False

    @property
    def speakers(self) -> list[str]:
        return [*filter(None, self.voices.clips)] if self.voices else []

    def speak(
        self, text: str, language: str, sampling: Sampling, voice: Voice | None = None
    ) -> np.ndarray:
        heard = None
        if self.voices:
            frames = (
                voiced_frames(self.codec, voice.waveform, self.voices.frames, self.model.device)
                if voice
                else self.voices.of(sampling.speaker)
            )
            heard, voice = torch.from_numpy(frames).T, None
        elif voice:
            if (seconds := len(voice.waveform) / self.sample_rate) > _LONGEST_VOICE_S:
                raise TooLong(
                    f"--voice is too long: {seconds:.1f} s. Cut it to 3 to 10 s, and at most "
                    f"{_LONGEST_VOICE_S}."
                )
            heard = self.codec.encode(voice.waveform, self.model.device).T
        seconds = self._seconds(text, language, voice) / sampling.speed
        if seconds > self.max_seconds:
            raise TooLong(
                f"The text is too long: about {math.ceil(seconds):,} s of speech, where "
                f"model.max_seconds was {self.max_seconds:g}. Say it a sentence at a time."
            )
        task = GenerationTask(
            batch_size=1,
            texts=[_as_plain_text(text)],
            target_lens=[max(round(seconds * self.codec.shape.frame_rate), 1)],
            langs=[self.language_ids.get(language, language)],
            instructs=[None],
            ref_texts=[voice and _as_plain_text(voice.transcript)],
            ref_audio_tokens=[heard],
            ref_rms=[None],
        )
        # Only the released model has learnt the token that asks it to clean a noisy voice.
        config = OmniVoiceGenerationConfig(sampling.steps, sampling.guidance, denoise=not self.pace)
        # `generate` would need Higgs, and turns even silence up to half of full scale.
        place = partial(self._place_text, frames=task.target_lens[0])
        with self.model.register_forward_pre_hook(place, with_kwargs=True):
            (tokens,) = self.model._generate_iterative(task, config)
        return self.codec.decode(tokens.T)

    def _place_text(self, model: Any, _: Any, inputs: dict[str, Any], frames: int) -> None:
        """The package passes no positions. Its second row is for guidance, and has no text."""
        if self.spread_text:
            ids = inputs["input_ids"][0, 0].cpu().numpy()
            spread = Prefix(model.text_tokenizer.backend_tokenizer).spread(ids, frames)
            positions = np.stack([spread, np.arange(len(ids))])
            inputs["position_ids"] = torch.from_numpy(positions).to(model.device)

    def _seconds(self, text: str, language: str, voice: Voice | None) -> float:
        said, seconds = (
            (voice.transcript, len(voice.waveform) / self.sample_rate) if voice else (None, 0.0)
        )
        if not self.pace:
            rate = self.codec.shape.frame_rate
            return (
                self.model._estimate_target_tokens(text, said, int(seconds * rate) or None) / rate
            )
        slowness = seconds / self.pace.seconds(said, language) if said else 1.0
        if not 0.5 <= slowness <= 2:
            note(
                f"warning: --voice lasts {slowness:.1f} times as long as --voice-text usually "
                "would, and the speech will too. Check that the text is what the recording says."
            )
        return slowness * self.pace.seconds(text, language)


def _as_plain_text(text: str) -> str:
    """The package would take a control token that is spelt out for the real one."""
    return text.replace("<|", "< |")


def attach_tokenizer(model: Any, folder: Path) -> Any:
    model.text_tokenizer = read_pretrained(AutoTokenizer, folder)
    model.duration_estimator = RuleDurationEstimator()
    return model


def open_export(folder: Path, device: torch.device) -> OmniSpeaker:
    model = load_weights(OmniVoice, folder, train=True, attn_implementation="sdpa")
    codebooks = model.config.num_audio_codebook
    codec = codec_in(folder, codebooks) or HiggsCodec(
        fetch_pretrained(_RELEASED_CODEC, where="the model's codec"), codebooks
    )
    if (folder / LIMITS).exists():
        languages = TextCoverage.load(folder).languages
        limits = read_json(folder / LIMITS, format_version=1)
        max_seconds, ids = limits["max_seconds"], limits.get("language_ids", _FIRST_LANGUAGE_IDS)
        sampling, spread = Sampling(**limits.get("sampling", {})), limits.get("spread_text", False)
    else:
        languages = [known.code for known in Languages() if language_id(known.code) in LANG_IDS]
        max_seconds, ids, sampling = Options().max_seconds, LANGUAGE_IDS, Sampling()
        spread = False
    model = attach_tokenizer(model, folder).to(device).eval()
    pace, voices, rate = Pace.load(folder), Voices.load(folder), codec.shape.sample_rate
    return OmniSpeaker(
        model, codec, pace, languages, max_seconds, rate, ids, voices, sampling, spread
    )
