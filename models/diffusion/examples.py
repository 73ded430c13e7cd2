"""Turns clips into the aligned model's batches, and finds those that it cannot learn from."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch.nn.utils.rnn import pad_sequence

from speechmill.audio.spectrogram import at_full_scale
from speechmill.corpus.speakers import UNNAMED, Speakers
from speechmill.corpus.store import Corpus
from speechmill.recipe import Batch, Example
from speechmill.synthesis import TextCoverage
from speechmill.text.front_end import FrontEnd
from speechmill.text.tokenizers import load_tokenizer

from .alignment import PARTS, cues_of, progress_of
from .model import with_edges
from .options import Options
from .pitch import track_pitch
from .sound import Sound

_SHORTEST_CROP_S = 0.5
_MOST_SYMBOLS_A_LETTER = 3  # Digits and signs, which may be written out at length, aside.


def stack(rows: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {
        name: pad_sequence(column, True) if torch.is_tensor(column[0]) else torch.tensor(column)
        for name, column in columns.items()
    }


class AlignedExamples:
    def __init__(self, options: Options, folder: Path) -> None:
        self._options, self._sound = options, Sound.load(folder)
        self._front_end, self._speakers = FrontEnd.load(folder), Speakers.load(folder).numbers()
        self._languages = TextCoverage.load(folder).languages
        self._tokenizer = load_tokenizer(folder) if options.text_encoder else None

    def features(self, waveform: np.ndarray) -> np.ndarray:
        """Each frame's mel bins, then its pitch and whether it is voiced."""
        waveform, mel = at_full_scale(waveform), self._sound.mel
        return np.hstack([mel.of(waveform).numpy(), track_pitch(waveform, mel)], dtype=np.float16)

    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        rows = [self._draw(example, rng) for example in examples]
        usable = [row for row in rows if row["usable"]]
        counts = dict.fromkeys(("alignment", "outline", "pitch"), sum(r["frames"] for r in usable))
        counts["flow"] = sum(row["crop_frames"] for row in usable)
        counts["duration"] = PARTS * sum(row["lengths"] for row in usable if row["timed"])
        return Batch(stack(rows), counts)

    def _draw(self, example: Example, rng: np.random.Generator) -> dict[str, Any]:
        audio, utterance, options = example.audio, example.utterance, self._options
        features = torch.from_numpy(audio if audio.ndim == 2 else self.features(audio)).float()
        mel, pitch, text = features[:, :-2], features[:, -2:], utterance.transcript
        if silent := rng.random() < options.silence:
            mel, text = torch.full_like(mel, math.log(self._sound.mel.floor)), ""
            pitch = torch.zeros_like(pitch)
        spelt = self._front_end.encode(text, utterance.language)
        usable = _least_frames(self._front_end, spelt) <= len(mel)
        symbols = with_edges(torch.tensor(spelt if usable else [], dtype=torch.long))
        shortest = _SHORTEST_CROP_S * self._sound.mel.sample_rate / self._sound.mel.hop
        crop = min(math.ceil(max(options.flow_share * len(mel), shortest)), len(mel))
        # A crop may start before the clip or end after it, or the ends would seldom be learnt.
        start = int(rng.integers(-crop // 4, len(mel) - crop + crop // 4 + 1))
        row = {
            "mel": self._sound.normalise(mel),
            "pitch": pitch,
            "cues": cues_of(mel),
            "progress": progress_of(mel),
            "noise": torch.from_numpy(rng.standard_normal((crop, mel.shape[1]), np.float32)),
            "symbols": symbols,
            "frames": len(mel),
            "lengths": len(symbols),
            "crop_starts": min(max(start, 0), len(mel) - crop),
            "crop_frames": crop,
            "time": rng.random(),
            "languages": self._languages.index(utterance.language),
            "speakers": self._speakers.get(utterance.speaker or UNNAMED, 0),
            "withheld": rng.random() < options.text_dropout,
            "timed": not silent,
            "usable": usable,
        }
        if self._tokenizer:
            tokens = self._tokenizer.encode(text).ids
            row |= {"tokens": torch.tensor(tokens), "token_lengths": len(tokens)}
        return row


def _least_frames(front_end: FrontEnd, symbols: Sequence[int]) -> int:
    return PARTS * sum(front_end.is_sound[symbol] for symbol in symbols)


def too_short(corpus: Corpus, folder: Path) -> Iterator[str]:
    """The ids of clips with too few frames for their sounds. Only likely rows are spelt out."""
    front_end, mel = FrontEnd.load(folder), Sound.load(folder).mel
    for block in corpus.scan(["sample_id", "transcript", "language", "duration_s"]):
        samples = (block["duration_s"].to_numpy() * mel.sample_rate).round().astype(np.int64)
        room, texts = 1 + samples // mel.hop, block["transcript"]
        is_dense = PARTS * _MOST_SYMBOLS_A_LETTER * pc.utf8_length(texts).to_numpy() > room
        likely = pc.or_(is_dense, pc.match_substring_regex(texts, r"[\pN\pS%&@]"))
        rooms = room[likely.to_numpy(zero_copy_only=False)]
        for row, most in zip(block.filter(likely).to_pylist(), rooms, strict=True):
            symbols = front_end.encode(row["transcript"], row["language"])
            if _least_frames(front_end, symbols) > most:
                yield row["sample_id"]
