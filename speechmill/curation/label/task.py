"""The pass that `label` runs: a transcript, or a reason, for each piece of each recording."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from speechmill.audio.detector import FRAME_S
from speechmill.audio.reader import AudioError
from speechmill.audio.silence import Audio, Piece, is_loud
from speechmill.corpus.settings import UNDETERMINED
from speechmill.corpus.store import Utterance
from speechmill.curation.label.numbers import with_unusual_numbers_spelt
from speechmill.inference.blocks import Block, without_overlaps
from speechmill.inference.task import Compute, Record, Task, UtteranceBatch
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.segments import Segment, Transcript
from speechmill.text.normalize import normalize
from speechmill.text.numbers.spoken import has_digits

if TYPE_CHECKING:
    import torch

_NO_SPEECH = {"reason": "no_speech", "detail": "it is silence, noise or music"}
_NO_WORDS = {"reason": "no_words", "detail": "it has speech, but the model wrote no words"}


@dataclass
class _Reading:
    """What is known of an utterance before the model runs."""

    records: list[Record] = field(default_factory=list)  # Of what the model need not hear.
    pieces: list[tuple[Transcript, Piece, str | None]] = field(default_factory=list)
    is_one_row: bool = False


@dataclass(frozen=True)
class LabelTask(Task):
    """Its reasons do not depend on any filter, so a stored pass serves every filter."""

    label, stage = "Labelling", "label"
    schema = pa.schema(
        {
            "start_s": pa.float64(),  # In the utterance. Null, with `duration_s`, for all of it.
            "duration_s": pa.float64(),
            "transcript": pa.string(),
            "language": pa.string(),
            "confidence": pa.float64(),
            "reason": pa.string(),
            "detail": pa.string(),
        }
    )

    longest_s: float
    languages: tuple[str, ...]  # To choose among, if not all of the model's.
    beams: int

    def start(self, model: Recogniser, device: "torch.device") -> Compute:
        model.require_likelihoods("`speechmill label`")
        for language in self.languages:
            model.require_language(language)
        model = replace(
            model,
            detail="confidence",
            candidates=self.languages or model.candidates,
            beams=self.beams,
            longest_s=min(self.longest_s, model.window_s),
        )

        def compute(batch: UtteranceBatch) -> list[list[Record]]:
            readings = [_read(batch, utterance, model) for utterance in batch.utterances]
            model.decode([piece for reading in readings for piece in reading.pieces])
            for transcript, piece, _ in (one for reading in readings for one in reading.pieces):
                transcript.segments = [_as_said(one, piece, model) for one in transcript.segments]
            return [*map(_records, readings)]

        return compute


def _read(batch: UtteranceBatch, utterance: Utterance, model: Recogniser) -> _Reading:
    code = None if utterance.language == UNDETERMINED else utterance.language
    block = utterance if isinstance(utterance, Block) else Block(**vars(utterance))
    place = _place(block.offset_s, block.offset_s + block.duration_s) if block is utterance else {}
    if code and model.languages and code not in model.languages:
        return _Reading(
            [{**place, "reason": "unknown_language", "detail": f"the model lacks {code}"}]
        )
    try:
        audio = without_overlaps(block, batch.read(utterance), model.sample_rate)
    except AudioError as error:
        return _Reading([{**place, "reason": error.reason, "detail": str(error)}])
    pieces = [piece for piece in model.pieces(audio) if piece.speech.any()]
    if not pieces:
        end_s = audio.start_s + len(audio.waveform) / model.sample_rate
        return _Reading([{**(place and _place(audio.start_s, end_s)), **_NO_SPEECH}])
    is_one_row = block is not utterance and utterance.duration_s <= model.longest_s
    left_out = [] if is_one_row else [*_other_sounds(audio, pieces)]
    return _Reading(left_out, [(Transcript(), piece, code) for piece in pieces], is_one_row)


def _as_said(segment: Segment, piece: Piece, model: Recogniser) -> Segment:
    if not has_digits(segment.text):
        return segment
    ends_s = segment.start_s, segment.end_s
    own = piece.part(*(round((time_s - piece.start_s) / FRAME_S) for time_s in ends_s))
    text = with_unusual_numbers_spelt(segment.text, segment.language, own.levelled(), model)
    return replace(segment, text=text)


def _other_sounds(audio: Audio, pieces: Sequence[Piece]) -> Iterator[Record]:
    """What is loud between the pieces. It may be speech that the detector missed, such as song."""
    rate = pieces[0].sample_rate
    starts = [audio.start_s, *(piece.end_s for piece in pieces)]
    ends = [*(piece.start_s for piece in pieces), audio.start_s + len(audio.waveform) / rate]
    for start_s, end_s in zip(starts, ends, strict=True):
        first, stop = (round((time_s - audio.start_s) * rate) for time_s in (start_s, end_s))
        if is_loud(audio.waveform[first:stop], rate):
            yield {**_place(start_s, end_s), **_NO_SPEECH}


def _records(reading: _Reading) -> list[Record]:
    transcripts = [transcript for transcript, _, _ in reading.pieces]
    if reading.is_one_row:
        segments = [segment for one in transcripts for segment in one.segments]
        return [_labelled(Transcript(segments, missed=[s for t in transcripts for s in t.missed]))]
    records = [*reading.records]
    for transcript in transcripts:
        for segment in transcript.segments:
            labelled = _labelled(Transcript([segment], missed=[*segment.missed]))
            records.append({**_place(segment.start_s, segment.end_s), **labelled})
        in_segments = {span for segment in transcript.segments for span in segment.missed}
        records += ({**_place(*s), **_NO_WORDS} for s in transcript.missed if s not in in_segments)
    return sorted(records, key=lambda record: record.get("start_s", 0.0))


def _place(start_s: float, end_s: float) -> Record:
    return {"start_s": start_s, "duration_s": end_s - start_s}


def _labelled(transcript: Transcript) -> Record:
    if not any(map(str.isalnum, normalize(transcript.text))):  # Nor is "[Music]" a word.
        return _NO_WORDS
    found: Record = {
        "transcript": transcript.text,
        "language": transcript.language,
        "confidence": transcript.confidence,
    }
    if transcript.looped:
        return {**found, "reason": "repetition", "detail": "the model fell into a loop"}
    if transcript.missed:
        start_s, end_s = transcript.missed[0]
        detail = f"the speech from {start_s:.1f} to {end_s:.1f} s has no words"
        return {**found, "reason": "words_missing", "detail": detail}
    if any(segment.has_unspoken_words for segment in transcript.segments):
        return {**found, "reason": "words_added", "detail": "it has words where nobody speaks"}
    return found
