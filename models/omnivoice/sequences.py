"""An utterance as the model sees it in training, and batches of those, packed or padded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from speechmill.text.tokenizers import control_id

from .options import Options

PARTS = ("lang", "instruct", "text")
CONTROLS = ["<|denoise|>", *(f"<|{part}_{end}|>" for part in PARTS for end in ("start", "end"))]
NO_LABEL = -100
FLEX_BLOCK = 128
_NONE = "None"
# The built-in languages that the released model knows by other codes.
LANGUAGE_IDS = {"or": "ory", "ar": "arb", "ne": "npi", "kok": "knn", "doi": "dgo"}


def language_id(code: str) -> str:
    return LANGUAGE_IDS.get(code, code)


class Row(NamedTuple):
    tokens: np.ndarray  # [length, codebooks]; a text token fills its whole line.
    labels: np.ndarray  # The same.
    is_audio: np.ndarray  # [length]
    positions: np.ndarray  # [length]


class Prefix:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._around = [
            [control_id(tokenizer, f"<|{part}_{end}|>") for end in ("start", "end")]
            for part in PARTS
        ]

    def ids(self, language: str | None, text: str) -> list[int]:
        """The corpus has no instructions, so that part is always "None"."""
        ids = []
        texts = (language_id(language) if language else _NONE, _NONE, text)
        for (start, end), part in zip(self._around, texts, strict=True):
            ids += [start, *self._tokenizer.encode(part, add_special_tokens=False).ids, end]
        return ids

    def spread(self, ids: np.ndarray, frames: int) -> np.ndarray:
        """The positions of a row that ends in so many `frames` to say.

        Its text, with the marks around it, is laid evenly over them. Attention then finds a frame's
        text nearby, which a small model otherwise cannot learn for a whole sentence.
        """
        positions = np.arange(len(ids))
        if len(ids) > frames:
            start, end = (ids.tolist().index(mark) for mark in self._around[-1])
            spread = np.linspace(len(ids) - frames, len(ids) - 1, end + 1 - start)
            positions[start : end + 1] = spread.round()
        return positions


def draw_row(
    audio: np.ndarray,
    text: str,
    language: str,
    prefix: Prefix,
    mask_id: int,
    options: Options,
    rng: np.random.Generator,
    voice: np.ndarray | None = None,
) -> Row:
    """The voice prompt stays unmasked, and the rest of the audio is masked at random.

    With `options.voice_frames` the prompt is `voice`, and otherwise the start of the audio.
    """
    given, prompt, frames = [], 0, len(audio)
    if rng.random() >= options.condition_dropout:
        given = prefix.ids(language if rng.random() < options.language_shown else None, text)
        if prompt := options.voice_frames:
            unknown = np.full((prompt, audio.shape[1]), mask_id)
            audio = np.concatenate([unknown if voice is None else voice, audio])
        elif rng.random() >= options.unprompted:
            prompt = int(len(audio) * rng.uniform(*options.prompt_ratio))
    masked = rng.random(audio.shape) < rng.uniform(*options.mask_ratio)
    masked[:prompt] = False
    words = np.broadcast_to(np.array(given, np.int64)[:, None], (len(given), audio.shape[1]))
    tokens = np.concatenate([words, np.where(masked, mask_id, audio)])
    return Row(
        tokens,
        np.concatenate([np.full_like(words, NO_LABEL), np.where(masked, audio, NO_LABEL)]),
        np.arange(len(tokens)) >= len(given),
        prefix.spread(tokens[:, 0], frames) if options.spread_text else np.arange(len(tokens)),
    )


def lay_out(rows: Sequence[Row], *, packed: bool, multiple: int = 1) -> dict[str, Tensor]:
    """All on one line, or each on its own. `documents` tells them apart, and is -1 in padding."""
    lengths = [len(row.tokens) for row in rows]
    length = -(-(sum(lengths) if packed else max(lengths)) // multiple) * multiple
    shape, codebooks = (1 if packed else len(rows), length), rows[0].tokens.shape[1]
    arrays = {
        "tokens": np.zeros((*shape, codebooks), np.int64),
        "labels": np.full((*shape, codebooks), NO_LABEL),
        "is_audio": np.zeros(shape, bool),
        "positions": np.zeros(shape, np.int64),
        "documents": np.full(shape, -1),
    }
    for number, (row, start) in enumerate(zip(rows, np.cumsum([0, *lengths]), strict=False)):
        size = len(row.tokens)
        place = (0, slice(start, start + size)) if packed else (number, slice(size))
        for array, values in zip(arrays.values(), (*row, number), strict=True):
            array[place] = values
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
