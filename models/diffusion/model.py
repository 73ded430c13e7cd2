"""Symbols get durations, their frames get a pitch and a blurred outline, and a flow sharpens it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.features import length_mask
from speechmill.audio.spectrogram import Mel

from .alignment import align
from .layers import Attention, Layer, Places, PretrainedEncoder, normed
from .options import Options
from .pitch import HIGHEST_HZ, LOWEST_HZ, MIDDLE_HZ, SPREAD

_RESIDUAL = 0.3  # About how far a normalised frame lies from the flow's estimate of it.
_NEAR_AN_END = 12  # Symbols, over which a sentence's first rise and last fall spread.
TYPICAL_SYMBOL_S = 0.06
EDGES = 2  # The model's own symbols, for the quiet before a sentence and after it.
_TIME_WAVES, _COMBS = 8, 700
_PITCH_RANGE = [math.log(hz / MIDDLE_HZ) / SPREAD for hz in (LOWEST_HZ, HIGHEST_HZ)]


class Text(NamedTuple):
    states: Tensor  # [batch, symbols, width]
    means: Tensor  # [batch, symbols, bins]: each symbol's average frame, for the alignment.
    log_durations: Tensor  # [batch, symbols], in frames.


class Frames(NamedTuple):
    states: Tensor  # [batch, frames, width]
    outline: Tensor  # [batch, frames, bins]
    pitch: Tensor  # [batch, frames, 2]: the pitch, and the logit of being voiced.


def with_edges(symbols: Tensor) -> Tensor:
    """From the front end's numbers to the model's."""
    return F.pad(F.pad(symbols + EDGES, (1, 0), value=0), (0, 1), value=1)


def _zeroed(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
    return layer


def _harmonic_combs(mel: Mel) -> np.ndarray:
    """[pitches, bins]: the ripple that a pitch's harmonics leave in a log mel frame."""
    pitches = np.geomspace(LOWEST_HZ, HIGHEST_HZ, _COMBS)[:, None]
    hz, filters = np.fft.rfftfreq(mel.n_fft, 1 / mel.sample_rate), mel.filters.numpy()
    lobe_hz = 0.85 * hz[1]  # Of a Hann window, taken for a Gaussian.
    off_hz = hz - (hz / pitches).round().clip(min=1) * pitches
    combs = np.exp(-((off_hz / lobe_hz) ** 2) / 2) * pitches / (math.sqrt(2 * math.pi) * lobe_hz)
    return np.log(combs @ (filters / filters.sum(0).clip(min=1e-9)) + 0.15)


def _take(values: Tensor, places: Tensor) -> Tensor:
    """From [batch, items, width], at `places` [batch, others]."""
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[2]))


class Durations(nn.Module):
    def __init__(self, options: Options, dropout: float, typical: float) -> None:
        super().__init__()
        narrow = options.model_copy(update={"feed_forward": options.width, "attention": False})
        self.layer, self.out = Layer(narrow, 5, dropout), nn.Linear(options.width, 1)
        nn.init.constant_(self.out.bias, math.log(typical))

    def forward(self, states: Tensor, places: Places) -> Tensor:
        return self.out(normed(self.layer(states, places)))[..., 0].float()


