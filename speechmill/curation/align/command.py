"""`speechmill align`: cuts a long recording and its imperfect text into training segments."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from speechmill.base.errors import UserError
from speechmill.corpus.store import Utterance
from speechmill.curation.align.cuts import Cut, Limits, cut
from speechmill.curation.align.frames import Frames, FrameTask
from speechmill.curation.align.text import phrases_of, read_text
from speechmill.curation.new_source import NewSource, new_source, require_room
from speechmill.inference.blocks import blocks_of, whole_file
from speechmill.inference.passes import resumable, run_pass
from speechmill.inference.runner import Runner
from speechmill.inference.tracks import note_other_tracks, on_track

_SCRATCH = ".speechmill-aligning"
_SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "transcript": pa.string(),
        "language": pa.string(),
        "confidence": pa.float64(),
        "start_s": pa.float64(),
        "duration_s": pa.float64(),
        "line": pa.int64(),
        "speaker": pa.string(),
        "audio_path": pa.string(),
    }
)


def align_recording(
    runner: Runner,
    audio: Path,
    text: Path,
    language: str,
    out: Path,
    limits: Limits,
    speaker: str | None = None,
    track: str | None = None,
) -> NewSource:
    """New segments replace the earlier ones in `out`, and no other file. A killed run goes on."""
    runner.model.require_recogniser()
    require_room(out, "align")
    recording = whole_file(audio.absolute(), runner.model.language_code(language))
    recording, lines = replace(recording, speaker=speaker), read_text(text)
    with resumable(out / _SCRATCH) as scratch:
        copy = scratch.absolute() / "track.flac"
        if track is None:
            note_other_tracks(audio)
        else:
            recording = on_track(recording, track, copy)
        frames = listen(runner, recording, scratch / "pass")
        cuts = cut(frames, [*phrases_of(lines, recording.language)], recording.duration_s, limits)
        with new_source(out, scratch, "align", _SCHEMA) as segments:
            if recording.audio_path == copy:
                recording = replace(recording, audio_path=Path(segments.add_audio(copy)))
            for one in cuts:
                _write(one, lines, recording, segments)
            if not segments.rows:
                segments.failure = _why_none(frames, cuts, audio, text)
    if segments.failure:
        raise UserError(segments.failure)
    return segments


def _why_none(frames: Frames, cuts: list[Cut], audio: Path, text: Path) -> str:
    if not frames.spoken.any():
        return f"{audio} has no speech."
    if 2 * sum(one.reason == "unknown_letters" for one in cuts) > len(cuts):
        return f"The model cannot write the letters of {text}. Is it in the wrong language?"
    return f"No line of {text} was found in {audio}. Are they in the same language?"


def listen(runner: Runner, recording: Utterance, folder: Path) -> Frames:
    """`folder` is as for `run_pass`."""
    blocks = [*blocks_of(recording)]
    records = (found[0] for _, found in run_pass(runner, blocks, FrameTask(), folder))
    return Frames.join(records, recording.duration_s, recording.language)


def as_row(one: Cut, lines: Mapping[int, str]) -> dict[str, Any]:
    row = {"line": one.line, "transcript": lines[one.line][slice(*one.span)]}
    if one.start_s is not None and one.end_s is not None:
        first_ms, last_ms = math.ceil(1000 * one.start_s), math.floor(1000 * one.end_s)
        row |= {"start_s": first_ms / 1000, "duration_s": (last_ms - first_ms) / 1000}
        row |= {"confidence": one.confidence}
    return row


def _write(one: Cut, lines: Mapping[int, str], recording: Utterance, segments: NewSource) -> None:
    row = as_row(one, lines)
    if one.reason:
        segments.reject(one.reason, **row)
        return
    first_ms = round(1000 * row["start_s"])
    about = {"language": recording.language, "speaker": recording.speaker}
    place = {"audio_path": str(recording.audio_path)}
    segments.keep({"sample_id": f"{recording.sample_id}-{first_ms:08}", **row, **about, **place})
