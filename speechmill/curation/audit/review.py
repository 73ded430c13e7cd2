"""The page on which a person keeps, drops or corrects the most suspect clips."""

import base64
import io
from collections.abc import Collection
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import polars as pl
import soundfile
from rapidfuzz.distance import Levenshtein

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.files import fingerprint
from speechmill.base.pages import write_page
from speechmill.base.progress import progress
from speechmill.corpus.cleaning.decisions import FORMAT_VERSION
from speechmill.corpus.store import Corpus, Utterance
from speechmill.text.equivalence import as_compared
from speechmill.text.normalize import is_mostly_unspaced, normalize

MOST_CLIPS = 200
_PLAYED_RATE, _PLAYED_S = 16_000, 60

Marked = list[tuple[str, bool]]  # A text in pieces, each with whether it differs.


def write_review(audit: Path, corpus: Corpus, out: Path, skip: Collection[str] = ()) -> None:
    """One HTML file, with the audio in it. `audit` is `audit.parquet`, whose `row` is `corpus`'s.

    Flagged rows come first, by suspicion. `skip` has the ids that were reviewed before.
    """
    rows = pl.scan_parquet(audit, glob=False)
    rows = rows.filter(pl.col("row").is_not_null(), ~pl.col("sample_id").is_in([*skip]))
    order = [pl.col("flagged").fill_null(False), pl.col("suspicion").fill_nan(None), -pl.col("row")]
    worst = rows.top_k(MOST_CLIPS, by=order).sort(order, descending=True, nulls_last=True)
    chosen = worst.collect(engine="streaming").to_dicts()
    flagged = rows.select(pl.col("flagged").sum()).collect(engine="streaming").item()
    reader, clips = AudioReader(_PLAYED_RATE), []
    with progress("Writing the review page", len(chosen)) as advance:
        for found in chosen:
            clips.append(_clip(found, corpus, reader))
            advance(1)
    texts = [
        {key: clip[key] for key in ("sample_id", "transcript", "hypothesis")} for clip in clips
    ]
    # The browser keeps a decision under its clip's key, so the page of a later audit still has it.
    keyed = [
        text | {"key": fingerprint([clip[key] for key in ("sample_id", "transcript", "audio")])}
        for text, clip in zip(texts, clips, strict=True)
    ]
    write_page(
        Path(__file__).with_name("review.html.jinja"),  # Its script is review.js.jinja.
        out,
        clips=clips,
        flagged=flagged,
        played_s=_PLAYED_S,
        review={"format_version": FORMAT_VERSION, "name": fingerprint(texts), "clips": keyed},
    )


def _clip(found: dict[str, Any], corpus: Corpus, reader: AudioReader) -> dict[str, Any]:
    (utterance,), hypothesis = corpus.utterances([found["row"]]), found["hypothesis"]
    return {
        **{key: found[key] for key in ("suspicion", "flagged", "reason", "hypothesis")},
        **{k: getattr(utterance, k) for k in ("sample_id", "transcript", "language", "duration_s")},
        "split": corpus.take([utterance.row], ["split"])[0][0].as_py(),
        "duplicate_of": found.get("duplicate_of"),
        "marked": mark_differences(utterance.transcript, hypothesis, utterance.language),
        "audio": _mp3(utterance, reader),
    }


def mark_differences(
    transcript: str, hypothesis: str | None, language: str
) -> tuple[Marked, Marked]:
    """Both as they are written. Words differ only where scoring would count an error."""
    if hypothesis is None:
        return [(transcript, False)], []
    by_character = is_mostly_unspaced(transcript)
    sides = [
        [*text] if by_character else [f"{word} " for word in text.split()]
        for text in (transcript, hypothesis)
    ]
    # A piece such as "well-known" is compared as two words, and a dash as none.
    left, right = (
        [(at, word) for at, piece in enumerate(side) for word in normalize(piece, language).split()]
        for side in sides
    )
    differs: tuple[set[int], set[int]] = set(), set()
    edits = Levenshtein.opcodes([word for _, word in left], [word for _, word in right])
    for is_equal, run in groupby(
        edits if _differ(transcript, hypothesis, language) else (), lambda edit: edit.tag == "equal"
    ):
        first, *_, last = [*run] * 2
        places = (
            sorted({at for at, _ in left[first.src_start : last.src_end]}),
            sorted({at for at, _ in right[first.dest_start : last.dest_end]}),
        )
        texts = ("".join(side[at] for at in ats) for side, ats in zip(sides, places, strict=True))
        if not is_equal and _differ(next(texts), next(texts), language):
            differs[0].update(places[0])
            differs[1].update(places[1])
    given, heard = (
        [(piece, at in marked) for at, piece in enumerate(side)]
        for side, marked in zip(sides, differs, strict=True)
    )
    return given, heard


def _differ(transcript: str, hypothesis: str, language: str) -> bool:
    return len({*as_compared(transcript, hypothesis, language)}) > 1


def _mp3(utterance: Utterance, reader: AudioReader) -> str | None:
    if utterance.duration_s > _PLAYED_S:
        utterance = replace(utterance, start_s=utterance.start_s or 0.0, duration_s=_PLAYED_S)
    try:
        samples = reader.read(*utterance.clip)
    except AudioError:
        return None
    soundfile.write(mp3 := io.BytesIO(), samples.clip(-1, 1), _PLAYED_RATE, format="MP3")
    return base64.b64encode(mp3.getvalue()).decode()
