"""Decides each row's split once, near the asked shares, and remembers it. See docs/splits.md."""

import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output
from speechmill.base.paths import CORPUS
from speechmill.corpus.holding_out import DEV, TEST, TRAIN, UNDECIDED, Rows, hold_out
from speechmill.corpus.schema import SPLITS
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.splits import stable_points

FILE = "splits.parquet"
COLUMNS = ["sample_id", "language", "speaker", "transcript", "split"]
_FORMAT_VERSION = 1
_SCHEMA = pl.Schema({"id": pl.Int64, "split": pl.Int8, "speaker_held_out": pl.Boolean})


@dataclass(frozen=True)
class Decisions:
    rows: pl.DataFrame  # As `_SCHEMA`, by the hash of each row's id.
    # These languages are large, and get no more dev or test rows. So their training rows need not
    # be listed, which keeps the file small enough for git.
    closed: frozenset[str] = frozenset()

    @classmethod
    def load(cls, file: Path) -> "Decisions":
        try:
            about = json.loads(pl.read_parquet_metadata(file)["speechmill"])
            rows = pl.read_parquet(file, glob=False)
        except (pl.exceptions.PolarsError, KeyError, ValueError):
            raise UserError(
                f"{file} is damaged. Restore it from git; see docs/splits.md."
            ) from None
        if about["format_version"] > _FORMAT_VERSION:
            raise UserError(f"A newer Speechmill wrote {file}. Upgrade Speechmill.")
        return cls(rows, frozenset(about["closed"]))

    def save(self, file: Path) -> None:
        about = {"format_version": _FORMAT_VERSION, "closed": sorted(self.closed)}
        with atomic_output(file) as out:
            self.rows.write_parquet(out, metadata={"speechmill": json.dumps(about)})


def earlier_decisions(project: Path | None) -> Decisions:
    """With none stored, a corpus that a model was trained on still keeps the splits that it had."""
    if project and (project / FILE).exists():
        return Decisions.load(project / FILE)
    frames = [pl.DataFrame(schema=_SCHEMA)]
    if project and [*project.glob("data/models/*"), *project.glob("data/runs/*/*/step-*")]:
        for part in sorted(project.glob(f"{CORPUS}/kept/*.parquet")):
            keys = _keys(pl.read_parquet(part, columns=COLUMNS, glob=False))
            frames.append(keys.select("id", "split", speaker_held_out=False))
    return Decisions(pl.concat(frames))


class SplitChooser:
    """Sees every row, and then gives a split to those that declare none."""

    def __init__(self, settings: CorpusSettings, earlier: Decisions) -> None:
        self._settings, self._earlier = settings, earlier
        self._languages: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._held_out = earlier.rows.filter(pl.col("split") != TRAIN)
        self._speakers: dict[int, int] = {}  # The split of each speaker who is held out.
        self._surplus = np.empty(0, np.int64)
        self._known = earlier.rows.sort("id").unique("id", maintain_order=True)
        self._is_present = np.zeros(len(self._known), bool)

    def add(self, rows: pl.DataFrame) -> None:
        for (code,), keys in _keys(rows).partition_by("language", as_dict=True).items():
            self._languages[code].append(keys.drop("language"))

    def decide(self) -> Decisions:
        languages = {code: self._recall(code) for code in sorted(self._languages)}
        for code in self._earlier.closed & languages.keys():
            rows = languages[code]
            rows.split[(rows.split == UNDECIDED) & ~rows.of_speakers(self._speakers)] = TRAIN
        trained = np.concatenate([rows.trained_speakers() for rows in languages.values()])
        shares = {TEST: self._settings.test_share, DEV: self._settings.dev_share}
        most = self._settings.max_held_out
        closes_at = 2 * most / min(filter(None, shares.values()), default=0.05)
        closed, decided = set(self._earlier.closed), []
        # A speaker is in one split in all languages, and the smallest language has least choice.
        for code, rows in sorted(languages.items(), key=lambda item: len(item[1].id)):
            hold_out(rows, shares, most, self._speakers, trained)
            trained = np.union1d(trained, rows.trained_speakers())
            self._surplus = np.r_[self._surplus, rows.id[rows.split == UNDECIDED]]
            if len(rows.id) >= closes_at:
                closed.add(code)
            listed = (rows.split > TRAIN) | ((rows.split == TRAIN) & (code not in closed))
            columns = rows.id, rows.split, rows.of_speakers(self._speakers) & (rows.split > TRAIN)
            decided.append(pl.DataFrame([column[listed] for column in columns], _SCHEMA))
        ours = pl.concat(decided)
        self._surplus.sort()
        self._held_out = ours.filter(pl.col("split") != TRAIN)
        # A row that has left the corpus keeps its split, should it return.
        absent = self._known.filter(~self._is_present)
        return Decisions(pl.concat([ours, absent]).sort("id"), frozenset(closed))

    def apply(self, rows: pl.DataFrame) -> pl.Series:
        """After `decide`. Null for a row of a held-out speaker that its split has no room for."""
        ids = pl.Series(stable_points(rows["sample_id"]))
        held = self._held_out.unique("id")
        codes = ids.replace_strict(held["id"], held["split"], default=TRAIN, return_dtype=pl.Int8)
        points = ids.to_numpy()  # Not `np.isin`, which would sort the surplus again for each part.
        first, last = (self._surplus.searchsorted(points, side) for side in ("left", "right"))
        surplus = np.flatnonzero(first < last)
        return rows["split"].fill_null(pl.Series(SPLITS).gather(codes).scatter(surplus, None))

    def _recall(self, code: str) -> Rows:
        keys = pl.concat(self._languages.pop(code))
        declared = {*keys["split"].drop_nulls().unique()}
        ids, stored = keys["id"].to_numpy(), self._known["id"].to_numpy()
        at = stored.searchsorted(ids)
        is_known = at < len(stored)
        is_known[is_known] = stored[at[is_known]] == ids[is_known]
        self._is_present[at[is_known]] = True
        places = pl.Series(at).set(pl.Series(~is_known), None)
        known = keys.with_columns(
            split_right=self._known["split"].gather(places),
            speaker_held_out=self._known["speaker_held_out"].gather(places),
        )
        held = known.filter("speaker_held_out", pl.col("speaker") != 0, pl.col("split").is_null())
        self._speakers |= dict(held.select("speaker", "split_right").unique().rows())
        split = known.select(pl.coalesce("split", "split_right", UNDECIDED)).to_series()
        speakers, sentences = (known[key].to_numpy() for key in ("speaker", "sentence"))
        return Rows(ids, speakers, sentences, split.cast(pl.Int8).to_numpy(writable=True), declared)


def _keys(rows: pl.DataFrame) -> pl.DataFrame:
    """Only the id's hash is stored, so only that must be the same in every release."""
    speaker = pl.col("speaker")
    return rows.select(
        "language",
        id=pl.Series(stable_points(rows["sample_id"])),
        speaker=pl.when(speaker.is_null())
        .then(0)
        .otherwise(speaker.hash().reinterpret(signed=True)),
        sentence=pl.col("transcript").hash(),
        split=pl.col("split").replace_strict(SPLITS, range(3), default=None, return_dtype=pl.Int8),
    )