class AlignedFlow(nn.Module):
    combs: Tensor

    def __init__(
        self,
        options: Options,
        encoder: PretrainedEncoder | None,
        mel: Mel,
        *,
        symbols: int,
        languages: int,
        dropout: float,
    ) -> None:
        super().__init__()
        width, bins, self._head_width = options.width, mel.bins, options.width // options.heads
        self.encoder = encoder
        if encoder:
            self.text_in, self.reading = nn.Linear(encoder.width, width), Attention(options)
        self.symbol = nn.Embedding(EDGES + symbols, width)
        self.language = nn.Embedding(languages, width)
        # A row that no speaker has trained is zero, so a warm start can give it to a new one.
        self.speaker = nn.Embedding(options.max_speakers + 1, width)
        nn.init.zeros_(self.speaker.weight), nn.init.normal_(self.language.weight, std=0.1)
        self.text_layers = nn.ModuleList(
            Layer(options, 5, dropout) for _ in range(options.text_layers)
        )
        self.mean, self.near_ends = _zeroed(width, bins), nn.Linear(2, width)
        self.duration = Durations(options, dropout, TYPICAL_SYMBOL_S * mel.sample_rate / mel.hop)

        self.timing = nn.Linear(3, width)
        self.frame_layers = nn.ModuleList(Layer(options, 9) for _ in range(options.frame_layers))
        self.frame_out = nn.Linear(width, bins + 2)

        self.no_text = nn.Parameter(torch.zeros(width))
        self.mel_in, self.mel_out = nn.Linear(2 * bins + 2, width), _zeroed(width, 2 * bins)
        self.time = nn.Linear(2 * _TIME_WAVES, width)
        self.modulation = nn.Linear(width, 2 * width)
        self.layers = nn.ModuleList(Layer(options, 7, timed=True) for _ in range(options.layers))
        combs = torch.tensor(_harmonic_combs(mel), dtype=torch.float32)
        self.register_buffer("combs", combs, persistent=False)

    def read(
        self,
        symbols: Tensor,
        lengths: Tensor,
        languages: Tensor,
        speakers: Tensor,
        tokens: Tensor | None = None,
        token_lengths: Tensor | None = None,
    ) -> Text:
        """The tokens are the pretrained encoder's. They last too long to align, so the symbols
        attend to them."""
        places = Places.of(lengths, symbols.shape[1], self._head_width)
        states = self.symbol(symbols) + self.language(languages)[:, None]
        if self.encoder and tokens is not None and token_lengths is not None:
            words = self.text_in(normed(self.encoder(tokens, token_lengths)))
            among = Places.of(token_lengths, tokens.shape[1], self._head_width)
            found = self.reading(normed(states), places.relative, words, among.relative, among.mask)
            states = states + found
        for layer in self.text_layers:
            states = layer(states, places)
        states = normed(states) + self.speaker(speakers)[:, None]
        means, index = self.mean(states), torch.arange(symbols.shape[1], device=symbols.device)
        to_ends = torch.stack([index.expand_as(symbols), (lengths[:, None] - 1 - index).abs()], 2)
        states = states + self.near_ends((-to_ends / _NEAR_AN_END).exp())
        return Text(states, means, self.duration(states.detach(), places))

    def spread(self, states: Tensor, durations: Tensor, owners: Tensor, speakers: Tensor) -> Frames:
        """`owners` [batch, frames] has the place of each frame's symbol."""
        places = Places.of(durations.sum(1), owners.shape[1], self._head_width)
        spans = durations.gather(1, owners).clamp(min=1).float()
        index = torch.arange(owners.shape[1], device=owners.device)
        left = math.pi * (durations.cumsum(1).gather(1, owners) - index - 0.5) / spans
        timing = self.timing(torch.stack([left.cos(), left.sin(), spans.log() - 1], 2))
        states = _take(states, owners) + timing
        for layer in self.frame_layers:
            states = layer(states, places)
        states = normed(states) + self.speaker(speakers)[:, None]
        found = self.frame_out(states).float()
        return Frames(states, found[..., :-2], found[..., -2:])

    def velocity(
        self,
        mel: Tensor,  # [batch, frames, bins], at `time`.
        time: Tensor,  # [batch], as are the last three. It runs from 0 for noise to 1 for speech.
        given: Frames,  # With the share of each frame that is voiced, and not its logit.
        frames: Tensor,
        speakers: Tensor,
        withheld: Tensor,
    ) -> Tensor:
        places = Places.of(frames, mel.shape[1], self._head_width)
        speaker, withheld = self.speaker(speakers), withheld[:, None, None]
        states = torch.where(withheld, self.no_text + speaker[:, None], given.states)
        outline = given.outline.masked_fill(withheld, 0)
        lowest, highest = _PITCH_RANGE
        rows = ((given.pitch[..., 0] - lowest) / (highest - lowest) * (_COMBS - 1)).round().long()
        comb = self.combs[rows.clamp(0, _COMBS - 1)] * given.pitch[..., 1:]

        angles = 1.5 * time[:, None] * torch.arange(1, _TIME_WAVES + 1, device=time.device)
        moment = self.time(torch.cat([angles.sin(), angles.cos()], 1))
        modulation = self.modulation(F.silu(moment + speaker))
        time = time[:, None, None]
        variance = (time * _RESIDUAL) ** 2 + (1 - time) ** 2
        news = (mel - time * outline) * time / variance.sqrt()
        states = states + self.mel_in(torch.cat([news, comb, given.pitch], 2))
        for layer in self.layers:
            states = layer(states, places, modulation)
        change, ripple = self.mel_out(normed(states)).float().chunk(2, dim=2)
        # This is the exact velocity if speech is Gaussian around the estimate. So the layers
        # never have to carry the noise through, which would take most of a narrow model's width.
        estimate = outline + change + ripple * comb
        return ((1 - time) * estimate - (1 - time - time * _RESIDUAL**2) * mel) / variance

    def forward(
        self,
        mel: Tensor,  # [batch, frames, bins], normalised.
        pitch: Tensor,  # [batch, frames, 2]
        progress: Tensor,  # [batch, frames]
        noise: Tensor,  # [batch, cropped frames, bins]: the flow learns from a part of each clip.
        symbols: Tensor,  # [batch, symbols]
        frames: Tensor,  # [batch], as are the rest but `tokens`.
        lengths: Tensor,
        crop_starts: Tensor,
        crop_frames: Tensor,
        time: Tensor,
        languages: Tensor,
        speakers: Tensor,
        withheld: Tensor,
        timed: Tensor,  # False for silence, whose length no text explains.
        usable: Tensor,  # False for a clip with fewer frames than symbols.
        **tokens: Tensor,
    ) -> dict[str, Tensor]:
        text = self.read(symbols, lengths, languages, speakers, **tokens)
        durations = align(text.means, lengths, mel, frames, progress)
        index = torch.arange(mel.shape[1], device=mel.device).repeat(len(mel), 1)
        owners = torch.searchsorted(durations.cumsum(1), index, right=True)
        owners = owners.clamp(max=symbols.shape[1] - 1)
        found = self.spread(text.states, durations, owners, speakers)

        crop = (crop_starts[:, None] + index[:, : noise.shape[1]]).clamp(max=mel.shape[1] - 1)
        given = Frames(*(_take(x, crop) for x in (found.states, found.outline.detach(), pitch)))
        speech = _take(mel, crop)
        noisy = torch.lerp(noise, speech, time[:, None, None])
        velocity = self.velocity(noisy, time, given, crop_frames, speakers, withheld)

        def total(errors: Tensor, counts: Tensor) -> Tensor:
            return (errors * length_mask(counts * usable, errors.shape[1])).sum()

        voicing = F.binary_cross_entropy_with_logits(
            found.pitch[..., 1], pitch[..., 1], reduction="none"
        )
        # A gamma deviance is least at the mean duration. A squared error of logs is least at the
        # geometric mean, which would hurry the speech.
        misses = durations.clamp(min=1).log() - text.log_durations
        return {
            "flow": total((velocity - (speech - noise)).square().mean(2), crop_frames),
            "alignment": total((_take(text.means, owners) - mel).square().mean(2), frames),
            "outline": total((found.outline - mel).abs().mean(2), frames),
            "pitch": total((found.pitch[..., 0] - pitch[..., 0]).abs() + voicing, frames),
            "duration": total(misses.exp() - misses - 1, lengths * timed),
        }
