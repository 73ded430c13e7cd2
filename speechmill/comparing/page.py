"""The ranking as a table for the terminal, and as a page with the differences and their audio."""

import base64
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

import soundfile

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.pages import write_page
from speechmill.comparing.differences import errors_of, only_in
from speechmill.comparing.ranking import Ranking, paired_test, verdict
from speechmill.text.writing.accepted import as_written

_RATE, _PLAYED_S = 16_000, 30
_ALL_PAIRS_UP_TO = 4  # Models.


def format_ranking(ranking: Ranking) -> str:
    table = [["", "Model", "WER", "95% interval", "CER", "Real time", "Size", "Behind the first"]]
    for place, row in enumerate(ranking.rows, 1):
        test, (low, high) = row["behind_first"], row["wer_interval"]
        behind = test and f"{100 * test['difference']:+.1f}, {verdict(test, row['small_sample'])}"
        rates = f"{row['wer']:.1%}", f"{low:.1%} to {high:.1%}", f"{row['cer']:.1%}"
        table.append([str(place), row["model"], *rates, _speed(row), _size(row), behind or ""])
    if "terms" in ranking.rows[0]:
        for cells, rate in zip(table, ["On terms", *map(_on_terms, ranking.rows)], strict=True):
            cells.insert(5, rate)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    lines += (f"Not ranked: {name}. {why}" for name, why in ranking.not_ranked.items())
    return "\n".join([*lines, *ranking.notes, _summary(ranking)])


def _on_terms(row: dict[str, Any]) -> str:
    return "{errors:,} of {words:,} wrong".format_map(row["terms"]["listed"])


def _speed(row: dict[str, Any]) -> str:
    return f"{1 / row['real_time_factor']:,.1f}x" if row["real_time_factor"] else ""


def _size(row: dict[str, Any]) -> str:
    return f"{row['size_bytes'] / 1e6:,.{int(row['size_bytes'] < 1e7)}f} MB"


def _summary(ranking: Ranking) -> str:
    first = ranking.rows[0]
    return (
        f"Ranked by {ranking.measure.upper()} on the same {first['utterances']:,} utterances, with "
        f"normaliser {first['normalizer']}."
    )


def write_comparison(ranking: Ranking, out: Path) -> None:
    pairs = [*_pairs(ranking)]
    utterances = ranking.scored[ranking.rows[0]["model"]].utterances
    clips, reader = {}, AudioReader(_RATE)
    for at in {at for pair in pairs for side in pair["sides"].values() for at in side["shown"]}:
        with suppress(AudioError):  # It has been scored, and only cannot be played.
            samples = reader.read(*utterances[at].clip)[: _RATE * _PLAYED_S]
            soundfile.write(mp3 := io.BytesIO(), samples.clip(-1, 1), _RATE, format="MP3")
            clips[at] = base64.b64encode(mp3.getvalue()).decode()
    write_page(
        Path(__file__).with_name("page.html.jinja"),
        out,
        ranking=ranking,
        summary=_summary(ranking),
        pairs=pairs,
        utterances=utterances,
        clips=clips,
        on_terms=_on_terms,
        speed=_speed,
        size=_size,
        verdict=verdict,
        as_written=as_written,
    )


def _pairs(ranking: Ranking) -> Iterator[dict[str, Any]]:
    """The better first. Of many models, each meets the winner, and the one that was named first."""
    errors = {name: errors_of(scored) for name, scored in ranking.scored.items()}
    anchors = {ranking.rows[0]["model"], next(iter(ranking.scored))}
    for rows in combinations(ranking.rows, 2):
        better, worse = (row["model"] for row in rows)
        if len(errors) <= _ALL_PAIRS_UP_TO or anchors & {better, worse}:
            is_of_first = rows[0] is ranking.rows[0]
            sets = ranking.scored[worse], ranking.scored[better]
            yield {
                "rows": rows,
                "test": rows[1]["behind_first"]
                if is_of_first
                else paired_test(*sets, ranking.measure),
                "sides": {
                    "broke": only_in(errors[better], errors[worse], ranking.groups),
                    "mended": only_in(errors[worse], errors[better], ranking.groups),
                },
            }
