"""Plants faults in a corpus's transcripts, and trains on the result, for the audit's benchmarks."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
import yaml

from benchmarks.real_speech import NAME, cpu_minutes, open_corpus, score_export, write_project
from speechmill.base.files import read_json, write_json

FAULTS = ("other_text", "words_missing", "words_added")
ALL_FAULTS = (*FAULTS, "wrong_word")


def spoil(rows: pl.DataFrame, share: float, faults: Sequence[str], seed: int = 0) -> pl.DataFrame:
    """Gives `share` of the rows each of `faults` in turn, and names it in the column `fault`."""
    rng, true = random.Random(seed), rows["transcript"].to_list()
    texts, planted = [*true], ["none"] * len(true)
    vocabulary = [word for text in true for word in text.split()]
    count = 0
    for at in rng.sample(range(len(true)), len(true)):
        fault, words = faults[count % len(faults)], true[at].split()
        if count == round(share * len(true)):
            break
        if fault == "other_text":
            words = rng.choice([text for text in true if text != true[at]]).split()
        elif fault == "words_added":
            place = rng.randint(0, len(words))
            words[place:place] = rng.choices(vocabulary, k=3)
        elif fault == "wrong_word":
            place = rng.randrange(len(words))
            words[place] = rng.choice([word for word in vocabulary if word != words[place]])
        elif half := len(words) // 2:
            words = rng.choice([words[:half], words[-half:]])
        else:
            continue
        texts[at], planted[at], count = " ".join(words), fault, count + 1
    return rows.with_columns(transcript=pl.Series(texts), fault=pl.Series(planted))


def spoil_training_rows(
    source: Path, share: float, faults: Sequence[str], most: int | None
) -> pl.DataFrame:
    """`most` rows of each split, or all."""
    rows = pl.read_parquet(source).filter(pl.int_range(pl.len()).over("split") < (most or 1 << 62))
    held_out = rows.filter(pl.col("split") != "train").with_columns(fault=pl.lit("none"))
    return pl.concat([spoil(rows.filter(split="train"), share, faults), held_out])


def folder_name(share: float, faults: Sequence[str]) -> str:
    return f"{'+'.join(faults)}-{share:g}"


def train(
    root: Path,
    rows: pl.DataFrame,
    audio_root: Path,
    recipe: str,
    epochs: float | None,
    audit: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """The test scores, and each stage's CPU minutes. It goes on from where a kill left it."""
    entry = {"recipe": recipe, "train": {"epochs": epochs} if epochs else {}}
    source = {"path": "manifest.parquet", "audio_root": str(audio_root.resolve())}
    write_project(root, {"sources": [source]}, entry)
    if audit is not None:
        with (root / "params.yaml").open("a") as params:
            yaml.safe_dump({"audit": {NAME: audit}}, params)
    rows.write_parquet(root / "manifest.parquet")
    file = root / "cpu_minutes.json"
    minutes = read_json(file) if file.exists() else {}
    for stage in ("lengths", *["audit"] * (audit is not None), "train"):
        minutes[stage] = max(minutes.get(stage, 0), cpu_minutes(root, stage))
        write_json(file, minutes)
    corpus = open_corpus(root)  # The `evaluate` stage would score the base model too.
    test = corpus.utterances(corpus.rows("test"))
    return {**score_export(root / "data/models" / NAME, recipe, test), "cpu_minutes": minutes}
