"""Scoring beside jiwer, on a real system's hypotheses: `python -m benchmarks.score`.

Needs SPEECHMILL_TEST_DATA.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import jiwer
from rapidfuzz.distance import Levenshtein
from whisper_normalizer.english import EnglishTextNormalizer

from benchmarks.measure import cpu_seconds, print_table
from speechmill.evaluation.errors.transcripts import read_transcripts
from speechmill.evaluation.scoring import count_errors, score

_COPIES, _WORDS = 10, 20
_WHISPER = EnglishTextNormalizer()
_SYSTEMS = ("microsoft", "espnet")
# What Whisper's normaliser charges and ours does not, and what to replace in its output to undo it.
_KINDS = {
    "A full stop left as a word": {r" \.(?= )": ""},
    "OK and okay, alright and all right": {r"\bokay\b": "ok", r"\balright\b": "all right"},
    "One number in two forms: 0.9 and .9, 6.40 and 6.4, a 100 and 100, $2.35 read as cents": {
        r"\b0\.(?=\d)": ".",
        r"(\.\d)0\b": r"\1",
        r"\ba (?=\D?1)": "",
        "¢(?=\\d\\.)": "$",
    },
    "Letters apart or together: u s and US": {r"\b([b-hj-z]) (?=[a-z]\b)": r"\1"},
    "A prefix apart or joined: re-image and reimage": {r"\b(re|non|e|multi|mid) ": r"\1"},
    "A contraction as two words, and so as up to two errors": {
        r"\b(i|you|we|they|it|that|there) (am|are|is|have|will|would)\b": r"\1\2"
    },
}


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
    calls = [_sentences(system) for system in _SYSTEMS]
    cased, heard = ([text for call in calls for text in call[side]] for side in (0, 1))
    jobs["WER and CER, cased text with digits"] = (
        lambda: score(cased, heard, ["en"] * len(cased)),
        lambda: peer([*map(_WHISPER, cased)], [*map(_WHISPER, heard)]),
    )
    jobs["The same, beside jiwer's lower-casing, which reads no digits"] = (
        jobs["WER and CER, cased text with digits"][0],
        lambda: peer(clean(cased), clean(heard)) and {},
    )
    rows = []
    for name, (ours, theirs) in jobs.items():
        # jiwer's normalising charges contractions and spellings.
        allowed = 0.005 if "normalised" in name else 0.03 * ("digits" in name)
        found = ours()
        assert all(abs(found[key] - rate) <= allowed for key, rate in theirs().items()), name
        ours_s, theirs_s = cpu_seconds(ours), cpu_seconds(theirs)
        rates = (f"{len(references) / seconds:,.0f}" for seconds in (ours_s, theirs_s))
        rows.append([name, *rates, f"{theirs_s / ours_s:.1f}x"])
    print_table(["Job", "Speechmill, pairs per CPU-s", "jiwer", "Ratio"], rows)
    names = ["Whisper's normaliser", *_KINDS, "Speechmill"]
    print_table(["Earnings calls", *_SYSTEMS], [*zip(names, *map(_gap, _SYSTEMS), strict=True)])


def _calls(system: str) -> list[list[str]]:
    folder = Path(os.environ["SPEECHMILL_TEST_DATA"], "earnings")
    references, found = (read_transcripts(folder / f"{name}.tsv") for name in ("ref", system))
    return [[*references.values()], [found[key] for key in references]]


def _sentences(system: str) -> list[list[str]]:
    """The calls, cut at a word that both texts have after every `_WORDS` words or so."""
    sides: list[list[str]] = [[], []]
    for call in zip(*_calls(system), strict=True):
        ours, theirs = (text.split() for text in call)
        left = right = 0
        for at, there, _ in Levenshtein.opcodes(ours, theirs).as_matching_blocks():
            if at - left >= _WORDS:
                sides[0].append(" ".join(ours[left:at]))
                sides[1].append(" ".join(theirs[right:there]))
                left, right = at, there
    return sides


def _gap(system: str) -> Iterator[str]:
    """From Whisper's count to ours. Each row also forgives the kinds above it."""
    calls, shown = _calls(system), "{errors:,} in {words:,}, {wer:.2%}".format_map
    sides = [[*map(_WHISPER, texts)] for texts in calls]
    for changes in ({}, *_KINDS.values()):
        for old, new in changes.items():
            sides = [[re.sub(old, new, text) for text in texts] for texts in sides]
        yield shown(count_errors(*sides).summary())
    yield shown(score(calls[0], calls[1], ["en"] * len(calls[0])))


if __name__ == "__main__":
    main()
