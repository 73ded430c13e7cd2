"""The values of any manifest column, as text, for filters and for slices of scores."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import polars as pl

from speechmill.base.errors import UserError, did_you_mean
from speechmill.corpus.reading.fields import standardize
from speechmill.corpus.reading.formats.extra import PREFIX
from speechmill.corpus.reading.readers import find_manifests, read_manifest
from speechmill.corpus.rows import Rows
from speechmill.corpus.settings import CorpusSettings

# These mean what they do in the corpus, whatever a manifest calls them: `hi`, and not "Hindi".
OURS = ("sample_id", "language", "speaker", "split", "duration_s", "transcript", "source")
_IDS_AT_ONCE = 1 << 16


def column(name: str, raw: pl.DataFrame, rows: pl.DataFrame) -> pl.Series:
    """`rows` is `raw`, standardised. Null where a row's is blank, or the manifest has none."""
    if name not in OURS and PREFIX + name not in raw:
        return pl.repeat(None, len(raw), dtype=pl.String, eager=True).alias(name)
    values = rows[name] if name in OURS else raw[PREFIX + name]
    values = values.fill_nan(None) if values.dtype.is_float() else values
    return values.cast(pl.String).str.strip_chars().replace("", None).alias(name)


def no_such_column(where: str, name: str, source: str, names: Sequence[str]) -> UserError:
    hint = did_you_mean(name, {*OURS, *names} - {name})
    return UserError(f'{where}: no row of {source} has a value for "{name}"{hint}')


def read_columns(
    settings: CorpusSettings, root: Path, cleaned: Path, rows: Rows, names: Sequence[str]
) -> tuple[pl.DataFrame, list[str]]:
    """The columns `names` for each of `rows`, and the names of all the manifests' columns.

    They come from the manifests, so that asking for one changes neither the corpus nor any run.
    """
    places, found = _places(cleaned, rows), []
    seen: dict[str, None] = {}
    languages = settings.language_table()
    for manifest in find_manifests(settings.filtered_sources(), root):
        if not (frames := places.pop(manifest.name, None)):
            continue
        wanted = pl.concat(frames)
        for raw in read_manifest(replace(manifest, extra=tuple(names))):
            standard = standardize(raw, manifest, languages)
            values = {f"{n}": column(name, raw, standard) for n, name in enumerate(names)}
            here = standard.select("row", id="sample_id").with_columns(**values)
            # A line may hold several rows, and `clean` lengthens an id that it has met before.
            same = pl.col("sample_id").str.strip_suffix(pl.format("@{}:{}", "source", "row"))
            joined = wanted.join(here, "row").filter(same == pl.col("id"))
            found.append(joined.select("at", pl.col(*values).cast(pl.Categorical)))
        seen |= dict.fromkeys(manifest.reading.names)
    table = pl.DataFrame({"at": pl.int_range(len(rows), dtype=pl.UInt32, eager=True)})
    if sum(map(len, found)) < len(rows):
        raise UserError("The manifests have changed since `clean` read them. Run `dvc repro`.")
    table = table.join(pl.concat(found).unique("at"), "at", "left", maintain_order="left")
    return table.select(pl.nth(n + 1).alias(name) for n, name in enumerate(names)), [*seen]


def _places(cleaned: Path, rows: Rows) -> dict[str, list[pl.DataFrame]]:
    """By manifest: the lines of `rows` there, and their positions."""
    if not (parts := sorted((cleaned / "rows").glob("*.parquet"))):
        raise UserError(f"{cleaned} is missing. Run `dvc checkout` or `dvc repro clean`.")
    hashes = pl.concat(_id_hashes(rows)).to_frame("hash").with_row_index("at").sort("hash")
    places = defaultdict(list)
    for part in parts:
        frame = pl.read_parquet(part, columns=["sample_id", "source", "row"], glob=False)
        ours = frame["sample_id"].hash()
        nearest = hashes[hashes["hash"].search_sorted(ours).clip(upper_bound=len(hashes) - 1)]
        frame = frame.with_columns(nearest["at"]).filter(nearest["hash"] == ours)
        for (source,), some in frame.partition_by("source", as_dict=True).items():
            places[source].append(some)
    return places


def _id_hashes(rows: Rows) -> Iterator[pl.Series]:
    for start in range(0, len(rows), _IDS_AT_ONCE):
        ids = rows.corpus.take(rows.numbers[start : start + _IDS_AT_ONCE], ["sample_id"])
        yield pl.Series(ids[0]).hash()
