"""The `label` stage's work on one source: a manifest of its labels, and an account of its hours."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa
from rapidfuzz.distance import Levenshtein

from speechmill.base.errors import UserError
from speechmill.base.files import write_json
from speechmill.base.paths import CACHE, LABELS, ROOT
from speechmill.base.s3.settings import BucketError
from speechmill.corpus.label_report import LABELS_REPORT, describe_labels
from speechmill.corpus.opening import OpenSource, open_source
from speechmill.corpus.parts import read_part
from speechmill.corpus.reading.texts_beside import TextsBeside
from speechmill.corpus.rows import Rows
from speechmill.corpus.settings import UNDETERMINED, CorpusSettings
from speechmill.corpus.source import LabelSettings
from speechmill.corpus.store import Utterance
from speechmill.curation.align.text import read_text
from speechmill.curation.label.command import NO_REFERENCE, SCHEMA, audio_columns, copy_rejected
from speechmill.curation.label.recordings import Label, LabelOptions, filtered
from speechmill.curation.label.store import COPY, LabelStore, open_store
from speechmill.curation.label.stored_passes import Recording, StoredPasses, whole
from speechmill.curation.new_source import FORMAT_VERSION, NewSource, new_source
from speechmill.inference.passes import resumable
from speechmill.inference.runner import Runner
from speechmill.modeling.opening import open_model
from speechmill.params.entry import EvaluateSettings, ModelSettings
from speechmill.text.normalize import normalize
from speechmill.text.numbers.spoken import spell_out
from speechmill.text.terms import read_terms

_SCHEMA = SCHEMA.append(pa.field("recording_id", pa.string()))
_NO_LANGUAGE = {
    "reason": "missing_language",
    "detail": 'it has a text, and using that needs a language: give the source a "language"',
}


class _Row(NamedTuple):
    """A row of the source, with either a recording for the model or its one label."""

    utterance: Utterance
    declared: dict[str, Any]  # Its `split`, `labelled_by` and `recording_id`.
    work: Recording | Label


def label_new_recordings(
    settings: CorpusSettings, number: int, entry: ModelSettings | None, out: Path
) -> None:
    """Makes `out` from that source of the corpus, on the ranks of `entry`."""
    asked, path = settings.sources_to_label()[number], settings.sources[number].path
    recordings, texts = settings.for_recordings(number), TextsBeside(settings.language_table())
    longest_s = min(asked.max_seconds, settings.max_duration_s)
    options = LabelOptions(asked.model, asked.languages, asked.min_confidence, longest_s)
    where, home = f"params.yaml, corpus.sources.{number}.label", CACHE / "labelling" / str(number)
    runner = _runner(asked.model, f"{where}.model", entry, asked.beams)
    runner = replace(runner, terms=read_terms(ROOT / asked.terms if asked.terms else None))
    second = _runner(asked.agree_with, f"{where}.agree_with", entry) if asked.agree_with else None
    with (
        open_store() as store,
        resumable(home / "scratch") as scratch,
        open_source(recordings, path, ROOT, scratch, needs_text=False, cache=home) as source,
    ):

        def rows() -> Iterator[_Row]:
            for utterance, declared in _with_declared(source):
                work = _work(utterance, declared["split"], settings.max_duration_s, texts, store)
                yield _Row(utterance, declared, work)

        passes = StoredPasses(store, runner, second, options, scratch)
        passes.fill(lambda: (row.work for row in rows() if isinstance(row.work, Recording)))
        out.mkdir()
        with (
            new_source(out, scratch, "label", _SCHEMA) as labels,
            (out / COPY).open("w", encoding="utf-8") as copy,
        ):
            copy_rejected(source, labels)
            account = _Account()
            for row in rows():
                found = _labels(row, passes, asked, copy)
                account.add(row, found)
                _write(row, found, source, labels, LABELS / str(number))
    report = {"path": path, "model": asked.model, **account.report(labels)}
    write_json(out / LABELS_REPORT, {"format_version": FORMAT_VERSION, **report})
    print(describe_labels(report))


def _runner(model: str, where: str, entry: ModelSettings | None, beams: int = 1) -> Runner:
    found = open_model(model, where=where)
    found.require_recogniser()
    batch = {"batch_seconds": entry.evaluate.batch_seconds} if entry else {}
    evaluate = EvaluateSettings(beams=beams, **batch)
    train = entry.train if entry else None
    return Runner.open(str(found.folder), found.recipe, evaluate=evaluate, train=train)


def _with_declared(source: OpenSource) -> Iterator[tuple[Utterance, dict[str, Any]]]:
    """The corpus calls a row train whether or not it was declared so. The cleaned rows can tell."""
    columns = ["sample_id", "split", "labelled_by", "recording_id"]
    parts = sorted((source.cleaned / "rows").glob("*.parquet"))
    cleaned = (row for part in parts for row in read_part(part, columns).iter_rows(named=True))
    for utterance in Rows(source.corpus, np.arange(len(source.corpus))):
        yield utterance, next(row for row in cleaned if row.pop("sample_id") == utterance.sample_id)


def _work(
    row: Utterance, split: str | None, longest_s: float, texts: TextsBeside, store: LabelStore
) -> Recording | Label:
    """A person's text is never replaced by a model's, and a model's is never a reference."""
    beside = texts.all(row.audio_path) if not row.audio_offset and row.start_s is None else []
    if row.language == UNDETERMINED and (beside or row.transcript):
        return whole(row, **_NO_LANGUAGE)
    if beside and (file := texts.best(row.audio_path, row.language)):
        try:
            return Recording(row, store.content_of(row), read_text(file))
        except BucketError:
            raise
        except UserError as error:
            detail = str(error).replace(f"{file.parent}/", "")  # Or it would differ by machine.
            return whole(row, reason="unusable_text", detail=detail)
    if not row.transcript:
        is_held_out = split in ("dev", "test")
        return whole(row, **NO_REFERENCE) if is_held_out else Recording(row, store.content_of(row))
    if row.duration_s > longest_s:
        return Recording(row, store.content_of(row), {1: row.transcript})
    return whole(row, transcript=row.transcript, language=row.language, confidence=1.0)


