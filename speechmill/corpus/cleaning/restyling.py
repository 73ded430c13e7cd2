"""Brings model-labelled rows to the style of the rows that people wrote, language by language."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

from speechmill.corpus.hashing import stable_points
from speechmill.corpus.parts import read_part
from speechmill.corpus.reading.formats.parquet import UNNAMED_LABELLER

_FEWEST, _SAMPLED = 5, 20_000  # People's transcripts of one language.
# Projects have trained on the labels that name no model, so those stay as they are.
IS_LABEL = pl.col("labelled_by") != UNNAMED_LABELLER


def restyle(folder: Path, write: Callable[[pl.DataFrame, Path], None]) -> Iterator[dict[str, Any]]:
    """Rewrites the parts of cleaned rows in place. Yields each change, for the report."""
    from speechmill.text.style import Style  # Its number words are slow to import.

    parts = sorted(folder.glob("*.parquet"))
    samples = _sample(parts).group_by("language").agg("transcript").rows()
    styles = {code: Style.of(texts, code) for code, texts in samples if len(texts) >= _FEWEST}
    for part in parts:
        chosen = IS_LABEL & pl.col("language").is_in([*styles]) & (pl.col("transcript") != "")
        rows = read_part(part)
        if not len(at := rows.select(chosen.arg_true()).to_series()):
            continue
        texts, labels = [], rows[at].select("source", "row", "language", "transcript")
        for source, row, code, before in labels.rows():
            texts.append(after := styles[code].rewrite(before))
            if after != before:
                yield {"source": source, "row": row, "before": before, "after": after}
        write(rows.with_columns(rows["transcript"].scatter(at, texts)), part)


def _sample(parts: list[Path]) -> pl.DataFrame:
    """By the texts' hashes, so that it hardly changes as the corpus grows."""
    kept: list[pl.DataFrame] = []
    for part in parts:
        rows = read_part(part, ["language", "transcript", "labelled_by"])
        rows = rows.filter(pl.col("labelled_by").is_null(), pl.col("transcript") != "")
        rows = pl.concat([*kept, rows.with_columns(point=stable_points(rows["transcript"]))])
        kept = [rows.sort("point").filter(pl.int_range(pl.len()).over("language") < _SAMPLED)]
    return kept[0]
