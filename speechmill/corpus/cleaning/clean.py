"""Any manifests to one schema: text, language, ids and duplicates. Reads no audio."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from speechmill.base.errors import UserError
from speechmill.base.files import write_json
from speechmill.base.versions import READING_VERSION
from speechmill.corpus.cleaning.decisions import ReviewDecisions, read_decisions
from speechmill.corpus.cleaning.duplicates import Duplicates
from speechmill.corpus.cleaning.gathering import gathered, standard_rows
from speechmill.corpus.cleaning.restyling import IS_LABEL, restyle
from speechmill.corpus.label_report import read_label_reports
from speechmill.corpus.parts import Cutter
from speechmill.corpus.reading.fields import reject
from speechmill.corpus.reading.unread import passed_over_summary
from speechmill.corpus.schema import CLEANED, CLEANED_WITH_WEIGHT, FORMAT_VERSION, REJECTED
from speechmill.corpus.settings import CorpusSettings
from speechmill.text.cleaning import INDIC, clean_transcripts

PART_ROWS = 1 << 17
EXAMPLES = 5
EXAMPLE_CHARS = 300
_TAGS_REPORTED = 100
_BLANK = r"^[\s\p{Cf}]*$"

# Compressing the transcripts would cost a sixth more time, and they are tiny beside the audio.
WRITE_OPTIONS: dict[str, Any] = {
    "compression": {"sample_id": "snappy", "audio_path": "snappy", "audio_member": "snappy"},
    "use_dictionary": ["language", "split", "speaker", "source", "audio_path", "audio_root"],
    "write_statistics": False,
}


@dataclass
class _Tally:
    rows_in: Counter[str] = field(default_factory=Counter)  # By manifest.
    passed_over: list[str] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    repairs: Counter[str] = field(default_factory=Counter)
    unknown_tags: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))


def clean(settings: CorpusSettings, root: Path, out: Path, *, cache: Path | None = None) -> None:
    """Fills the empty folder `out` with `rows/`, `rejected/` and `report.json`."""
    tally, duplicates, undeclared, has_labels = _Tally(), Duplicates(), 0, False
    decisions = _open_decisions(settings, root)
    columns = CLEANED_WITH_WEIGHT if settings.source_weights() else CLEANED
    kept = Cutter(out / "rows", partial(_write, columns))
    rejects = Cutter(out / "rejected", partial(_write, REJECTED))
    frames = standard_rows(settings, root, cache, tally.rows_in, tally.passed_over)
    for rows in gathered(frames, PART_ROWS):
        rows, repairs = _clean_text(rows, settings, tally)
        rows = decisions.apply(duplicates.mark(rows))
        good = rows["reason"].is_null()
        _count(tally, rows, repairs)
        rejects.add(rows.select(REJECTED.names).filter(~good))
        kept.add(rows := rows.select(columns.names).filter(good))
        undeclared += rows["split"].null_count()
        has_labels = has_labels or rows.select(IS_LABEL.any()).item()
    if not tally.rows_in.total():
        named = ", ".join(source.path for source in settings.sources)
        raise UserError(f"The corpus is empty: there are no rows in {named}.")
    kept.finish(columns)
    rejects.finish(REJECTED)
    if has_labels and settings.restyle_labels:
        for change in restyle(out / "rows", partial(_write, columns)):
            tally.repairs["restyled"] += 1
            if len(tally.examples["restyled"]) < EXAMPLES:
                tally.examples["restyled"].append(change)

    rows_in, rejected = tally.rows_in.total(), tally.reasons.total()
    report = {
        "format_version": FORMAT_VERSION,
        "reading_version": READING_VERSION,
        "rows_in": rows_in,
        "kept": rows_in - rejected,
        "rejected": rejected,
        "by_source": tally.rows_in,
        "passed_over": passed_over_summary(tally.passed_over),
        "by_reason": dict(sorted(tally.reasons.items())),
        "by_repair": dict(sorted(tally.repairs.items())),
        "repair_examples": dict(sorted(tally.examples.items())),
        "unknown_tags": dict(sorted(tally.unknown_tags.most_common(_TAGS_REPORTED))),
        "undeclared": undeclared,
    }
    if labels := read_label_reports(settings, root):
        report["labels"] = labels
    if settings.decisions:
        report["decisions"] = decisions.report()
        decisions.save(out / "decisions.jsonl")
    write_json(out / "report.json", report)


def _open_decisions(settings: CorpusSettings, root: Path) -> ReviewDecisions:
    """A correction is cleaned as any transcript is, and leaves its row's language as it was."""
    decisions = read_decisions(settings, root)
    texts = pl.Series([decision.correction or "" for decision in decisions], dtype=pl.String)
    if decisions:
        scripts = pl.repeat("Other", len(texts), eager=True)
        changes = clean_transcripts(texts, scripts, settings.extra_markup, settings.keep_markup)
        texts = texts.scatter(changes.rows, changes.text).str.replace(_BLANK, "")
    return ReviewDecisions(decisions, texts.to_list())


