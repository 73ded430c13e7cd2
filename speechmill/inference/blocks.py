"""Reads a long recording five minutes at a time, in blocks that meet at pauses.

Each block finds its own ends, and agrees with its neighbours on them. So blocks can be read in any
order and on any rank.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from speechmill.audio.clip import AudioError, OpenFile
from speechmill.audio.formats import probe
from speechmill.audio.pauses import longest_pause
from speechmill.audio.reader import AudioReader
from speechmill.audio.silence import Audio
from speechmill.corpus.store import Utterance
from speechmill.inference.tracks import on_track

BLOCK_S = 300
_SEARCH_S = 10  # For the pause at which two blocks meet. Both read it.
_SETTLING_S = 1  # A decoder and a resampler give other samples near the ends of a read.
_OVERLAP_S = _SEARCH_S + 2 * _SETTLING_S


@dataclass(frozen=True)
class Block(Utterance):
    """Its `start_s` and `duration_s` are what to read, overlaps included."""

    offset_s: float = 0.0  # From the start of its utterance.
    is_last: bool = True


def blocks_of(utterance: Utterance) -> Iterator[Block]:
    whole = Block(**vars(utterance))
    count = round(utterance.duration_s / BLOCK_S)
    if count < 2:
        yield whole
        return
    for number in range(count):
        offset_s, is_last = number * BLOCK_S, number == count - 1
        duration_s = utterance.duration_s - offset_s if is_last else BLOCK_S + _OVERLAP_S
        start_s = (utterance.start_s or 0.0) + offset_s
        yield replace(
            whole, start_s=start_s, duration_s=duration_s, offset_s=offset_s, is_last=is_last
        )


def without_overlaps(block: Block, waveform: np.ndarray, sample_rate: int) -> Audio:
    """The part of what was read for `block` that belongs to no other."""

    def pause_after(seconds: int) -> int:
        first = (seconds + _SETTLING_S) * sample_rate
        return first + longest_pause(waveform[first : first + _SEARCH_S * sample_rate], sample_rate)

    start = pause_after(0) if block.offset_s else 0
    stop = len(waveform) if block.is_last else pause_after(BLOCK_S)
    return Audio(block.offset_s + start / sample_rate, waveform[start:stop])


def whole_file(path: Path, language: str = "") -> Utterance:
    """An audio file as an utterance with no text."""
    try:
        file = OpenFile(path)
        seconds = probe(file.clip()).seconds
    except OSError as error:
        raise AudioError(f"{path}: {error.strerror}.", "missing_audio") from None
    except AudioError as error:
        raise AudioError(f"{path}: {error}.", error.reason) from None
    return Utterance(0, path.stem, language, "", seconds, None, path, 0, file.size, None)


def read_blocks(path: Path, sample_rate: int, track: str | None = None) -> Iterator[Audio]:
    """`track` is as for `on_track`."""
    reader, recording = AudioReader(sample_rate, max_open_files=0), whole_file(path)
    with TemporaryDirectory() if track else nullcontext("") as scratch:
        if track:
            recording = on_track(recording, track, Path(scratch, "track.flac"))
        for block in blocks_of(recording):
            yield without_overlaps(block, reader.read(*block.clip), sample_rate)
