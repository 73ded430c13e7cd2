"""The pass that `align` runs: what any recogniser finds in each frame of a long recording.

A CTC model gives its likeliest tokens. Any other model transcribes the recording, and the letters
that it wrote are laid out at their words' times, as if a CTC model had been sure of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from speechmill.audio.pauses import loud_frames
from speechmill.audio.reader import AudioError
from speechmill.audio.silence import Audio, Piece, pieces_with_speech
from speechmill.evaluation.decoding import batches
from speechmill.inference.blocks import Block, without_overlaps
from speechmill.inference.task import Compute, Record, Task, UtteranceBatch
from speechmill.modeling.ctc_likelihood import Alphabet
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.segments import Transcript
from speechmill.text.normalize import normalize
from speechmill.text.numbers.spoken import spell_out

if TYPE_CHECKING:
    import torch

# A cost is how much less likely a token is than the frame's best, in nats. Models are far too sure
# of their mistakes, so none counts for more than this.
MOST_COST = 6.0
ANY = -1  # The token of a word that the model cannot write, such as one in another script.
_KEPT_TOKENS = 8
_CTC_PIECE_S, _DECODER_PIECE_S = 10.0, 20.0
_LETTER_FRAMES_PER_SECOND = 100.0
_FRAME = np.dtype(
    [
        ("ids", "<i4", _KEPT_TOKENS),  # The likeliest first.
        ("costs", "<f2", _KEPT_TOKENS),
        ("pause", "<f2"),  # The cost of no token, or of a space.
        ("loud", "?"),
    ]
)


@dataclass(frozen=True)
class Frames:
    table: np.ndarray  # Of `_FRAME`.
    per_second: float
    spell: Callable[[str], list[int]]  # A word's tokens.
    language: str = ""

    @classmethod
    def join(cls, records: Iterable[Record], duration_s: float, language: str) -> Self:
        table = _silence(0)
        last: Record = {}
        for last in records:
            if last.get("reason"):
                raise AudioError(last["detail"], last["reason"])
            if not len(table):
                table = _silence(int(duration_s * last["per_second"]) + 2)
            _lay(table, last["first"], np.frombuffer(last["frames"], _FRAME))
        table[-1:] = _silence(1)  # The search ends in a pause.
        alphabet = Alphabet(last["vocabulary"], last["blank"]) if last["vocabulary"] else None

        def spell(word: str) -> list[int]:
            if alphabet is None:
                return _letters(word, language)
            ids, _, unknown = alphabet.spell(word)
            ids = [number for number in ids if number != alphabet.space]
            has_digit = any(map(str.isdigit, word))  # Which takes as long to say as a word.
            return [ANY] if unknown > (0 if has_digit else len(ids)) else ids

        return cls(table, last["per_second"], spell, language)

    @property
    def spoken(self) -> np.ndarray:
        """Whether the model's first choice in each frame is a token."""
        return self.table["pause"] > 0

    @property
    def onsets(self) -> np.ndarray:
        """Whether such a token begins there."""
        best = np.where(self.spoken, self.table["ids"][:, 0], ANY)
        return self.spoken & (np.diff(best, prepend=ANY) != 0)

    def written(self, start: int, stop: int) -> list[int]:
        """The model's own tokens in these frames."""
        part = replace(self, table=self.table[start:stop])
        return part.table["ids"][part.onsets, 0].tolist()


