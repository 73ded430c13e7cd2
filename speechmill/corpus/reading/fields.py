"""Raw rows of any format to typed ones: ids, labels, times and the audio's place."""

from collections.abc import Callable

import polars as pl

from speechmill.base.s3.paths import SCHEME, as_path, in_bucket
from speechmill.corpus.reading.formats.columns import ALIASES, find_split
from speechmill.corpus.reading.formats.manifest import Manifest
from speechmill.corpus.schema import CLEANED
from speechmill.corpus.source import StageLabels
from speechmill.text.languages import Languages

# The most characters in a column, and the reason given for more.
_LIMITS = {
    "transcript": (10_000, "transcript_too_long"),
    "sample_id": (4_096, "malformed_row"),
    "speaker": (4_096, "malformed_row"),
}
_NOTHING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "unassigned", "-")
_TIMES = ("duration_s", "duration_ms", "start_s", "end_s")
_NUMBERS = (*_TIMES, "tar_offset_data", "tar_nbytes")
_SIDES = {"a": "0", "l": "0", "left": "0", "b": "1", "r": "1", "right": "1"}


def reject(
    rows: pl.DataFrame, faulty: pl.Expr | pl.Series, reason: str, detail: str | pl.Expr
) -> pl.DataFrame:
    """Gives `reason` to the faulty rows that have none yet. `detail` sees only those rows."""
    mask = rows.select(pl.col("reason").is_null() & faulty).to_series().fill_null(False)
    if not mask.any():
        return rows
    at = mask.arg_true()
    details = pl.lit(detail) if isinstance(detail, str) else detail
    return rows.with_columns(
        rows["reason"].clone().scatter(at, reason),
        rows["detail"].clone().scatter(at, rows[at].with_columns(detail=details)["detail"]),
    )


def standardize(raw: pl.DataFrame, manifest: Manifest, languages: Languages) -> pl.DataFrame:
    """The columns of `schema.CLEANED`, `reason`, `detail`, and `named`: whether a row had an id.

    `split` is the declared one, or null.
    """
    rows = raw.with_columns(
        *(
            pl.lit(None, pl.String).alias(name)
            for name in (*ALIASES, "reason", "detail")
            if name not in raw
        ),
        *(pl.col(name).cast(pl.String) for name in ALIASES if name in raw and name not in _NUMBERS),
        audio_row=raw.get_column("audio_row", default=pl.lit(None, pl.Int64)),
    )
    rows = _read_channel(_read_times(_read_labels(rows, manifest, languages)), raw.columns)
    rows = _place_audio(rows, manifest)
    rows = _within_limits(rows).with_columns(
        pl.col("transcript").fill_null(""),
        source=pl.lit(manifest.name),
        audio_root=pl.lit(manifest.source.audio_root, pl.String),
    )
    return rows.select(*CLEANED.names, "reason", "detail", "named")


def _within_limits(rows: pl.DataFrame) -> pl.DataFrame:
    for name, (limit, reason) in _LIMITS.items():
        if (rows[name].str.len_bytes() > limit).any():
            length = pl.col(name).str.len_chars()
            detail = pl.format(f"the {name} has {{}} characters; the limit is {limit}", length)
            rows = reject(rows, length > limit, reason, detail)
            rows = rows.with_columns(pl.col(name).str.head(limit))
    return rows


def _read_labels(rows: pl.DataFrame, manifest: Manifest, languages: Languages) -> pl.DataFrame:
    def code(label: str) -> str | None:
        language = languages.find(label)
        return language.code if language else None

    source = manifest.source
    rows = _look_up(rows, "language", code, source.language and code(source.language))
    rows = reject(rows, pl.col("language").is_null(), "missing_language", "the row names none")
    if source.split:
        rows = rows.with_columns(split=pl.lit(source.split))
    else:
        rows = _look_up(rows, "split", find_split, manifest.named_split)
    unknown = [spelling for word in _NOTHING for spelling in (word, word.upper(), word.title())]
    names = (_trimmed(rows[key]) for key in ("speaker", "recording_id", "labelled_by"))
    return rows.with_columns(pl.when(~name.is_in(unknown)).then(name) for name in names)


def _look_up(
    rows: pl.DataFrame, name: str, find: Callable[[str], str | None], default: str | None
) -> pl.DataFrame:
    """Replaces each label by what `find` makes of it. Rejects the rows of one that it cannot."""
    labels = rows[name].unique().drop_nulls().to_list()
    blank = {label for label in labels if label.strip().casefold() in _NOTHING}
    found = {label: default if label in blank else find(label) for label in labels}
    if unknown := [label for label in labels if not found[label] and label not in blank]:
        detail = pl.format(
            f'"{{}}" is no known {name}; see docs/reference/corpus.md', pl.col(name).str.head(40)
        )
        rows = reject(rows, pl.col(name).is_in(unknown), f"unknown_{name}", detail)
    if respelt := {a: b for a, b in found.items() if a != b and (b or a in blank)}:
        rows = rows.with_columns(pl.col(name).replace(respelt))
    return rows.with_columns(pl.col(name).fill_null(default)) if default else rows


