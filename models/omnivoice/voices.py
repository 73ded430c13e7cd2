"""Voice prompts of a fixed length, which carry a voice and no words.

Upstream trains on the first 30% of an utterance at most, and then speaks after a whole other one
and its text. A large model bridges that gap, but a small one loses its place in the text.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from speechmill.base.files import read_json, write_json
from speechmill.corpus.store import Utterance
from speechmill.evaluation.synthesis.roundtrip import loudness_by_window
from speechmill.recipe import Example

from .codec import Codec

_FILE = "voices.json"
_QUIET = 0.1  # Of the loudest frame's RMS.
_SPARE = 3  # Training draws a prompt from this many times as many frames of a clip.


def voiced_frames(
    codec: Codec, waveform: np.ndarray, count: int, device: torch.device
) -> np.ndarray:
    """[count, codebooks], evenly spread over the frames that are not quiet."""
    tokens = codec.encode(waveform, device).numpy()
    loudness = loudness_by_window(waveform, codec.shape.hop)[: len(tokens)]
    loud = tokens[loudness >= _QUIET * loudness.max()]
    return loud[np.arange(count) * len(loud) // count]


@dataclass(frozen=True)
class Voices:
    """Frames of some clips of each speaker, the most heard first. "" has the unnamed clips."""

    frames: int  # In a prompt.
    clips: dict[str, dict[str, list[list[int]]]]  # By speaker and sample id.

    @classmethod
    def fit(cls, examples: Iterable[Example], codec: Codec, frames: int) -> "Voices":
        clips: dict[str, dict[str, list[list[int]]]] = defaultdict(dict)
        for example in examples:
            tokens = voiced_frames(codec, example.audio, _SPARE * frames, torch.device("cpu"))
            clips[example.utterance.speaker or ""][example.utterance.sample_id] = tokens.tolist()
        return cls(frames, dict(sorted(clips.items(), key=lambda item: -len(item[1]))))

    def draw(self, utterance: Utterance, rng: np.random.Generator) -> np.ndarray | None:
        """From another clip of the speaker's, since its own would give the words away."""
        clips = self.clips.get(utterance.speaker or "", {})
        others = [clip for name, clip in clips.items() if name != utterance.sample_id]
        if not others:
            return None
        clip = np.array(others[rng.integers(len(others))])
        return clip[np.sort(rng.choice(len(clip), self.frames, replace=False))]

    def of(self, speaker: str | None) -> np.ndarray:
        name = next(iter(self.clips)) if speaker is None else speaker
        return np.array(next(iter(self.clips[name].values())))[::_SPARE]

    def for_export(self) -> "Voices":
        """One clip of each speaker, without its id."""
        first = {name: {"": next(iter(clips.values()))} for name, clips in self.clips.items()}
        return Voices(self.frames, first)

    def save(self, folder: Path) -> None:
        speakers = [*self.clips.items()]  # A list keeps their order.
        write_json(folder / _FILE, {"format_version": 1, "frames": self.frames, "clips": speakers})

    @classmethod
    def load(cls, folder: Path) -> "Voices | None":
        if not (folder / _FILE).exists():
            return None
        values = read_json(folder / _FILE, format_version=1)
        return cls(values["frames"], dict(values["clips"]))
