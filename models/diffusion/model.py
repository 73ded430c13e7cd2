"""Symbols get durations, their frames get a pitch and a blurred outline, and a flow sharpens it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from speechmill.audio.features import length_mask
from speechmill.audio.spectrogram import Mel

from .alignment import PARTS, Means, align, cepstra_of
from .layers import Attention, Layer, Places, PretrainedEncoder, normed
from .options import Options
from .pitch import HIGHEST_HZ, LOWEST_HZ, MIDDLE_HZ, SPREAD

_RESIDUAL = 0.3  # About how far a normalised frame lies from the flow's estimate of it.
_FORMANT_WEIGHT = 0.4  # Most of a mel frame's error is noise, which says nothing.
_NEAR_AN_END = 12  # Symbols, over which a sentence's first rise and last fall spread.
TYPICAL_SYMBOL_S = 0.06
EDGES = 2  # The model's own symbols, for the quiet before a sentence and after it.
_VOICING_SHARPNESS = 4  # Training sees a frame as voiced or not, and never as between.
_TIME_WAVES, _COMBS = 8, 700
_PITCH_RANGE = [math.log(hz / MIDDLE_HZ) / SPREAD for hz in (LOWEST_HZ, HIGHEST_HZ)]


class Text(NamedTuple):
    states: Tensor  # [batch, parts, width]
    log_durations: Tensor  # [batch, parts]: of one more than its frames, since it may have none.


class Frames(NamedTuple):
    states: Tensor  # [batch, frames, width]
    outline: Tensor  # [batch, frames, bins]
    pitch: Tensor  # [batch, frames, 2]: the pitch, and the share of the frame that is voiced.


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
        self.layer, self.out = Layer(narrow, 5, dropout), nn.Linear(options.width, PARTS)
        nn.init.constant_(self.out.bias, math.log(1 + typical / PARTS))

    def forward(self, states: Tensor, places: Places) -> Tensor:
        return self.out(normed(self.layer(states, places))).flatten(1).float()


class AlignedFlow(nn.Module):
    combs: Tensor
    is_sound: Tensor

    def __init__(
        self,
        options: Options,
        encoder: PretrainedEncoder | None,
        mel: Mel,
        *,
        sounds: Sequence[bool],  # Whether each of the front end's symbols is one, or a pause.
        languages: int,
        dropout: float,
    ) -> None:
        super().__init__()
        width, bins, self._head_width = options.width, mel.bins, options.width // options.heads
        self.encoder = encoder
        if encoder:
            self.text_in, self.reading = nn.Linear(encoder.width, width), Attention(options)
        self.symbol = nn.Embedding(EDGES + len(sounds), width)
        self.means = Means(EDGES + len(sounds))
        self.language = nn.Embedding(languages, width)
        # A row that no speaker has trained is zero, so a warm start can give it to a new one.
        self.speaker = nn.Embedding(options.max_speakers + 1, width)
        nn.init.zeros_(self.speaker.weight), nn.init.normal_(self.language.weight, std=0.1)
        self.text_layers = nn.ModuleList(
            Layer(options, 3, dropout) for _ in range(options.text_layers)
        )
        self.near_ends, self.parts = nn.Linear(2, width), nn.Linear(width, PARTS * width)
        self.duration = Durations(options, dropout, TYPICAL_SYMBOL_S * mel.sample_rate / mel.hop)

        self.timing = nn.Linear(3, width)
        self.frame_layers = nn.ModuleList(Layer(options, 9) for _ in range(options.frame_layers))
        self.frame_out, self.pitch_out = _zeroed(width, 2 * bins), nn.Linear(width, 2)

        self.no_text = nn.Parameter(torch.zeros(width))
        self.mel_in, self.mel_out = nn.Linear(2 * bins + 2, width), _zeroed(width, 2 * bins)
        self.time = nn.Linear(2 * _TIME_WAVES, width)
        self.modulation = nn.Linear(width, 2 * width)
        self.layers = nn.ModuleList(Layer(options, 7, timed=True) for _ in range(options.layers))
        combs = torch.tensor(_harmonic_combs(mel), dtype=torch.float32)
        self.register_buffer("combs", combs, persistent=False)
        self.register_buffer(
            "is_sound", torch.tensor([False] * EDGES + [*sounds]), persistent=False
        )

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
        index = torch.arange(symbols.shape[1], device=symbols.device)
        to_ends = torch.stack([index.expand_as(symbols), (lengths[:, None] - 1 - index).abs()], 2)
        states = states + self.near_ends((-to_ends / _NEAR_AN_END).exp())
        parts = states[:, :, None] + self.parts(states).unflatten(2, (PARTS, -1))
        return Text(parts.flatten(1, 2), self.duration(states.detach(), places))

    def spread(
        self,
        states: Tensor,
        durations: Tensor,
        owners: Tensor,  # [batch, frames]: the place of each frame's part.
        speakers: Tensor,
        pitch: Tensor | None = None,  # The true one, in training.
    ) -> tuple[Frames, Tensor]:
        """The frames, and the pitch that it predicts for them, with the logit of being voiced."""
        places = Places.of(durations.sum(1), owners.shape[1], self._head_width)
        spans = durations.gather(1, owners).clamp(min=1).float()
        index = torch.arange(owners.shape[1], device=owners.device)
        left = math.pi * (durations.cumsum(1).gather(1, owners) - index - 0.5) / spans
        timing = self.timing(torch.stack([left.cos(), left.sin(), spans.log() - 1], 2))
        states = _take(states, owners) + timing
        for layer in self.frame_layers:
            states = layer(states, places)
        states = normed(states) + self.speaker(speakers)[:, None]
        predicted = self.pitch_out(states).float()
        if pitch is None:
            voiced = (_VOICING_SHARPNESS * predicted[..., 1]).sigmoid()
            pitch = torch.stack([predicted[..., 0], voiced], 2)
        envelope, ripple = self.frame_out(states).float().chunk(2, dim=2)
        return Frames(states, envelope + ripple * self._comb(pitch), pitch), predicted

    def _comb(self, pitch: Tensor) -> Tensor:
        lowest, highest = _PITCH_RANGE
        rows = ((pitch[..., 0] - lowest) / (highest - lowest) * (_COMBS - 1)).round().long()
        return self.combs[rows.clamp(0, _COMBS - 1)] * pitch[..., 1:]

    def velocity(
        self,
        mel: Tensor,  # [batch, frames, bins], at `time`.
        time: Tensor,  # [batch], as are the last three. It runs from 0 for noise to 1 for speech.
        given: Frames,
        frames: Tensor,
        speakers: Tensor,
        withheld: Tensor,
    ) -> Tensor:
        places = Places.of(frames, mel.shape[1], self._head_width)
        speaker, withheld = self.speaker(speakers), withheld[:, None, None]
        states = torch.where(withheld, self.no_text + speaker[:, None], given.states)
        outline, comb = given.outline.masked_fill(withheld, 0), self._comb(given.pitch)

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
        cues: Tensor,  # [batch, frames, cues]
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
        usable: Tensor,  # False for a clip with too few frames for its sounds.
        **tokens: Tensor,
    ) -> dict[str, Tensor]:
        text = self.read(symbols, lengths, languages, speakers, **tokens)
        is_sound, parts = self.is_sound[symbols], PARTS * lengths
        means, needed = self.means(symbols, is_sound), is_sound.repeat_interleave(PARTS, 1)
        durations = align(means, needed, parts, cues, frames, progress)
        index = torch.arange(mel.shape[1], device=mel.device).repeat(len(mel), 1)
        owners = torch.searchsorted(durations.cumsum(1), index, right=True)
        owners = owners.clamp(max=durations.shape[1] - 1)
        found, predicted = self.spread(text.states, durations, owners, speakers, pitch)

        crop = (crop_starts[:, None] + index[:, : noise.shape[1]]).clamp(max=mel.shape[1] - 1)
        given = Frames(*(_take(x, crop) for x in (found.states, found.outline.detach(), pitch)))
        speech = _take(mel, crop)
        noisy = torch.lerp(noise, speech, time[:, None, None])
        velocity = self.velocity(noisy, time, given, crop_frames, speakers, withheld)

        def total(errors: Tensor, counts: Tensor) -> Tensor:
            return (errors * length_mask(counts * usable, errors.shape[1])).sum()

        voicing = F.binary_cross_entropy_with_logits(
            predicted[..., 1], pitch[..., 1], reduction="none"
        )
        # A gamma deviance is least at the mean duration. A squared error of logs is least at the
        # geometric mean, which would hurry the speech.
        misses = durations.log1p() - text.log_durations
        errors = found.outline - mel
        formants = cepstra_of(errors)[..., 1:].abs().mean(2)
        return {
            "flow": total((velocity - (speech - noise)).square().mean(2), crop_frames),
            "alignment": total((_take(means, owners) - cues).square().mean(2), frames),
            "outline": total(errors.abs().mean(2) + _FORMANT_WEIGHT * formants, frames),
            "pitch": total((predicted[..., 0] - pitch[..., 0]).abs() + voicing, frames),
            "duration": total(misses.exp() - misses - 1, parts * timed),
        }
