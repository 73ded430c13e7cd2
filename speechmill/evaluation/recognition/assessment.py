"""One model's scores and errors on one test set. docs/reference/evaluation.md describes the keys.

Texts are read a block at a time, and only a few numbers are kept for each utterance.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from statistics import fmean
from typing import Any

import numpy as np

from speechmill.base.errors import UserError
from speechmill.corpus.rows import take
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.errors.alignment import KINDS, Pair, align, count_kinds
from speechmill.evaluation.errors.formatting import COLUMNS, count_formatting, formatting_rates
from speechmill.evaluation.errors.intervals import interval, is_small_sample, speaker_numbers
from speechmill.evaluation.errors.listed_words import count_listed, listed_rates
from speechmill.evaluation.recognition.base_model import BaseModel, before_and_after
from speechmill.evaluation.recognition.overlap import Overlap
from speechmill.evaluation.recognition.slices import Groups
from speechmill.evaluation.scoring import Counts, by_errors, compared, count_errors, in_blocks
from speechmill.text.equivalence import as_compared
from speechmill.text.terms import Terms
from speechmill.text.writing.accepted import as_written
from speechmill.text.writing.rules import USUAL, Rules

_RATES = ("wer", "cer")
_MOST_IDS = 20
_MOST_CONFUSIONS = 200_000  # Past this many kinds, the rarer half is forgotten.


def readable(hypotheses: Sequence[Hypothesis], utterances: Sequence[Utterance]) -> np.ndarray:
    """A clip that does not decode is no error of the model's, and so is not scored."""
    kept = np.fromiter((not hypothesis.unreadable for hypothesis in hypotheses), bool)
    if not kept.any():
        raise UserError(
            f"No clip of the test set decodes, from {utterances[0].audio_path} on. Restore its "
            "audio."
        )
    return kept


@dataclass(frozen=True)
class _Kept(Sequence[Hypothesis]):
    hypotheses: Sequence[Hypothesis]
    mask: np.ndarray
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self.hypotheses[one] for one in self.positions[at].tolist()]
        return self.hypotheses[int(self.positions[at])]

    def __iter__(self) -> Iterator[Hypothesis]:
        return compress(self.hypotheses, self.mask)


