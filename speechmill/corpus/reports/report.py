"""The account of a corpus: every row kept or rejected, and what the kept ones add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from speechmill.base.errors import UserError
from speechmill.base.files import read_json, write_json
from speechmill.corpus.cleaning import decisions, filtering
from speechmill.corpus.cleaning.clean import EXAMPLE_CHARS, EXAMPLES
from speechmill.corpus.label_report import describe_labels
from speechmill.corpus.parts import read_part, read_together
from speechmill.corpus.reports.html import write_html
from speechmill.corpus.reports.overlap import find_overlap
from speechmill.corpus.schema import FORMAT_VERSION, SPLITS
from speechmill.corpus.settings import CorpusSettings

MIN_ROWS_FOR_REJECT_RATE = 100
# Rows that the user asked to leave out, or that no split can take.
NO_FAULT = (filtering.REASON, decisions.REASON, "held_out_speaker", "machine_label")
_BINS = 30
_REJECTS_SHOWN = 200  # For each reason.
_FEW = 5  # A split of fewer rows is not expected to be near its share.


class CorpusRefused(UserError):
    """Raised once the rejects and both reports are written, so that a caller can keep them."""


def write_report(
    cleaned: Path,
    corpus: Path,
    settings: CorpusSettings,
    index_repairs: dict[str, int],
    root: Path | None,
    hashes: dict[str, str],
) -> dict[str, Any]:
    """Writes `report.json` and `report.html` beside `kept/` and `rejected/` in `corpus`.

    With `root`, where audio paths start, it also looks for test's audio in train. `hashes` name
    the corpus.
    """
    first = read_json(cleaned / "report.json", format_version=FORMAT_VERSION)
    parts = read_together(corpus / "kept")
    reasons, examples = _rejects(read_together(corpus / "rejected"))
    totals = _totals(parts)
    repairs = Counter(first["by_repair"]) + Counter(index_repairs)
    report = {
        "format_version": FORMAT_VERSION,
        "reading_version": first["reading_version"],
        **hashes,
        "rows_in": first["rows_in"],
        "kept": sum(totals["by_split"].values()),
        "rejected": reasons.total(),
        "by_reason": _largest_first(reasons),
        "by_repair": _largest_first(repairs),
        "unknown_tags": _largest_first(Counter(first["unknown_tags"])),
        **totals,
        "by_source": first["by_source"],
        "passed_over": first["passed_over"],
        "overlap": find_overlap(parts, corpus, root),
        "reject_examples": examples,
        "repair_examples": first["repair_examples"],
    }
    report["warnings"] = [*_split_warnings(report, settings, bool(first["undeclared"]))]
    if "labels" in first:
        report["labels"] = first["labels"]
        report["warnings"] += (
            f"Under half of the hours of {each['path']} were kept. The report says why."
            for each in first["labels"]
            if 2 * each["hours_kept"] < each["hours_in"]
        )
    if "decisions" in first:
        report["decisions"] = first["decisions"]
        report["warnings"] += decisions.describe_unused(first["decisions"])
    if report["rows_in"] != report["kept"] + report["rejected"]:
        raise RuntimeError(
            f"Rows were lost: {first['rows_in']} in, {report['kept']} kept, {reasons}"
        )
    write_json(corpus / "report.json", report)
    write_html(report, corpus / "report.html")
    _refuse_if_unusable(report, settings.max_reject_rate)
    return report


def format_summary(report: dict[str, Any]) -> str:
    """A few lines for a terminal."""
    lines = [
        f"{report['rows_in']:,} rows in: {report['kept']:,} kept ({report['hours']:,.2f} hours), "
        f"{report['rejected']:,} rejected."
    ]
    for title, key in (
        ("Languages", "by_language"),
        ("Splits", "by_split"),
        ("Repairs", "by_repair"),
    ):
        if counts := ", ".join(f"{name} {count:,}" for name, count in report[key].items()):
            lines.append(f"{title}: {counts}")
    lines += map(describe_labels, report.get("labels", ()))
    if tags := list(report["unknown_tags"].items())[:EXAMPLES]:
        counts = ", ".join(f"{tag} {count:,}" for tag, count in tags if tag.isprintable())
        lines.append(f"Unknown tags, removed: {counts}. keep_markup keeps those that it lists.")
    if made := report.get("decisions"):
        lines.append(
            "Decisions: {keep:,} kept, {drop:,} dropped, {correct:,} corrected".format_map(made)
        )
    if report["rejected"]:
        lines += ["Rejects:", *(f"  {line}" for line in _describe_reasons(report))]
    for name, overlap in report["overlap"].items():
        if overlap["shared"]:
            lines.append(
                f"{overlap['shared']:,} of {overlap['in_test']:,} test {name} are also in train."
            )
    return "\n".join([*lines, *(f"warning: {text}" for text in report["warnings"])])


def _largest_first(counts: Counter[str]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def _rejects(parts: list[list[Path]]) -> tuple[Counter[str], dict[str, list[dict[str, Any]]]]:
    reasons: Counter[str] = Counter()
    examples: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for part in parts:
        rows = read_part(part)
        reasons.update(dict(rows["reason"].value_counts().rows()))
        few = rows.group_by("reason").head(_REJECTS_SHOWN)
        for row in few.with_columns(pl.col(pl.String).str.head(EXAMPLE_CHARS)).to_dicts():
            if len(shown := examples[row.pop("reason")]) < _REJECTS_SHOWN:
                shown.append(row)
    return reasons, {reason: examples[reason] for reason in _largest_first(reasons)}


def _totals(parts: list[list[Path]]) -> dict[str, Any]:
    rows: Counter[tuple[str, str]] = Counter()
    microseconds: Counter[tuple[str, str]] = Counter()  # Whole numbers sum alike in any order.
    tenths: Counter[int] = Counter()
    duration = pl.col("duration_s")
    for part in parts:
        kept = read_part(part, ["language", "split", "duration_s"])
        sums = kept.group_by("language", "split").agg(
            pl.len(), (duration * 1e6).cast(pl.Int64).sum()
        )
        for language, split, count, total in sums.rows():
            rows[language, split] += count
            microseconds[language, split] += total
        tenths.update(
            dict((kept["duration_s"].drop_nulls() * 10).cast(pl.Int64).value_counts().rows())
        )

    codes = sorted({language for language, _ in rows})
    hours = {key: total / 3.6e9 for key, total in microseconds.items()}
    longest = max(tenths, default=0)
    width = longest // _BINS + 1
    histogram = np.bincount(np.array(list(tenths), int) // width, list(tenths.values()), 1)
    return {
        "hours": round(microseconds.total() / 3.6e9, 6),
        "by_language": {code: sum(rows[code, split] for split in SPLITS) for code in codes},
        "by_split": {split: sum(rows[code, split] for code in codes) for split in SPLITS},
        "languages": {
            code: {
                split: {"rows": rows[code, split], "hours": round(hours.get((code, split), 0), 6)}
                for split in SPLITS
            }
            for code in codes
        },
        "duration_histogram": {
            "edges": [step * width / 10 for step in range(len(histogram) + 1)],
            "counts": histogram.astype(int).tolist(),
        },
    }


def _split_warnings(report: dict[str, Any], settings: CorpusSettings, drawn: bool) -> Iterator[str]:
    """`drawn` is whether any row declared no split."""
    for split, share in (("dev", settings.dev_share), ("test", settings.test_share)):
        rows = report["by_split"][split]
        lacking = [code for code, sizes in report["languages"].items() if not sizes[split]["rows"]]
        if lacking and (rows or (drawn and share)):
            yield f"There are no {split} rows of {', '.join(lacking)}."
        wanted = share * report["kept"]
        is_full = rows >= settings.max_held_out / 2
        if drawn and wanted >= _FEW and (rows > 2 * wanted or (rows < wanted / 2 and not is_full)):
            got = rows / report["kept"]
            yield f"{split} has {got:.1%} of the rows, though {share:.1%} was asked."


def _describe_reasons(report: dict[str, Any]) -> list[str]:
    lines = []
    for reason, count in report["by_reason"].items():
        first = report["reject_examples"][reason][0]
        detail = first["detail"] or ""
        if reason.endswith("_audio") and first["audio_path"]:
            detail = f"{first['audio_path']}: {detail}"
        # A manifest's text must not reach a terminal as control codes.
        detail = "".join(filter(str.isprintable, detail))
        lines.append(f"{reason} {count:,}, as at {first['source']}, row {first['row']}: {detail}")
    return lines


def _refuse_if_unusable(report: dict[str, Any], max_reject_rate: float) -> None:
    asked = sum(report["by_reason"].get(key, 0) for key in NO_FAULT)
    rows_in, rejected = report["rows_in"] - asked, report["rejected"] - asked
    if not report["kept"]:
        problem = f"The corpus is empty: all {report['rows_in']:,} rows were rejected."
    elif rows_in >= MIN_ROWS_FOR_REJECT_RATE and rejected / rows_in > max_reject_rate:
        problem = (
            f"{rejected:,} of {rows_in:,} rows ({rejected / rows_in:.1%}) were rejected, and the "
            f"limit is {max_reject_rate:.1%}. Mend them, or raise max_reject_rate."
        )
    else:
        return
    raise CorpusRefused(
        "\n  ".join([f"{problem} The top reasons:", *_describe_reasons(report)[:3]])
    )