@dataclass(frozen=True)
class FrameTask(Task):
    """One record for each block."""

    label, reads_ahead = "Listening, in blocks of five minutes", False
    schema = pa.schema(
        {
            "first": pa.int64(),
            "frames": pa.large_binary(),
            "per_second": pa.float64(),
            "vocabulary": pa.list_(pa.string()),  # Null where tokens are code points.
            "blank": pa.int64(),
            "reason": pa.string(),  # With `detail`, all that a block has if it cannot be read.
            "detail": pa.string(),
        }
    )

    def start(self, model: Recogniser, device: "torch.device") -> Compute:
        model.require_likelihoods("`speechmill align`")

        def compute(batch: UtteranceBatch) -> Iterable[list[Record]]:
            model.require_language(batch.utterances[0].language)
            for block in batch.utterances:
                assert isinstance(block, Block)
                try:
                    audio = without_overlaps(block, batch.read(block), model.sample_rate)
                except AudioError as error:
                    yield [{"reason": error.reason, "detail": str(error)}]
                else:
                    yield [self._record(model, audio, block.language)]

        return compute

    def _record(self, model: Recogniser, audio: Audio, language: str) -> Record:
        rate, alphabet = model.sample_rate, model.alphabet
        ctc: Any = model.network if alphabet else None
        per_second = ctc.frames_per_second if ctc else _LETTER_FRAMES_PER_SECOND
        longest_s = min(model.window_s, _CTC_PIECE_S if ctc else _DECODER_PIECE_S)
        if alphabet:  # Its guesses for noise only match no text, so it hears all that is loud.
            pieces = pieces_with_speech(audio, rate, longest_s, or_sound=True)
            found = self._from_ctc(model, alphabet, pieces)
        else:
            pieces = replace(model, longest_s=longest_s).pieces(audio)
            found = self._from_words(model, pieces, language)
        first = round(audio.start_s * per_second)
        table = _silence(int(len(audio.waveform) / rate * per_second))
        for piece, frames in zip(pieces, found, strict=True):
            loud = loud_frames(piece.waveform, rate, 1 / per_second)[: len(frames)]
            frames["loud"][: len(loud)] = loud
            _lay(table, round(piece.start_s * per_second) - first, frames)
        tokens = {"vocabulary": [*ctc.vocabulary], "blank": ctc.blank} if ctc else {}
        return {"first": first, "frames": table.tobytes(), "per_second": per_second, **tokens}

    def _from_ctc(
        self, model: Recogniser, alphabet: Alphabet, pieces: list[Piece]
    ) -> list[np.ndarray]:
        ctc: Any = model.network
        found: dict[int, np.ndarray] = {}
        durations = [len(piece.waveform) / model.sample_rate for piece in pieces]
        for batch in batches(durations, model.batch_seconds):
            clips = ctc.log_probabilities([pieces[at].waveform for at in batch])
            for at, clip in zip(batch, clips, strict=True):
                found[at] = _likeliest(clip, alphabet)
        return [found[at] for at in range(len(pieces))]

    def _from_words(
        self, model: Recogniser, pieces: list[Piece], language: str
    ) -> list[np.ndarray]:
        transcripts, found = [Transcript() for _ in pieces], []
        waiting = [(one, piece, language) for one, piece in zip(transcripts, pieces, strict=True)]
        replace(model, detail="times").decode(waiting)
        for transcript, piece, _ in waiting:
            frames = _silence(int(piece.duration_s * _LETTER_FRAMES_PER_SECOND))
            at = -2
            for word in (word for segment in transcript.segments for word in segment.words or ()):
                letters = _letters(spell_out(word.text, language), language)
                times = np.linspace(word.start_s, word.end_s, len(letters)) - piece.start_s
                for letter, time in zip(letters, times, strict=True):
                    at = max(int(time * _LETTER_FRAMES_PER_SECOND), at + 2)
                    here = frames[at : at + 1]
                    here["ids"][:, 0], here["costs"][:, 0], here["pause"] = letter, 0, MOST_COST
            found.append(frames)
        return found


def _likeliest(clip: np.ndarray, alphabet: Alphabet) -> np.ndarray:
    scores = alphabet.with_pauses(clip)
    scores[:, [alphabet.blank, alphabet.blank if alphabet.space is None else alphabet.space]] = -1e9
    costs = np.minimum(scores.max(1, keepdims=True) - scores, MOST_COST)
    ids = np.argsort(costs[:, :-1], axis=1, kind="stable")[:, :_KEPT_TOKENS]
    frames, kept = _silence(len(clip)), ids.shape[1]
    frames["ids"][:, :kept], frames["costs"][:, :kept] = ids, np.take_along_axis(costs, ids, 1)
    frames["pause"] = costs[:, -1]
    return frames


def _letters(word: str, language: str) -> list[int]:
    return [ord(char) for char in normalize(word, language) if char != " "]


def _silence(count: int) -> np.ndarray:
    frames = np.zeros(count, _FRAME)
    frames["ids"], frames["costs"] = ANY, MOST_COST
    return frames


def _lay(table: np.ndarray, first: int, frames: np.ndarray) -> None:
    room = table[first : first + len(frames)]
    room[:] = frames[: len(room)]
