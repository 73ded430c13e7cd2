"""`speechmill transcribe`: finds the audio files, and writes their transcripts in each format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from speechmill.audio.folders import audio_under
from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output
from speechmill.base.markup import as_cell
from speechmill.base.progress import note, progress
from speechmill.inference import subtitles
from speechmill.inference.blocks import read_blocks
from speechmill.inference.tracks import note_other_tracks
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.segments import Segment, Transcript

Transcripts = Iterable[tuple[Path, Transcript]]
FORMAT_VERSION = 1
_NAMED = 5
_SEPARATORS = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def find_audio(given: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each file, with its name: its path from the folder that was given, if one was."""
    found = []
    for path in given:
        if path.is_file():
            found.append((path, Path(path.name)))
        elif not path.is_dir():
            raise UserError(f"{path}: no such file.")
        elif names := audio_under(path):
            found += ((path / name, Path(name)) for name in names)
        else:
            raise UserError(f"{path} holds no audio file. See docs/reference/corpus.md.")
    return found


def transcripts_of(
    model: Recogniser, paths: Sequence[Path], language: str | None, track: str | None = None
) -> Transcripts:
    """Goes on past a file that cannot be read, and raises for it at the end."""
    recordings = ((read_blocks(path, model.sample_rate, track), language) for path in paths)
    unreadable = 0
    for path, transcript in zip(paths, model.stream(recordings), strict=True):
        if not transcript.error:
            _note_missed(path, transcript)
            if track is None:
                note_other_tracks(path)
            yield path, transcript
        elif len(paths) == 1:
            raise transcript.error
        else:
            note(str(transcript.error))
            unreadable += 1
    if unreadable:
        raise UserError(f"{unreadable} of {len(paths)} files could not be read.")


def _note_missed(path: Path, transcript: Transcript) -> None:
    if missed := transcript.missed:
        spans = ", ".join(f"{start_s:.1f}-{end_s:.1f} s" for start_s, end_s in missed[:_NAMED])
        more = f" and {len(missed) - _NAMED:,} more places" * (len(missed) > _NAMED)
        note(f"{path}: the model wrote nothing for the speech at {spans}{more}.")


def output_files(found: Sequence[tuple[Path, Path]], out: Path, kind: str) -> dict[Path, Path]:
    """`a.wav` gets `a.srt`, or `a.wav.srt` if there is also an `a.mp3`."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a folder.")
    names = dict(found)
    stems = Counter(name.with_suffix("") for name in names.values())
    owners: dict[Path, Path] = {}
    for path, name in names.items():
        stem = name.with_suffix("")
        target = out / f"{stem if stems[stem] == 1 else name}.{kind}"
        if owners.setdefault(target, path) != path:
            raise UserError(
                f"{owners[target]} and {path} would both be written to {target}. Name the folder "
                "above them, or transcribe them into two folders."
            )
    return {path: target for target, path in owners.items()}


def still_to_write(targets: dict[Path, Path]) -> dict[Path, Path]:
    """A transcript older than its recording is set aside, since a person may have corrected it."""
    for path, target in targets.items():
        # A recording that was moved or copied into place may keep its mtime, but not its ctime.
        if target.exists() and (written := target.stat().st_mtime_ns) < path.stat().st_ctime_ns:
            old = target.rename(f"{target}.{written}.old")
            note(f"{path} changed after it was transcribed. That transcript is now {old}.")
    missing = {path: target for path, target in targets.items() if not target.exists()}
    if there := len(targets) - len(missing):
        note(f"Left as they are: {there:,} transcripts that exist. --overwrite replaces them.")
    return missing


def write_files(transcripts: Transcripts, targets: dict[Path, Path], kind: str) -> None:
    with progress("Transcribing", len(targets)) as advance:
        for path, transcript in transcripts:
            with atomic_output(targets[path]) as aside:
                aside.write_text(render(path, transcript, kind), "utf-8", "surrogateescape")
            advance(1)


def as_one_text(transcripts: Transcripts, kind: str) -> Iterator[str]:
    """In parts, as they come. JSON is one array, which is closed even if a file was unreadable."""
    if kind != "json":
        yield from (render(path, transcript, kind) for path, transcript in transcripts)
        return
    opening = "["
    try:
        for path, transcript in transcripts:
            yield f"{opening}\n{render(path, transcript, kind).rstrip()}"
            opening = ","
    except UserError:
        yield "\n]\n" * (opening != "[")
        raise
    yield "\n]\n"


def render(path: Path, transcript: Transcript, kind: str) -> str:
    if kind == "tsv":
        return f"{_cell(str(path))}\t{_cell(transcript.text)}\n"
    if kind == "json":
        return json.dumps(_as_json(path, transcript), ensure_ascii=False) + "\n"
    return subtitles.render(transcript.segments, kind)


def _cell(text: str) -> str:
    """Only a leading quote needs quoting, so `cut -f2` gives other texts as they are."""
    cell = as_cell(text.translate(_SEPARATORS))
    return '"' + cell.replace('"', '""') + '"' if cell.startswith('"') else cell


def _as_json(path: Path, transcript: Transcript) -> dict[str, Any]:
    keys = ("duration_s", "text", "language", "confidence")
    return {
        "format_version": FORMAT_VERSION,
        "path": str(path),
        **_rounded({key: getattr(transcript, key) for key in keys}),
        "segments": [*map(_segment, transcript.segments)],
        "missed": [_rounded({"start_s": a, "end_s": b}) for a, b in transcript.missed],
    }


def _segment(segment: Segment) -> dict[str, Any]:
    keys = ("start_s", "end_s", "text", "language", "confidence")
    words = None if segment.words is None else [_rounded(w._asdict()) for w in segment.words]
    return {**_rounded({key: getattr(segment, key) for key in keys}), "words": words}


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    return {key: round(v, 3) if isinstance(v, float) else v for key, v in values.items()}
