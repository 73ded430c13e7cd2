"""A text-to-speech model's scores and samples. docs/reference/evaluation.md describes the keys."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from speechmill.corpus.store import Corpus
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.recognition.assessment import ScoredSet, readable
from speechmill.evaluation.scoring import score
from speechmill.evaluation.synthesis.roundtrip import DecodeRequest, flag
from speechmill.evaluation.synthesis.samples import fixed_samples, write_sample
from speechmill.evaluation.synthesis.sound import score_sound
from speechmill.text.writing.rules import USUAL, Rules

_FIXED, _FAULTY = 6, 10
_CONTROLS = {"floor": "recorded", "text_withheld": "withheld"}


class ScoredSynthesis(ScoredSet):
    def __init__(
        self,
        requests: Sequence[DecodeRequest],
        hypotheses: Sequence[Hypothesis],
        judge: Mapping[str, str],
        kept: Path,
        corpus: Corpus | None = None,
        rules: Rules = USUAL,
    ) -> None:
        """The spoken requests come first, and `kept` has their audio.

        `corpus` has recordings of the model's voices, which the test set may lack.
        """
        self._results = [*zip(requests, hypotheses, strict=True)]
        self._judge, self._kept = judge, kept
        spoken = [request.utterance for request in requests if request.kind == "spoken"]
        # A model's errors do not cluster by who recorded a text, so intervals are by prompt.
        super().__init__(
            [replace(u, speaker=None) for u in spoken], hypotheses[: len(spoken)], rules=rules
        )
        if real := [(r.utterance, h) for r, h in self._results if r.kind == "recorded"]:
            readable([h for _, h in real], [u for u, _ in real])  # Or the judge has no floor.
        self.unreadable = [utterance.sample_id for utterance, h in real if h.unreadable]
        self._results = [(request, h) for request, h in self._results if not h.unreadable]
        self._flags = [*map(flag, self.utterances, self.hypotheses)]
        recordings = [u for (u, kind), _ in self._results if kind == "recorded"]
        self._sound = score_sound(spoken, recordings, kept, corpus)

    def scores(self) -> dict[str, Any]:
        scores = {**super().scores(), "judge": dict(self._judge), **self._sound}
        scores |= {name: self._flags.count(name) for name in ("silent", "garbled")}
        for key, kind in _CONTROLS.items():
            texts = [(u.transcript, h.text, u.language) for (u, k), h in self._results if k == kind]
            if texts:
                expected, heard, languages = zip(*texts, strict=True)
                scores[key] = score(expected, heard, languages, self.rules)
        predicted = [h.spoken_s or 0.0 for h in self.hypotheses]
        true = [utterance.duration_s for utterance in self.utterances]
        scores["duration"] = {"predicted_s": fmean(predicted)}
        scores["prompts"] = "test" if all(true) else "file"  # Those of a file have no recording.
        if all(true):
            errors = [abs(ours - real) for ours, real in zip(predicted, true, strict=True)]
            scores["duration"] |= {"true_s": fmean(true), "error_s": fmean(errors)}
        return scores

    def write_samples(self, out: Path) -> list[dict[str, Any]]:
        """A fixed few, then the flagged and the worst."""
        faulty = sorted(self.worst(len(self.hypotheses)), key=lambda at: not self._flags[at])
        return [
            write_sample(self.utterances, at, self.hypotheses[at], self._kept, out)
            for at in dict.fromkeys(
                [*fixed_samples(len(self.hypotheses), _FIXED), *faulty[:_FAULTY]]
            )
        ]
