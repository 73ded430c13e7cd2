"""Decides which flagged training rows are dropped, and which take the model's own transcript."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from tokenizers import Tokenizer

from speechmill.corpus.relabelled import RELABELLED, AuditChanges
from speechmill.params.auditing import AuditSettings
from speechmill.text.tokenizers import unknown_id

# The audio of these is sound, and in the row's language.
_OF_THE_TEXT = ("other_text", "words_missing", "words_added", "wrong_word")
_AT_ONCE = 10_000


def decide(
    audit: Path, settings: AuditSettings, tokenizer: Tokenizer, reviewed: Collection[str]
) -> AuditChanges:
    """A row that a person has `reviewed` stays as it is, and so does any outside training."""
    text, hypothesis = pl.col("transcript"), pl.col("hypothesis")
    # Many stock CTC models write capitals.
    shouts = (hypothesis == hypothesis.str.to_uppercase()) & (text != text.str.to_uppercase())
    flagged = (
        pl.scan_parquet(audit, glob=False)
        .filter("flagged", ~pl.col("reason").is_in(settings.keep), split="train")
        .filter(~pl.col("sample_id").is_in([*reviewed]))
        .select(
            "row",
            transcript=pl.when(shouts).then(hypothesis.str.to_lowercase()).otherwise(hypothesis),
            is_mended=pl.col("reason").is_in(_OF_THE_TEXT)
            & pl.col("duplicate_of").is_null()
            & (settings.action == "relabel"),
        )
        .sort("row")
        .collect()
    )
    tables, unknown = [RELABELLED.empty_table()], unknown_id(tokenizer)
    for rows in flagged.filter("is_mended").iter_slices(_AT_ONCE):
        texts = rows["transcript"].to_list()
        spelt = [row.ids for row in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        table = pa.table([rows["row"].to_list(), texts, [*map(len, spelt)]], schema=RELABELLED)
        tables.append(table.filter([bool(ids) and unknown not in ids for ids in spelt]))
    relabelled = pa.concat_tables(tables)
    return AuditChanges(np.setdiff1d(flagged["row"], relabelled["row"].to_numpy()), relabelled)
