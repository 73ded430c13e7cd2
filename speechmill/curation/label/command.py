"""`speechmill label`: transcribes audio that has no text, and writes the result as a source."""

import heapq
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from speechmill.audio.reader import AudioError
from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.corpus.opening import OpenSource, open_source
from speechmill.corpus.rows import Rows
from speechmill.corpus.settings import LONGEST_RECORDING_S, UNDETERMINED, CorpusSettings
from speechmill.corpus.store import Corpus, Utterance
from speechmill.curation.label.recordings import (
    Label,
    LabelOptions,
    as_label,
    filtered,
    label_recordings,
)
from speechmill.curation.new_source import NewSource, new_source, require_room
from speechmill.inference.passes import resumable
from speechmill.inference.runner import Runner
from speechmill.inference.tracks import on_track

_SCRATCH = ".speechmill-labelling"
NO_REFERENCE = {
    "reason": "no_reference",
    "detail": "it is a dev or test row, and a model's label is never a reference; to label it for "
    "training, make it a train row of the source",
}
SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        "transcript": pa.string(),
        "language": pa.string(),
        "confidence": pa.float64(),
        "labelled_by": pa.string(),  # Null where the text is the source's own.
        "speaker": pa.string(),
        "split": pa.string(),
        "start_s": pa.float64(),
        "duration_s": pa.float64(),
        "channel": pa.int64(),
        "audio_path": pa.string(),
        "tar_path": pa.string(),
        "tar_offset_data": pa.int64(),
        "tar_nbytes": pa.int64(),
    }
)
_Labelled = tuple[Utterance, list[Label]]


def label_source(
    runner: Runner,
    settings: CorpusSettings,
    out: Path,
    options: LabelOptions,
    track: str | None = None,
) -> NewSource:
    """New labels replace the earlier ones in `out`, and no other file. A killed run goes on."""
    runner.model.require_recogniser()
    where = settings.sources[0].path
    _require_apart(where, out)
    require_room(out, "label")
    settings = settings.as_given(max_duration_s=LONGEST_RECORDING_S)
    with (
        resumable(out / _SCRATCH) as scratch,
        open_source(settings, where, Path.cwd(), scratch, needs_text=False) as source,
    ):
        train, held_out = _by_split(source.corpus)
        recordings, lost = _on_track(train, track, source.folder) if track else (train, [])
        found = label_recordings(runner, recordings, options, scratch / "pass")
        rows = heapq.merge(found, lost, _as_given(held_out), key=lambda row: row[0].row)
        with new_source(out, scratch, "label", SCHEMA) as labels:
            copy_rejected(source, labels)
            labelled = _write(rows, source, options, labels)
            if not labelled and (train or not labels.rows):
                labels.failure = f"Nothing in {where} could be labelled."
    if labels.failure:
        raise UserError(labels.failure)
    return labels


def _require_apart(where: str, out: Path) -> None:
    source = Path(where).resolve()
    if out.resolve().is_relative_to(source):
        raise UserError(
            f"{out} is inside the source, which would then be read as these labels. Choose "
            "another --out."
        )
    if source.parent == out.resolve() and source.name == "manifest.parquet":
        raise UserError(f"The labels would replace their source, {where}. Choose another --out.")


def _by_split(corpus: Corpus) -> tuple[Rows, Rows]:
    """The rows to label, and the dev and test rows."""
    held = np.concatenate([pc.not_equal(b["split"], "train") for b in corpus.scan(["split"])])
    train, held_out = (Rows(corpus, np.flatnonzero(mask)) for mask in (~held, held))
    if held_out:
        note(f"{len(held_out):,} dev and test rows are not labelled: they need their own text.")
    return train, held_out


def _on_track(rows: Rows, track: str, folder: Path) -> tuple[Sequence[Utterance], list[_Labelled]]:
    """The rows that have the track, on a copy of it, and the others with their reason."""
    moved, lost = [], []
    for row in rows:
        try:
            moved.append(on_track(row, track, folder / f"track-{row.row}.flac"))
        except AudioError as error:
            lost.append((row, [as_label(row, {"reason": error.reason, "detail": str(error)})]))
    return moved, lost


def _as_given(held_out: Rows) -> Iterator[_Labelled]:
    """With full confidence, so that no filter on it drops a test row."""
    for row in held_out:
        language = None if row.language == UNDETERMINED else row.language
        given = {"transcript": row.transcript, "language": language, "confidence": 1.0}
        yield row, [as_label(row, given if row.transcript else NO_REFERENCE)]


def copy_rejected(source: OpenSource, labels: NewSource) -> None:
    for part in sorted((source.folder / "rejected").glob("*.parquet")):
        with pq.ParquetFile(part) as file:
            for batch in file.iter_batches(columns=["sample_id", "audio_path", "reason", "detail"]):
                for row in batch.to_pylist():
                    labels.reject(**row)


def _write(
    rows: Iterator[_Labelled], source: OpenSource, options: LabelOptions, labels: NewSource
) -> int:
    """Returns how many of the model's labels were kept."""
    splits = {int(row): split for split in ("dev", "test") for row in source.corpus.rows(split)}
    labelled = 0
    for utterance, found in rows:
        split = splits.get(utterance.row, "train")
        for row in (filtered(label, options) for label in found):
            if row.get("reason"):
                about = {key: value for key, value in row.items() if value is not None}
                labels.reject(**about, audio_path=str(utterance.audio_path))
            else:
                if split == "train":
                    row["labelled_by"], labelled = options.model_name, labelled + 1
                audio = audio_columns(utterance, source, labels)
                labels.keep({**row, **audio, "speaker": utterance.speaker, "split": split})
    return labelled


def audio_columns(utterance: Utterance, source: OpenSource, labels: NewSource) -> dict[str, Any]:
    path, channel = utterance.audio_path, {"channel": utterance.channel}
    is_copy = path.is_relative_to(source.folder.absolute())
    name = labels.add_audio(path) if is_copy else str(path)
    if not utterance.audio_offset and utterance.audio_check is None:
        return {"audio_path": name, **channel}
    place = {"tar_offset_data": utterance.audio_offset, "tar_nbytes": utterance.audio_size}
    return {"tar_path": name, **place, **channel}
