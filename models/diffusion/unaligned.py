"""The model without `model.aligned`, which finds its place in the text by attention alone.

It cannot learn sentences from an hour of speech. Older exports and pinned presets have it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.features import length_mask
from speechmill.audio.spectrogram import at_full_scale
from speechmill.base.errors import UserError
from speechmill.recipe import Batch, Example
from speechmill.synthesis import Sampling, TextCoverage, TooLong, Voice
from speechmill.text.tokenizers import load_tokenizer

from .examples import stack
from .layers import Attention, Places, PretrainedEncoder, feed_forward, normed, sinusoid_angles
from .options import Options
from .sound import Sound
from .vocos import Vocos

_NEIGHBOURS = 7


class Text(NamedTuple):
    states: Tensor  # [batch, tokens, width]
    lengths: Tensor


class TextLayer(nn.Module):
    def __init__(self, options: Options, dropout: float) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(options), feed_forward(options)
        self.dropout = nn.Dropout(dropout)

    def forward(self, text: Tensor, places: Places) -> Tensor:
        states, at = normed(text), places.absolute
        text = text + self.dropout(self.attention(states, at, states, at, places.mask))
        return text + self.dropout(self.feed_forward(normed(text)))


class FlowLayer(nn.Module):
    """With adaptive layer norm: `modulation` [batch, 6 x width] shifts, scales and gates."""

    def __init__(self, options: Options, dropout: float) -> None:
        super().__init__()
        self.attention, self.reading = Attention(options), Attention(options)
        self.feed_forward, self.dropout = feed_forward(options), nn.Dropout(dropout)
        self.modulation = nn.Parameter(torch.zeros(6 * options.width))

    def forward(
        self, frames: Tensor, places: Places, text: Tensor, read: Places, modulation: Tensor
    ) -> Tensor:
        parts = (modulation + self.modulation)[:, None].chunk(6, dim=-1)
        states, at = normed(frames, *parts[:2]), places.absolute
        frames = frames + parts[2] * self.dropout(
            self.attention(states, at, states, at, places.mask)
        )
        found = self.reading(normed(frames), places.relative, text, read.relative, read.mask)
        frames = frames + self.dropout(found)
        return frames + parts[5] * self.dropout(self.feed_forward(normed(frames, *parts[3:5])))


class TextEncoder(nn.Module):
    """The built-in one. Its tokens are characters, or the bytes of one that training never saw."""

    def __init__(self, options: Options, vocabulary: int, dropout: float) -> None:
        super().__init__()
        self.width, self.head_width = options.width, options.width // options.heads
        self.embedding = nn.Embedding(vocabulary, options.width)
        self.layers = nn.ModuleList(TextLayer(options, dropout) for _ in range(options.text_layers))

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        places, text = Places.of(lengths, tokens.shape[1], self.head_width), self.embedding(tokens)
        for layer in self.layers:
            text = layer(text, places)
        return text


class UnalignedFlow(nn.Module):
    def __init__(
        self,
        options: Options,
        encoder: TextEncoder | PretrainedEncoder,
        *,
        bins: int,
        languages: int,
        dropout: float,
    ) -> None:
        super().__init__()
        width, self.head_width = options.width, options.width // options.heads
        self.encoder = encoder
        self.text_in = nn.Linear(encoder.width, width)
        self.language = nn.Embedding(languages, width)
        self.no_text = nn.Parameter(torch.randn(width))
        self.duration = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))
        self.time = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
        self.gist = nn.Linear(width, width)
        self.modulation = nn.Linear(width, 8 * width)
        self.mel_in = nn.Linear(bins, width)
        self.neighbours = nn.Conv1d(width, width, _NEIGHBOURS, padding="same", groups=width)
        self.layers = nn.ModuleList(FlowLayer(options, dropout) for _ in range(options.layers))
        self.mel_out = nn.Linear(width, bins)
        nn.init.normal_(self.language.weight, std=0.1)

    def read(self, tokens: Tensor, lengths: Tensor, languages: Tensor) -> Text:
        states = self.text_in(normed(self.encoder(tokens, lengths)))
        return Text(normed(states + self.language(languages)[:, None]), lengths)

    def withhold(self, text: Text, which: Tensor) -> Text:
        states = torch.where(which[:, None, None], self.no_text, text.states)
        return Text(states, text.lengths.masked_fill(which, 1))

    def log_frames(self, text: Text) -> Tensor:
        """[batch]. A text's duration is the sum of its tokens', so it grows with longer ones."""
        each = self.duration(text.states)[..., 0].float()
        return each.masked_fill(~length_mask(text.lengths, each.shape[1]), -torch.inf).logsumexp(1)

    def velocity(self, mel: Tensor, frames: Tensor, time: Tensor, text: Text) -> Tensor:
        """`mel` is [batch, frames, bins] at `time`, which runs from 0 for noise to 1 for speech."""
        places = Places.of(frames, mel.shape[1], self.head_width)
        read = Places.of(text.lengths, text.states.shape[1], self.head_width)
        gist = (text.states * read.mask[:, 0, 0, :, None]).sum(1) / text.lengths[:, None]
        width = gist.shape[1]
        angles = sinusoid_angles(100 * time, width // 2)
        condition = self.time(torch.cat([angles.sin(), angles.cos()], -1)) + self.gist(gist)
        modulation, last = self.modulation(F.silu(condition)).split([6 * width, 2 * width], -1)
        states = self.mel_in(mel) * places.mask[:, 0, 0, :, None]
        states = states + F.gelu(self.neighbours(states.transpose(1, 2))).transpose(1, 2)
        progress = places.relative[:, 0]
        states = states + F.pad(
            torch.cat([progress.sin(), progress.cos()], -1), (0, width - self.head_width)
        )
        for layer in self.layers:
            states = layer(states, places, text.states, read, modulation)
        return self.mel_out(normed(states, *last[:, None].chunk(2, dim=-1)))

    def forward(
        self,
        mel: Tensor,  # [batch, frames, bins], normalised.
        noise: Tensor,  # The same.
        frames: Tensor,  # [batch], as are the rest but `tokens`.
        time: Tensor,
        tokens: Tensor,  # [batch, tokens]
        lengths: Tensor,
        languages: Tensor,
        withheld: Tensor,
        timed: Tensor,  # False for silence, whose length no text explains.
    ) -> dict[str, Tensor]:
        text = self.read(tokens, lengths, languages)
        noisy = torch.lerp(noise, mel, time[:, None, None])
        velocity = self.velocity(noisy, frames, time, self.withhold(text, withheld)).float()
        errors = (velocity - (mel - noise)).square().mean(2) * length_mask(frames, mel.shape[1])
        misses = (self.log_frames(text) - frames.log()).abs()
        return {"flow": errors.sum(), "duration": (misses * timed).sum()}

    def sample(self, text: Text, frames: int, steps: int, guidance: float) -> Tensor:
        """[frames, bins] for one text, by Euler's method."""
        device = text.states.device
        pair = Text(text.states.repeat(2, 1, 1), text.lengths.repeat(2))
        pair = self.withhold(pair, torch.tensor([False, True], device=device))
        mel = torch.randn(frames, self.mel_in.in_features).to(device)
        lengths = torch.full((2,), frames, device=device)
        for step in range(steps):
            time = torch.full((2,), step / steps, device=device)
            told, free = self.velocity(mel.expand(2, -1, -1), lengths, time, pair).float()
            mel = mel + (told + guidance * (told - free)) / steps
        return mel