def _clean_text(
    rows: pl.DataFrame, settings: CorpusSettings, tally: _Tally
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows, and for those that may have changed: `at`, `before`, and a flag for each repair."""
    script_of = {language.code: language.script for language in settings.language_table()}
    given, language = rows["transcript"], rows["language"]
    scripts = language.replace_strict(script_of, default="Other", return_dtype=pl.String)
    changes = clean_transcripts(given, scripts, settings.extra_markup, settings.keep_markup)
    tally.unknown_tags.update(changes.unknown_tags)
    at = changes.rows
    wrong = changes.wrong_script.is_not_null()
    repairs = pl.DataFrame(
        {"at": at, "before": given.gather(at), "was": language.gather(at), **changes.repairs}
    )

    gone = changes.text.str.contains(_BLANK)
    empty = (given.str.len_bytes() == 0).scatter(at, gone)
    # A row with nothing left is rejected with the text that it had.
    rows = rows.with_columns(
        given.clone().scatter(at, repairs["before"].zip_with(gone, changes.text))
    )
    if settings.sources[0].needs_text:
        rows = reject(rows, empty, "empty_transcript", "no text is left")
    else:
        rows = rows.with_columns(rows["transcript"].clone().scatter(empty.arg_true(), ""))
    at, script = at[wrong.to_numpy()], changes.wrong_script.drop_nulls()
    if settings.wrong_script == "relabel":
        usual = script.replace({name: code for name, (_, code) in INDIC.items()})
        rows = rows.with_columns(language.clone().scatter(at, usual))
        repairs = repairs.with_columns(relabelled=wrong)
    elif settings.wrong_script == "reject":
        rows = rows.with_columns(script=pl.lit(None, pl.String))
        rows = rows.with_columns(rows["script"].scatter(at, script))
        detail = pl.format("written in {}", "script")
        rows = reject(rows, pl.col("script").is_not_null(), "wrong_script", detail)
    return rows, repairs


def _count(tally: _Tally, rows: pl.DataFrame, repairs: pl.DataFrame) -> None:
    tally.reasons.update(dict(rows["reason"].drop_nulls().value_counts().rows()))
    repairs = repairs.filter(rows["reason"].is_null().gather(repairs["at"]))
    for name in repairs.columns[3:]:
        made = repairs.filter(name)
        if made.is_empty():
            continue
        tally.repairs[name] += len(made)
        for repair in made.head(EXAMPLES - len(tally.examples[name])).iter_rows(named=True):
            row = rows.row(repair["at"], named=True)
            before, after = repair["before"][:EXAMPLE_CHARS], row["transcript"][:EXAMPLE_CHARS]
            if name == "relabelled":
                before, after = f"{repair['was']}: {after}", f"{row['language']}: {after}"
            tally.examples[name].append(
                {"source": row["source"], "row": row["row"], "before": before, "after": after}
            )


def _write(schema: pa.Schema, rows: pl.DataFrame, path: Path) -> None:
    # Polars' string views go out uncopied. With no Arrow schema stored, they read back as strings.
    table = rows.select(schema.names).to_arrow(compat_level=pl.CompatLevel.newest())
    with pq.ParquetWriter(path, table.schema, store_schema=False, **WRITE_OPTIONS) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(schema.metadata)