class ScoredSet:
    """`utterances` and `hypotheses` are those that decode, and stay where the caller has them."""

    base: BaseModel | None = None  # What the model started from, on the same utterances.
    overlap: Overlap | None = None  # With its training split, where that is known.
    trained_ids: Sequence[str] = ()  # Of test rows that are left out, since it was trained on them.

    def __init__(
        self,
        utterances: Sequence[Utterance],
        hypotheses: Sequence[Hypothesis],
        slices: Mapping[str, Groups] | None = None,
        rules: Rules = USUAL,
        terms: Terms = (),
    ) -> None:
        self.rules, self._terms = rules, terms
        kept = readable(hypotheses, utterances)
        self.unreadable = [u.sample_id for u in take(utterances, np.flatnonzero(~kept))]
        if self.unreadable:
            positions = np.flatnonzero(kept)
            utterances, hypotheses = take(utterances, positions), _Kept(hypotheses, kept, positions)
        self.utterances, self.hypotheses = utterances, hypotheses
        self._slices = {name: groups.take(kept) for name, groups in (slices or {}).items()}
        self._confusions: Counter[tuple[str, Pair]] = Counter()
        self._loops, self._model_s, self._audio_s = 0, 0.0, 0.0
        self._count()

    def _count(self) -> None:
        size, start, codes = len(self.utterances), 0, dict[str, int]()
        self.counts, self._raw = (Counts(*np.empty((4, size), np.int32)) for _ in range(2))
        self._kinds, languages = np.empty((size, len(KINDS)), np.int32), np.empty(size, np.int16)
        self._formatting = np.empty((size, len(COLUMNS)), np.int32)
        self._listed = np.empty((size if self._terms else 0, 2), np.int32)
        self._rows, self._speakers = np.empty((2, size), np.int64)
        for block in in_blocks(zip(self.utterances, self.hypotheses, strict=True)):
            here, start = slice(start, start + len(block)), start + len(block)
            names = [u.language for u, _ in block]
            raw = [u.transcript for u, _ in block], [h.text for _, h in block]
            references, texts = compared(*raw, names, self.rules)
            written = [*map(as_written, raw[0])], raw[1]
            for counts, pair in ((self.counts, (references, texts)), (self._raw, written)):
                for key, column in vars(count_errors(*pair)).items():
                    getattr(counts, key)[here] = column
            self._formatting[here] = count_formatting(*raw)
            self._kinds[here] = count_kinds(references, texts)
            if self._terms:
                self._listed[here] = count_listed(references, texts, names, self._terms)
            languages[here] = [codes.setdefault(name, len(codes)) for name in names]
            self._rows[here] = [u.row for u, _ in block]
            self._speakers[here] = speaker_numbers(u.speaker for u, _ in block)
            self._add_confusions(names, references, texts)
            self._loops += sum(h.looped for _, h in block)
            self._model_s += sum(h.seconds for _, h in block)
            self._audio_s += sum(
                u.duration_s if h.spoken_s is None else h.spoken_s for u, h in block
            )
        self._languages = Groups([*codes], languages)

    def _add_confusions(self, codes: list[str], references: list[str], texts: list[str]) -> None:
        self._confusions.update(
            (code, pair)
            for code, reference, text in zip(codes, references, texts, strict=True)
            if reference != text
            for pair in align(reference, text)
            if pair.reference != pair.hypothesis
        )
        if len(self._confusions) > _MOST_CONFUSIONS:
            self._confusions = Counter(dict(self._confusions.most_common(_MOST_CONFUSIONS // 2)))

    def scores(self) -> dict[str, Any]:
        languages = dict(sorted(self._by_group(self._languages).items()))
        before = self.base and before_and_after(
            self.base, self.utterances, self.counts, self._speakers, self._languages, self.rules
        )
        slices = {name: self._by_group(groups) for name, groups in self._slices.items()}
        return {
            **self._scores(slice(None)),
            "normalizer": self.rules.version,
            "macro": {
                **{rate: fmean(row[rate] for row in languages.values()) for rate in _RATES},
                "raw": {r: fmean(row["raw"][r] for row in languages.values()) for r in _RATES},
            },
            "real_time_factor": self._model_s / (self._audio_s or 1),
            "unreadable": len(self.unreadable),
            "unreadable_ids": self.unreadable[:_MOST_IDS],
            "trained_on": len(self.trained_ids),
            "trained_on_ids": [*self.trained_ids[:_MOST_IDS]],
            "loops": self._loops,
            "languages": languages,
            "overlap": self.overlap and self._seen_and_unseen(self.overlap),
            "base": before,
            **({"slices": slices} if slices else {}),
        }

    def aligned(self, at: int) -> list[Pair]:
        utterance = self.utterances[at]
        texts = utterance.transcript, self.hypotheses[at].text
        return align(*as_compared(*texts, utterance.language, self.rules))

    def confusions(self, most: int) -> list[tuple[str, Pair, int]]:
        """Each language's commonest wrong words, with the language and the count."""
        found: dict[str, list[tuple[str, Pair, int]]] = {code: [] for code in self._languages.names}
        for (code, pair), count in self._confusions.most_common():
            if len(found[code]) < most:
                found[code].append((code, pair, count))
        return [*chain(*found.values())]

    def worst(self, most: int) -> list[int]:
        """Positions, by word errors. By rate, every wrong one-word clip would come first.

        A third of the places are kept for the worst language, whose utterances may be short.
        """
        order = np.lexsort((-self.counts.char_errors, -self.counts.word_errors))
        order = order[self.counts.word_errors[order] > 0]
        languages = {code: self.counts.summary(among) for code, among in self._languages}
        is_of_worst = self._languages.numbers[order] == [*languages].index(by_errors(languages)[0])
        chosen = [*dict.fromkeys([*order[is_of_worst][: most // 3], *order[:most]])][:most]
        return order[np.isin(order, chosen)].tolist()

    def _by_group(self, groups: Groups) -> dict[str, Any]:
        return {name: self._scores(chosen) for name, chosen in groups}

    def _seen_and_unseen(self, overlap: Overlap) -> dict[str, Any]:
        seen = np.isin(self._rows, np.fromiter(overlap.sentences, np.int64))
        parts = {"seen": seen, "unseen": ~seen} if seen.any() else {}
        return {
            "sentences": int(seen.sum()),
            "unchecked": overlap.unchecked,
            **{key: self._scores(chosen) for key, chosen in parts.items() if chosen.any()},
        }

    def _scores(self, chosen: np.ndarray | slice) -> dict[str, Any]:
        counts, raw, speakers = self.counts, self._raw.summary(chosen), self._speakers[chosen]
        summary = counts.summary(chosen)
        return {
            **summary,
            **(listed_rates(self._listed[chosen], summary) if self._terms else {}),
            **dict(zip(KINDS, self._kinds[chosen].sum(0).tolist(), strict=True)),
            "wer_interval": interval(counts.word_errors[chosen], counts.words[chosen], speakers),
            "cer_interval": interval(counts.char_errors[chosen], counts.chars[chosen], speakers),
            "raw": {rate: raw[rate] for rate in _RATES},
            **formatting_rates(self._formatting[chosen]),
            "small_sample": is_small_sample(speakers),
        }


def tracked_metrics(scores: dict[str, Any], prefix: str = "test") -> dict[str, float]:
    """The figures of `metrics/M.json` that are worth a column in MLflow."""
    metrics = {key: scores[key] for key in (*_RATES, *KINDS, "real_time_factor")}
    metrics |= {
        key: scores[key] for key in ("casing", "punctuation") if scores.get(key) is not None
    }
    for rate in _RATES:
        metrics |= {f"{kind}_{rate}": scores[kind][rate] for kind in ("raw", "macro")}
        metrics |= {f"{rate}/{code}": row[rate] for code, row in scores["languages"].items()}
    metrics |= {key: scores[key] for key in ("silent", "garbled") if key in scores}
    metrics |= {
        f"{key}/wer": scores[key]["wer"] for key in ("floor", "text_withheld") if key in scores
    }
    metrics |= scores.get("duration", {})
    metrics |= {key: scores[key]["spoken"] for key in ("quality", "likeness") if key in scores}
    metrics |= {
        f"{k}/wer": row["wer"] for k, row in scores.get("terms", {}).items() if row["words"]
    }
    overlap, base = scores.get("overlap") or {}, scores.get("base") or {}
    parts = {key: overlap.get(key) for key in ("seen", "unseen")} | {"base": base.get("before")}
    metrics |= {f"{key}/{rate}": row[rate] for key, row in parts.items() if row for rate in _RATES}
    named = {f"{prefix}/{key}": value for key, value in metrics.items()}
    for name, set_scores in scores.get("test_sets", {}).items():
        named |= tracked_metrics(set_scores, f"{prefix}/sets/{name}")
    return named