def _labels(row: _Row, passes: StoredPasses, asked: LabelSettings, copy: TextIO) -> list[Label]:
    """After the filter."""
    work, store = row.work, passes.store
    if not isinstance(work, Recording):
        return [work]
    copy.write(store.line(key := passes.key(work)))
    found: list[Label] = store[key]
    if work.lines:
        return found
    if passes.second:
        copy.write(store.line(key := passes.second_key(work)))
        usable = [label for label in found if not label.get("reason")]
        for label, text in zip(usable, store[key], strict=True):
            if _disagreement(label, text) > asked.max_disagreement:
                label |= {"reason": "disagreement", "detail": f"{asked.agree_with} wrote: {text}"}
    own = {"labelled_by": asked.model, "split": "train"}
    return [filtered(label, passes.options) | own for label in found]


def _disagreement(label: Label, text: str) -> float:
    """The share of characters that differ, whatever the case, punctuation and way with numbers."""
    code = label["language"]
    ours, theirs = (normalize(spell_out(one, code), code) for one in (label["transcript"], text))
    return Levenshtein.normalized_distance(ours, theirs)


def _write(row: _Row, found: list[Label], source: OpenSource, labels: NewSource, out: Path) -> None:
    recording, root = row.utterance, ROOT.absolute()
    for label in found:
        label["sample_id"] = recording.sample_id + label["sample_id"]
        if label.get("reason"):
            labels.reject(**{key: value for key, value in label.items() if value is not None})
            continue
        audio = audio_columns(recording, source, labels)
        # From the project's root, so that a clone and an experiment write the same bytes.
        name = "audio_path" if "audio_path" in audio else "tar_path"
        if recording.audio_path in labels.copies:
            audio[name] = str(out / audio[name])
        elif recording.audio_path.is_relative_to(root):
            audio[name] = str(recording.audio_path.relative_to(root))
        labels.keep({**row.declared, **label, **audio, "speaker": recording.speaker})


class _Account:
    """Every second that came in is kept in one of three ways, or has a reason."""

    def __init__(self) -> None:
        self._recordings, self._seconds = 0, 0.0
        self._kept: Counter[str] = Counter()  # In milliseconds.
        self._left_out: Counter[str] = Counter()

    def add(self, row: _Row, labels: list[Label]) -> None:
        self._recordings += 1
        self._seconds += row.utterance.duration_s
        how = "as_given"
        if isinstance(row.work, Recording):
            how = "aligned" if row.work.lines else "model_labelled"
        rest_ms = round(1000 * row.utterance.duration_s)
        for label in labels:
            tally = self._left_out if label.get("reason") else self._kept
            tally[label.get("reason") or how] += (ms := round(1000 * label.get("duration_s", 0)))
            rest_ms -= ms
        self._left_out["not_in_text" if how == "aligned" else "pauses"] += max(rest_ms, 0)

    def report(self, labels: NewSource) -> dict[str, Any]:
        reasons = sorted({*+self._left_out, *labels.reasons}, key=lambda r: (-self._left_out[r], r))
        return {
            "recordings": self._recordings,
            "hours_in": round(self._seconds / 3600, 6),
            "hours_kept": _hours(self._kept.total()),
            "kept": {how: _hours(ms) for how, ms in self._kept.most_common()},
            "left_out": {
                reason: {"hours": _hours(self._left_out[reason]), "rows": labels.reasons[reason]}
                for reason in reasons
            },
        }


def _hours(milliseconds: int) -> float:
    return round(milliseconds / 3.6e6, 6)