def _read_times(rows: pl.DataFrame) -> pl.DataFrame:
    """A segment needs readable times. A whole clip's unreadable duration is 0 until measured."""
    duration, start, end = pl.col("duration_s"), pl.col("start_s"), pl.col("end_s")
    given = rows["start_s"]
    rows = rows.with_columns(read_number(rows[name]) for name in _TIMES)
    if 0 < rows["start_s"].count() < len(rows):
        rows = _without_lost_starts(rows, given)
    rows = rows.with_columns(
        start_s=pl.when(end.is_not_null()).then(start.fill_null(0)).otherwise(start),
        duration_s=pl.coalesce(
            (end - start.fill_null(0)).round(6), duration, pl.col("duration_ms") / 1000
        ),
    )
    usable = duration.is_finite() & (duration > 0)
    faulty = start.is_not_null() & (~start.is_finite() | (start < 0) | ~usable)
    detail = pl.format("start {}, duration {}", start, duration.cast(pl.String).fill_null("none"))
    return reject(rows, faulty, "bad_segment", detail).with_columns(
        pl.when(usable | duration.is_null()).then(duration).otherwise(0.0)
    )


def _without_lost_starts(rows: pl.DataFrame, given: pl.Series) -> pl.DataFrame:
    """Among segments of one recording, a row with no start is the first of them, or all of it."""
    start = pl.col("start_s")
    end = pl.coalesce(
        "end_s", start.fill_null(0) + pl.coalesce("duration_s", pl.col("duration_ms") / 1000)
    )
    same = ("audio_path", "audio_row", "tar_path", "tar_member_name", "tar_offset_data", "channel")
    others = end.filter(start.is_not_null()).max().over(same)
    is_whole = (end >= others).fill_null(False) & pl.col("end_s").is_null()
    lost = start.is_null() & start.is_not_null().any().over(same) & ~is_whole
    is_blank = given.cast(pl.String).str.strip_chars().fill_null("") == ""
    is_first = (end <= start.min().over(same) + 0.001).fill_null(False) & is_blank
    rows = reject(rows, lost & ~is_first, "bad_segment", "no start, though its audio has segments")
    return rows.with_columns(start_s=pl.when(lost & is_first).then(0.0).otherwise(start))


def read_number(column: pl.Series) -> pl.Series:
    """Reads 1.5, 1,5, 1.234,5, 1,234.5, 1.5 s and 0:01.5. Other text is NaN, and a blank null."""
    if not column.dtype.is_numeric():
        column = column.cast(pl.String)
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() == column.null_count():
        return numbers if column.name == "duration_s" else numbers.fill_nan(None)
    text = pl.first().str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    digits = text.str.replace_all(r"[\s'’]|s(ec(ond)?s?)?$|\.$", "")
    # 1,250 is a thousand and more only in ms or samples, or beside numbers that have a point.
    in_thousands = (
        column.name.endswith(("_ms", "_sample")) or column.str.contains(r"\.\d{1,2}$").any()
    )
    grouped = digits.str.contains(r"^[1-9]\d{0,2}(,\d{3})+$") & in_thousands
    digits = (
        pl.when(digits.str.contains(r",\d*(e[-+]?\d+)?$") & ~grouped)
        .then(digits.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True))
        .otherwise(digits.str.replace_all(",", "", literal=True))
    )
    parts = digits.str.extract_groups(r"^(?:(?:(\d+):)?(\d+):)?([^:]+)$")
    hours, minutes, seconds = (parts.struct[i].cast(pl.Float64, strict=False) for i in range(3))
    total = hours.fill_null(0) * 3600 + minutes.fill_null(0) * 60 + seconds
    value = pl.when(~text.is_in(_NOTHING)).then(total.fill_null(float("nan")))
    return column.to_frame().select(value.alias(column.name)).to_series()


def channel_number(column: pl.Series) -> pl.Series:
    """Reads 0, 1, A, B, left and right. -1 for other text, and null for a blank."""
    text = column.cast(pl.String).str.strip_chars().str.to_lowercase().str.strip_suffix(".0")
    number = text.replace(_SIDES).cast(pl.UInt8, strict=False).cast(pl.Int64).fill_null(-1)
    named = ~text.is_in([*_NOTHING, "average"])  # NeMo's word for mixing.
    return pl.select(pl.when(named).then(number).alias("channel")).to_series()


def _read_channel(rows: pl.DataFrame, given: list[str]) -> pl.DataFrame:
    name = "channel_from_1" if "channel_from_1" in given else "channel"
    if name not in given:
        return rows.with_columns(channel=pl.lit(None, pl.Int64))
    number = channel_number(rows[name])
    if name == "channel_from_1":
        number -= rows[name].str.contains(r"\d").cast(pl.Int64)
    detail = pl.format(
        '"{}" is no channel; write 0, 1, A, B, left or right', pl.col(name).str.head(40)
    )
    return reject(rows, number < 0, "bad_channel", detail).with_columns(number)


