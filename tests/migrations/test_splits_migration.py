"""The corpus of an older project is built by hand here, with its splits in `kept/` alone."""

import json
import shutil
from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import soundfile

from speechmill.corpus.hashing import stable_points
from speechmill.corpus.settings import CorpusSettings
from speechmill.migrations import splits as migration
from speechmill.stages import clean, index

# Its one recording is in all three splits, which would never be drawn now.
OLD = ["train", "test", "train", "dev", "train", "test"] * 4


@pytest.fixture
def root(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 8000 * 24), 8000
    )
    rows = pl.DataFrame(
        {"sample_id": f"u{n}", "transcript": f"n {n}", "start_s": float(n), "split": split}
        for n, split in enumerate(OLD)
    ).with_columns(
        duration_s=1.0,
        language=pl.lit("en"),
        audio_path=pl.lit("a.wav"),
        speaker=pl.lit(None, pl.String),
    )
    rows.drop("split").write_parquet(tmp_path / "m.parquet")
    (tmp_path / "data/corpus/kept").mkdir(parents=True)
    rows.with_columns(audio_offset=0).write_parquet(
        tmp_path / "data/corpus/kept/part-00000.parquet"
    )
    (tmp_path / "params.yaml").write_text("corpus: {split_method: hashed}  # mine\n")
    return tmp_path


def splits_now(root):
    params = SimpleNamespace(corpus=CorpusSettings(sources=["m.parquet"], workers=1))
    with chdir(root):
        clean.run(params)
        index.run(params)
    return pl.read_parquet(root / "data/corpus/kept")["split"].to_list()


@pytest.mark.slow
@pytest.mark.parametrize("most_listed", [10, 1000])
def test_hashed_splits_are_kept_and_then_follow_the_audio(root, monkeypatch, most_listed):
    monkeypatch.setattr(migration, "_MOST_LISTED", most_listed)
    migration.migrate(root)
    migration.migrate(root)
    assert (root / "params.yaml").read_text() == "corpus: {split_method: stored}  # mine\n"
    assert splits_now(root) == OLD
    rows = pl.read_parquet(root / "m.parquet")
    rows.with_columns(pl.col("sample_id", "transcript").reverse()).write_parquet(root / "m.parquet")
    assert splits_now(root) == OLD


def test_splits_that_were_stored_by_id_are_kept_in_a_clone_with_no_corpus(root):
    ids = stable_points(pl.read_parquet(root / "m.parquet")["sample_id"])
    codes = pl.Series([("train", "dev", "test").index(split) for split in OLD], dtype=pl.Int8)
    about = {"speechmill": json.dumps({"format_version": 1, "closed": []})}
    rows = pl.DataFrame({"id": ids, "split": codes}).with_columns(speaker_held_out=False)
    rows.write_parquet(root / "splits.parquet", metadata=about)
    shutil.rmtree(root / "data")
    migration.migrate(root)
    assert splits_now(root) == OLD