class UnalignedExamples:
    def __init__(self, options: Options, folder: Path) -> None:
        self._options, self._sound = options, Sound.load(folder)
        self._tokenizer = load_tokenizer(folder)
        self._languages = TextCoverage.load(folder).languages

    def features(self, waveform: np.ndarray) -> np.ndarray:
        return self._sound.mel.of(at_full_scale(waveform)).half().numpy()

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        tensors = stack([self._draw(example, rng) for example in examples])
        frames, timed = (int(tensors[name].sum()) for name in ("frames", "timed"))
        return Batch(tensors, {"flow": frames, "duration": timed})

    def _draw(self, example: Example, rng: np.random.Generator) -> dict[str, Any]:
        audio, text = example.audio, example.utterance.transcript
        mel = torch.from_numpy(audio if audio.ndim == 2 else self.features(audio)).float()
        if silent := rng.random() < self._options.silence:
            mel, text = torch.full_like(mel, math.log(self._sound.mel.floor)), ""
        ids = self._tokenizer.encode(text).ids
        return {
            "mel": self._sound.normalise(mel),
            "noise": torch.from_numpy(rng.standard_normal(mel.shape, np.float32)),
            "frames": len(mel),
            "time": rng.random(),
            "tokens": torch.tensor(ids),
            "lengths": len(ids),
            "languages": self._languages.index(example.utterance.language),
            "withheld": rng.random() < self._options.text_dropout,
            "timed": not silent,
        }


@dataclass(frozen=True)
class UnalignedSpeaker:
    flow: UnalignedFlow
    options: Options
    tokenizer: Tokenizer
    languages: list[str]
    sound: Sound
    vocoder: Vocos | None
    sample_rate: int

    def speak(
        self, text: str, language: str, sampling: Sampling, voice: Voice | None = None
    ) -> np.ndarray:
        if voice:
            raise UserError("--voice: a diffusion model cannot copy a voice; an omnivoice one can.")
        if sampling.speaker is not None:
            raise UserError(
                f'The model has no speaker "{sampling.speaker}": it learnt none, and the seed '
                "picks its voice. One trained with model.aligned learns the corpus's speakers."
            )
        flow, mel, limits = self.flow, self.sound.mel, self.options
        ids, device = self.tokenizer.encode(text).ids, flow.no_text.device
        if len(ids) > limits.max_text_tokens:
            raise TooLong(
                f"The text is too long: {len(ids):,} tokens, where model.max_text_tokens was "
                f"{limits.max_text_tokens:,}. Say it a sentence at a time."
            )
        given = ([ids], [len(ids)], [self.languages.index(language)])
        read = flow.read(*(torch.tensor(values, device=device) for values in given))
        if text:
            frames = flow.log_frames(read).nan_to_num().clamp(max=20).exp().item()
        else:
            read = flow.withhold(read, torch.tensor([True], device=device))
            frames = self.sound.frames
        if (seconds := frames * mel.hop / mel.sample_rate) > limits.max_seconds:
            raise TooLong(
                f"The text is too long: about {math.ceil(seconds):,} s of speech, where "
                f"model.max_seconds was {limits.max_seconds:g}. Say it a sentence at a time."
            )
        frames = max(round(frames / sampling.speed), 2)
        found = flow.sample(read, frames, sampling.steps, sampling.guidance)
        return (self.vocoder or mel.griffin_lim)(self.sound.restore(found))