def _byte_count(column: pl.Series) -> pl.Series:
    """-1 for what is not a whole number."""
    if column.dtype.is_signed_integer() or column.null_count() == len(column):
        return column.cast(pl.Int64)
    if column.dtype == pl.String:
        grouped = column.str.contains(r"^\s*\d{1,3}([,.\s']\d{2,3})*[,.\s']\d{3}\s*$")
        column = column.str.replace_all(r"\D", "").zip_with(grouped.fill_null(False), column)
    number = read_number(column)
    whole = number.cast(pl.Int64, strict=False).fill_null(-1)
    value = pl.when(whole == number).then(whole).when(number.is_not_null()).then(-1)
    return pl.select(value.cast(pl.Int64)).to_series()


def _place_audio(rows: pl.DataFrame, manifest: Manifest) -> pl.DataFrame:
    clip, tar, member = pl.col("audio_path"), pl.col("tar_path"), pl.col("audio_member")
    offset, size = pl.col("audio_offset"), pl.col("audio_size")
    rows = rows.with_columns(
        _trimmed(rows["sample_id"]),
        _tidy_path(rows["audio_path"]),
        _tidy_path(rows["tar_path"]),
        audio_member=_trimmed(rows["tar_member_name"]).str.strip_prefix("./"),
        audio_offset=_byte_count(rows["tar_offset_data"]),
        audio_size=_byte_count(rows["tar_nbytes"]),
    )
    rows = reject(
        rows,
        clip.str.ends_with("|"),
        "piped_audio",
        "commands are never run; write the audio to files",
    )
    has_bytes = ((offset >= 0) & (size > 0)).fill_null(False)
    rows = rows.with_columns(
        pl.when(has_bytes).then(offset),
        pl.when(has_bytes).then(size),
        pl.coalesce(member, pl.when(tar.is_not_null()).then(clip)),
        named=pl.col("sample_id").is_not_null(),
    )
    rows = reject(
        rows,
        tar.is_not_null() & member.is_null() & offset.is_null(),
        "bad_audio_reference",
        "a tar needs a member's name, or an offset and a size",
    )
    if not rows["named"].all():
        rows = rows.with_columns(sample_id=pl.coalesce("sample_id", _id_from_audio(manifest)))

    path = pl.coalesce(tar, clip)
    home = as_path(manifest.name)
    if isinstance(manifest.source, StageLabels):
        # Any two folders may hold a `talk.mp3`, so an id that is met again is only made longer.
        home, rows = as_path(home.name), rows.with_columns(named=False)
    is_folder = manifest.format == "text_files" and manifest.path.is_dir()
    address = pl.when(path.str.starts_with("s3:/")).then("s3://" + path.str.slice(4))
    if (folder := str(home if is_folder else home.parent)) != ".":
        prefix = folder.rstrip("/") + "/"
        path = pl.when(path.str.starts_with("/")).then(path).otherwise(prefix + path)
    # With an audio root on disk, the objects that rows name have been copied there.
    if in_bucket(manifest.source.audio_root or SCHEME):
        path = pl.coalesce(address, path)
    embedded = pl.col("audio_row").is_not_null()
    return rows.with_columns(
        audio_path=pl.when(embedded).then(pl.lit(manifest.name)).otherwise(path)
    )


def _trimmed(column: pl.Series) -> pl.Series:
    if not column.count():
        return column
    column = column.str.strip_chars()
    return column.replace("", None) if column.str.len_bytes().min() == 0 else column


def _tidy_path(column: pl.Series) -> pl.Series:
    # Rows of one tar stand together, so each run of one path is looked at once.
    if column.name == "tar_path":
        paths = column.rle().struct.field("value")
        if _tidy_path(paths).equals(paths):
            return column
    column = _trimmed(column)
    if column.count() and column.str.contains_any(["\\", "//", "./"]).any():
        column = column.str.replace_all("\\", "/", literal=True).str.strip_prefix("file://")
        column = column.str.replace_all(r"/(\.?/)+", "/").str.strip_prefix("./")
    return column


def _id_from_audio(manifest: Manifest) -> pl.Expr:
    """From the reference as written, so that the id stays the same when the corpus moves."""
    name = pl.coalesce(
        pl.coalesce("audio_member", "audio_path").str.replace(r"\.\w{2,5}$", ""),
        pl.col("tar_path"),
        pl.lit(f"{manifest.path.name}:") + pl.col("row").cast(pl.String),
    )
    offset = pl.when(pl.col("audio_member").is_null()).then("audio_offset")
    channel = "ch" + pl.col("channel").cast(pl.String)
    return pl.concat_str(name, offset, "start_s", channel, separator="@", ignore_nulls=True)
