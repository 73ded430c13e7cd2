"""Speaks with the four graphs of a `diffusion` model, whether PyTorch or ONNX Runtime runs them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from tokenizers import Tokenizer

from speechmill.base.errors import UserError
from speechmill.corpus.speakers import Speakers
from speechmill.evaluation.speaker import Sampling, TooLong, Voice
from speechmill.runtimes.converted import Converted, open_session
from speechmill.text.front_end import FrontEnd
from speechmill.text.tokenizers import load_tokenizer

# Each graph's outputs.
GRAPHS = {
    "text": ("symbol_states", "lengths"),
    "frames": ("states", "outline", "pitch"),
    "flow": ("told", "free"),
    "vocoder": ("waveform",),
}
_WITHHELD = -1.0  # The guidance that leaves only the velocity without the text.

Run = Callable[[str, dict[str, np.ndarray]], Sequence[np.ndarray]]
Noise = Callable[[tuple[int, int]], np.ndarray]


@dataclass(frozen=True)
class VoiceShape:
    """What a caller of the graphs must know."""

    sample_rate: int
    hop: int
    bins: int
    languages: list[str]  # By number.
    max_symbols: int
    max_seconds: float
    typical_symbols: int
    steps: int
    guidance: float
    temperature: float
    reads_tokens: bool  # Those of a pretrained text encoder, beside the symbols.


def torch_noise(shape: tuple[int, int]) -> np.ndarray:
    """From PyTorch's generator, so that a seed gives a converted model its export's speech."""
    import torch

    return torch.randn(shape).numpy()


@dataclass(frozen=True)
class FlowVoice:
    run: Run
    shape: VoiceShape
    front_end: FrontEnd
    known: Speakers
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, folder: Path, run: Run, shape: VoiceShape) -> Self:
        tokenizer = load_tokenizer(folder) if shape.reads_tokens else None
        return cls(run, shape, FrontEnd.load(folder), Speakers.load(folder), tokenizer)

    @property
    def sample_rate(self) -> int:
        return self.shape.sample_rate

    @property
    def languages(self) -> list[str]:
        return self.shape.languages

    @property
    def speakers(self) -> list[str]:
        return self.known.names

    @property
    def default_speakers(self) -> dict[str, str]:
        return self.known.defaults

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.shape.steps, self.shape.guidance)

    def speak(
        self, text: str, language: str, sampling: Sampling, voice: Voice | None = None
    ) -> np.ndarray:
        if voice:
            raise UserError(
                "--voice: a diffusion model cannot copy a voice; an omnivoice one can. "
                "--speaker picks a voice that this one has learnt."
            )
        if text:
            symbols = self.front_end.encode(text, language)
            if not any(self.front_end.is_sound[symbol] for symbol in symbols):
                return np.zeros(self.shape.hop, np.float32)  # It has learnt none of these sounds.
        else:  # Random symbols set the rhythm and the pitch, and the flow is not shown them.
            draws = torch_noise((self.shape.typical_symbols, len(self.front_end.symbols)))
            symbols, sampling = draws.argmax(1).tolist(), replace(sampling, guidance=_WITHHELD)
        return self.say(self.inputs(symbols, text, language, sampling.speaker), sampling)

    def inputs(
        self, symbols: Sequence[int], text: str, language: str, speaker: str | None
    ) -> dict[str, np.ndarray]:
        """For the `text` graph."""
        inputs = {
            "symbols": np.array(symbols, np.int64),
            "language": np.array([self.languages.index(language)]),
            "speaker": np.array([self.known.choose(speaker, language)]),
        }
        if self.tokenizer:
            inputs["tokens"] = np.array(self.tokenizer.encode(text).ids)
        if (count := max(map(len, inputs.values()))) > self.shape.max_symbols:
            raise TooLong(
                f"The text is too long: {count:,} symbols, where model.max_text_tokens was "
                f"{self.shape.max_symbols:,}. Say it a sentence at a time."
            )
        return inputs

    def say(
        self, inputs: dict[str, np.ndarray], sampling: Sampling, noise: Noise = torch_noise
    ) -> np.ndarray:
        shape, speaker = self.shape, {"speaker": inputs["speaker"]}
        symbol_states, lengths = self.run("text", inputs)
        lengths = np.nan_to_num(lengths.astype(np.float64), nan=1)
        if (seconds := lengths.sum() * shape.hop / shape.sample_rate) > shape.max_seconds:
            raise TooLong(
                f"The text is too long: about {math.ceil(seconds):,} s of speech, where "
                f"model.max_seconds was {shape.max_seconds:g}. Say it a sentence at a time."
            )
        ends = (lengths.cumsum() / sampling.speed + 0.5).clip(min=1)
        durations = np.diff(ends.astype(np.int64), prepend=0)
        owners = np.arange(len(durations)).repeat(durations)
        timed = {"symbol_states": symbol_states, "durations": durations, "owners": owners}
        given = dict(zip(GRAPHS["frames"], self.run("frames", timed | speaker), strict=True))
        mel = shape.temperature * noise((len(owners), shape.bins))
        for step in range(sampling.steps):  # Euler's method.
            time = np.array([step / sampling.steps], np.float32)
            told, free = self.run("flow", {"mel": mel, "time": time, **given, **speaker})
            mel = mel + (told + sampling.guidance * (told - free)) / sampling.steps
        source = {"pitch": given["pitch"], "noise": noise((len(owners), shape.hop))}
        return self.run("vocoder", {"mel": mel} | source)[0]


def open_onnx_voice(folder: Path, about: Converted, gpu: int | None) -> FlowVoice:
    sessions = {name: open_session(folder / f"{name}.onnx", gpu) for name in GRAPHS}

    def run(name: str, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        return [*sessions[name].run(None, inputs)]

    return FlowVoice.open(folder, run, VoiceShape(**about.settings))
