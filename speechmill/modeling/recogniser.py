"""`Recogniser`: how the commands, the stages, the judge and the Python API all transcribe."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from speechmill.audio.detector import FRAME_S
from speechmill.audio.pauses import cut_at_pauses
from speechmill.audio.reader import AudioError
from speechmill.audio.silence import Audio, Piece, pieces_with_speech
from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis, batches
from speechmill.evaluation.recognition.loops import cut_loop
from speechmill.evaluation.transcriber import (
    CtcTranscriber,
    EncodedClips,
    EncodingTranscriber,
    Transcriber,
    Word,
)
from speechmill.modeling import coverage
from speechmill.modeling.ctc_likelihood import Alphabet, CtcClips
from speechmill.modeling.language_detection import detect_languages
from speechmill.modeling.segments import Segment, Transcript, timed_words
from speechmill.text.terms import Terms, joined
from speechmill.text.units import with_breaks

if TYPE_CHECKING:
    import torch

Detail = Literal["text", "confidence", "times"]  # Each includes those before it.
# Its audio, in blocks that are read only when needed; and its language, or None to detect it.
Recording = tuple[Iterable[Audio], str | None]
_BATCHES_HELD = 10  # Of audio in memory, so that clips of a like length can be batched.
# Where every clip is padded to the window, a longer one counts for no more in a batch than this.
_PADDED_CLIP_S = 6.0
_RETRIES = 2
# A whole clip with less speech is decoded once, just as the model's own library would decode it.
_RETRIED_SPEECH_S = 3.0


class _Heard(NamedTuple):
    segment: Segment
    gaps: list[coverage.Gap]


@dataclass(frozen=True)
class Recogniser:
    """Turns recordings of any length into text, with any recipe's or runtime's `network`.

    `StoredModel.recogniser` makes one, and `dataclasses.replace` gives it other settings.
    """

    network: Transcriber
    name: str = "The model"  # In messages.
    # Detection chooses among these, or else among all that the network takes.
    candidates: Sequence[str] = ()
    device: "torch.device | None" = None  # Decides the precision. None leaves that as it is.
    beams: int = 1
    batch_seconds: float = 50.0
    detail: Detail = "text"
    longest_s: float = math.inf  # Of a segment, if it is to be shorter than the window.
    # The network's own text for all the audio: nothing is left out, and nothing is decoded again.
    keeps_silence: bool = False
    terms: Terms = ()  # For the search to favour. `with_terms` sets them.

    def with_terms(self, terms: Terms) -> "Recogniser":
        """With these as well as its own."""
        if terms and not getattr(self.network, "takes_terms", False):
            raise UserError(
                f"{self.name} cannot favour terms. whisper, ctc, parakeet, cohere and qwen models "
                "can, but not in CTranslate2. See docs/how-to/terms.md."
            )
        return replace(self, terms=joined(self.terms, terms))

    @property
    def sample_rate(self) -> int:
        return self.network.sample_rate

    @property
    def window_s(self) -> float:
        return self.network.window_s

    @property
    def pads_to_window(self) -> bool:
        return getattr(self.network, "pads_to_window", False)

    @property
    def languages(self) -> Sequence[str]:
        """The codes that the network takes. Empty if it does not say, and takes any."""
        return getattr(self.network, "languages", None) or ()

    @cached_property
    def alphabet(self) -> Alphabet | None:
        """Of a CTC model."""
        if isinstance(self.network, CtcTranscriber):
            return Alphabet(self.network.vocabulary, self.network.blank)
        return None

    @cached_property
    def gives_likelihoods(self) -> bool:
        return isinstance(self.network, EncodingTranscriber | CtcTranscriber)

    def require_likelihoods(self, purpose: str) -> None:
        """`purpose` finishes "which ... needs", such as "`speechmill audit`"."""
        if not self.gives_likelihoods:
            raise UserError(
                f"{self.name} gives only text, and not the likelihoods that {purpose} needs. Give "
                "its recipe's transcriber `encode`, as in speechmill/evaluation/transcriber.py."
            )

    def require_language(self, language: str) -> None:
        """Raises the network's own `UserError` if it does not know the language."""
        with self._precision():
            self.network.transcribe([np.zeros(self.sample_rate // 10, np.float32)], [language], 1)

    def encode(self, waveforms: Sequence[np.ndarray], is_part: Sequence[bool] = ()) -> EncodedClips:
        """For a model that `gives_likelihoods`, and one or more clips of at most its window."""
        network: Any = self.network
        if any(is_part) and hasattr(network, "encode_parts"):
            return network.encode_parts(waveforms, is_part)
        if self.alphabet:
            return CtcClips(network, self.alphabet, network.log_probabilities(waveforms))
        return network.encode(waveforms)

    def transcribe(
        self, waveforms: Iterable[np.ndarray], languages: Iterable[str | None]
    ) -> list[Transcript]:
        """One for each mono waveform. A language of None is detected."""
        whole = ([Audio(0.0, waveform)] for waveform in waveforms)
        return [*self.stream(zip(whole, languages, strict=True))]

    def stream(self, recordings: Iterable[Recording]) -> Iterator[Transcript]:
        """In order, holding a few batches of audio at most. Short recordings share a batch.

        One whose blocks raise `AudioError` has that as its transcript's `error`.
        """
        waiting: list[tuple[Transcript, Piece, str | None]] = []
        read: deque[Transcript] = deque()  # Those whose every piece is waiting, or done.
        room = most = _BATCHES_HELD * self.batch_seconds * self.sample_rate

        def finished() -> Iterator[Transcript]:
            self.decode(waiting)
            waiting.clear()
            while read:
                yield read.popleft()

        for blocks, language in recordings:
            transcript = Transcript()
            for block in _until_error(blocks, transcript):
                if room <= 0:
                    yield from finished()
                    room = most
                transcript.duration_s += len(block.waveform) / self.sample_rate
                waiting += ((transcript, piece, language) for piece in self.pieces(block))
                room -= len(block.waveform)
            read.append(transcript)
        yield from finished()

    def hypotheses(
        self, utterances: Sequence[Utterance], read: Callable[[Utterance], np.ndarray]
    ) -> list[Hypothesis]:
        """For scoring. That of a clip for which `read` raises `AudioError` is `unreadable`."""

        def blocks(utterance: Utterance) -> Iterator[Audio]:
            yield Audio(0.0, read(utterance))

        found = []
        transcripts = self.stream((blocks(u), u.language) for u in utterances)
        for utterance, one in zip(utterances, transcripts, strict=True):
            if one.error:
                note(f"{utterance.sample_id!r} is left out: {one.error}")
            found.append(Hypothesis(one.text, one.looped, bool(one.error), one.decoding_s))
        return found

    def _precision(self) -> AbstractContextManager[Any]:
        if self.device is None:
            return nullcontext()
        from speechmill.modeling.casting import inference_precision

        return inference_precision(self.device)

    def pieces(self, audio: Audio) -> list[Piece]:
        """Its speech, in pieces that fit the window."""
        rate, longest_s = self.sample_rate, min(self.window_s, self.longest_s)
        if not self.keeps_silence:
            or_sound = getattr(self.network, "hears_any_sound", False)
            return pieces_with_speech(audio, rate, longest_s, or_sound=or_sound)
        pieces, start_s = [], audio.start_s
        for samples in cut_at_pauses(audio.waveform, rate, longest_s):
            all_speech = np.ones(math.ceil(len(samples) / rate / FRAME_S))
            pieces.append(Piece(start_s, samples, rate, all_speech, is_whole=True))
            start_s = pieces[-1].end_s
        return pieces

    def batched_s(self, duration_s: float) -> float:
        """What a piece of this length counts for in `batch_seconds`."""
        return min(duration_s, _PADDED_CLIP_S) if self.pads_to_window else duration_s

    def decode(self, waiting: Sequence[tuple[Transcript, Piece, str | None]]) -> None:
        """Adds each piece's segments to its transcript. No piece changes another's text."""
        started = time.perf_counter()
        pieces = [piece for _, piece, _ in waiting]
        found = self._segments(pieces, [language for _, _, language in waiting], _RETRIES)
        pace = (time.perf_counter() - started) / (sum(p.duration_s for p in pieces) or 1.0)
        for (transcript, piece, _), segments in zip(waiting, found, strict=True):
            transcript.decoding_s += pace * piece.duration_s
            for segment in segments:
                transcript.add(segment)

    def _segments(
        self, pieces: Sequence[Piece], languages: Sequence[str | None], retries: int
    ) -> list[list[Segment]]:
        """Each piece's segments. One whose text leaves speech out is decoded again, in parts."""
        heard: dict[int, _Heard] = {}
        for batch in batches([self.batched_s(p.duration_s) for p in pieces], self.batch_seconds):
            with self._precision():
                found = self._hear([pieces[at] for at in batch], [languages[at] for at in batch])
            heard.update(zip(batch, found, strict=True))
        segments = [[heard[at].segment] for at in range(len(pieces))]
        parts = {
            at: coverage.parts_around(piece, heard[at].gaps)
            for at, piece in enumerate(pieces)
            if retries and heard[at].gaps and self._may_retry(piece)
        }
        if not parts:
            return segments
        codes = [heard[at].segment.language for at in parts for _ in parts[at]]
        again = iter(
            self._segments([part for at in parts for part in parts[at]], codes, retries - 1)
        )
        for at, its_parts in parts.items():
            new, (first, gaps) = [one for _ in its_parts for one in next(again)], heard[at]
            if coverage.gains_words([one.text for one in new], first.text, pieces[at], gaps):
                segments[at] = new
            elif first.text:  # Either the times were wrong, or the model cannot write that speech.
                segments[at] = [replace(first, missed=[s for one in new for s in one.missed])]
        return segments

    def _may_retry(self, piece: Piece) -> bool:
        is_short_clip = piece.is_whole and piece.speech_s < _RETRIED_SPEECH_S
        return not (self.keeps_silence or is_short_clip)

    def _hear(self, pieces: Sequence[Piece], given: Sequence[str | None]) -> list[_Heard]:
        """One batch. A whole clip reaches the network unchanged."""
        waveforms = [piece.waveform if piece.is_whole else piece.levelled() for piece in pieces]
        candidates = self.candidates or self.languages
        codes = [code or (candidates[0] if len(candidates) == 1 else "") for code in given]
        needs_times = self.detail != "text" or any(map(self._may_retry, pieces))
        needs_more = needs_times or self.terms or not all(codes)
        is_part = [not piece.is_whole for piece in pieces]
        clips = self.encode(waveforms, is_part) if needs_more and self.gives_likelihoods else None
        if not all(codes):
            if not clips:
                raise UserError(f"{self.name} cannot tell the language. Give one.")
            detected = detect_languages(clips, len(codes), candidates)
            codes = [code or found for code, found in zip(codes, detected, strict=True)]
        if clips:
            more: dict[str, Any] = {"terms": self.terms} if self.terms else {}
            written = clips.transcribe(codes, self.beams, **more)
        else:
            written = self.network.transcribe(waveforms, codes, self.beams)
        written = [" ".join(text.split()) for text in written]
        texts = [*map(cut_loop, written)]
        scores = self._scores(clips, texts, codes) if clips and needs_times else None
        found = []
        for at, (piece, text) in enumerate(zip(pieces, texts, strict=True)):
            confidence, words = scores[at] if scores else (None, None)
            segment = Segment(
                piece.start_s, piece.end_s, text, codes[at], text != written[at], confidence
            )
            if self.detail == "times" and words is not None:
                segment = replace(segment, words=timed_words(words, text, piece))
            found.append(
                _Heard(segment, []) if self.keeps_silence else _checked(segment, piece, words)
            )
        return found

    def _scores(
        self, clips: EncodedClips, texts: Sequence[str], codes: Sequence[str]
    ) -> list[tuple[float | None, Sequence[Word]]]:
        """Each text's confidence, if it is asked for, and the times of its words."""
        marked = [*map(with_breaks, texts)]
        if self.detail == "text":
            return [(None, words) for words in clips.word_times(marked, codes)]
        timed = scores = clips.likelihoods(marked, codes, timed=True)
        if marked != texts:  # A CTC model would be charged for a space at each break.
            scores = clips.likelihoods(texts, codes)
        return [(a.confidence, b.words) for a, b in zip(scores, timed, strict=True)]


def _checked(segment: Segment, piece: Piece, words: Sequence[Word] | None) -> _Heard:
    """Times can be wrong, so a gap counts as missed only if the text is too short as well."""
    gaps = coverage.gaps_in(piece, segment.text, words)
    is_sure = not segment.text or (words is not None and coverage.is_sparse(segment.text, piece))
    missed = [(piece.part(*gap).start_s, piece.part(*gap).end_s) for gap in gaps if is_sure]
    unspoken = coverage.has_unspoken_words(piece, words)
    return _Heard(replace(segment, missed=missed, has_unspoken_words=unspoken), gaps)


def _until_error(blocks: Iterable[Audio], transcript: Transcript) -> Iterator[Audio]:
    try:
        yield from blocks
    except AudioError as error:
        transcript.error = error
