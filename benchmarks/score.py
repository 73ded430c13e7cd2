"""Scoring beside jiwer, on a real system's hypotheses: `python -m benchmarks.score`.

Needs SPEECHMILL_TEST_DATA.
"""

import os
from pathlib import Path

import jiwer

from benchmarks.measure import cpu_seconds, print_table
from speechmill.evaluation.errors.score_files import score_files
from speechmill.evaluation.errors.transcripts import read_transcripts
from speechmill.evaluation.scoring import count_errors, score

_COPIES = 10
_SYSTEMS = ("microsoft", "espnet")


def main() -> None:
    folder = Path(os.environ["SPEECHMILL_TEST_DATA"], "wer")
    by_id = read_transcripts(folder / "ref.tsv")
    references = list(by_id.values()) * _COPIES
    found = read_transcripts(folder / "hyp.tsv")
    hypotheses = [found.get(key, "") for key in by_id] * _COPIES
    clean = jiwer.Compose(
        [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.RemoveMultipleSpaces()]
    )

    def peer(references: list[str], hypotheses: list[str]) -> dict[str, float]:
        return {"wer": jiwer.wer(references, hypotheses), "cer": jiwer.cer(references, hypotheses)}

    jobs = {
        "WER and CER, raw text": (
            lambda: count_errors(references, hypotheses).summary(),
            lambda: peer(references, hypotheses),
        ),
        "WER and CER, normalised": (
            lambda: score(references, hypotheses, ["en"] * len(references)),
            lambda: peer(clean(references), clean(hypotheses)),
        ),
        "WER and CER, beside jiwer's WER alone": (
            lambda: count_errors(references, hypotheses).summary(),
            lambda: {"wer": jiwer.wer(references, hypotheses)},
        ),
    }
    rows = []
    for name, (ours, theirs) in jobs.items():
        # jiwer's normalising charges contractions and spellings.
        allowed = 0.005 if "normalised" in name else 0
        found = ours()
        assert all(abs(found[key] - rate) <= allowed for key, rate in theirs().items()), name
        ours_s, theirs_s = cpu_seconds(ours), cpu_seconds(theirs)
        rates = (f"{len(references) / seconds:,.0f}" for seconds in (ours_s, theirs_s))
        rows.append([name, *rates, f"{theirs_s / ours_s:.1f}x"])
    print_table(["Job", "Speechmill, pairs per CPU-s", "jiwer", "Ratio"], rows)
    print_table(["Earnings calls", "WER", "With Whisper's normaliser"], [*map(_earnings, _SYSTEMS)])


def _earnings(system: str) -> list[str]:
    folder = Path(os.environ["SPEECHMILL_TEST_DATA"], "earnings")
    files = folder / "ref.tsv", folder / f"{system}.tsv"
    return [system, *(f"{score_files(*files, like_whisper=w)['wer']:.2%}" for w in (False, True))]


if __name__ == "__main__":
    main()
