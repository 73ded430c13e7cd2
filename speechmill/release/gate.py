"""Decides whether a model may replace the live one. docs/reference/evaluation.md has the rules."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from speechmill.corpus.settings import MAIN_TEST_SET
from speechmill.params.publishing import GateSettings
from speechmill.release.catalog import Verdict
from speechmill.release.paired import Paired, Row, name_measure
from speechmill.text.writing.rules import USUAL, Rules

_MOST_SKIPPED = 0.25  # Of a run's steps. A sound fp16 run skips a few while it finds its scale.
_MOST_LOST = 0.05  # Of a language's test utterances, so that one damaged clip stops no release.
_WORDS_PER_UTTERANCE = 50  # A long recording counts as one utterance for each this many words.
_SOUND = {"quality": "predicted quality", "likeness": "likeness to the speaker"}


@dataclass(frozen=True)
class NoSpeech:
    """For how many clips of silence and noise each model wrote words."""

    clips: int
    with_words: int
    live_with_words: int


@dataclass(frozen=True)
class Live:
    """The live release."""

    version: str
    languages: Sequence[str] = ()  # Empty if it does not say.
    # How many utterances it was published on, by test set and language.
    tested: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    no_speech: NoSpeech | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)  # As it was published.

    def knows(self, language: str) -> bool:
        return not self.languages or language in self.languages


def apply_gate(
    gate: GateSettings,
    sets: Mapping[str, Iterable[Row]],
    live: Live | None,
    languages: Sequence[str] = (),
    health: Mapping[str, float] | None = None,
    metrics: Mapping[str, Any] | None = None,
    scoring: Rules = USUAL,
) -> Verdict:
    """`languages`, `health` and `metrics` are the new export's. Each set's rows are read once."""
    counted = {name: Paired.count(rows, gate.measure, scoring) for name, rows in sets.items()}
    rules = _Rules(gate)
    rules.limit_error_rate(counted[MAIN_TEST_SET])
    if signs := " and ".join(_signs_of_divergence(health or {})):
        rules.breaks("refuse_diverged", f"Its run diverged: {signs}")
    comparison = None
    if live:
        rules.keep_languages(live, languages)
    if live and gate.require != "nothing":
        comparison = rules.compare(counted, live, languages)
        rules.compare_sound(metrics or {}, live)
    is_decided = bool(rules.reasons) or not rules.doubts
    return Verdict([*rules.reasons, *rules.doubts], rules.notes, comparison, is_decided)


@dataclass(frozen=True)
class _Rules:
    gate: GateSettings
    reasons: list[str] = field(default_factory=list)  # The rules that it breaks.
    doubts: list[str] = field(default_factory=list)  # Why a test set cannot tell.
    notes: list[str] = field(default_factory=list)

    def breaks(self, key: str, fault: str) -> None:
        """A rule that is switched off still says what it found."""
        if self.gate.require == "nothing" or getattr(self.gate, key) is False:
            self.notes.append(f"{fault}.")
        else:
            self.reasons.append(self._against(key, fault))

    def limit_error_rate(self, test: Paired) -> None:
        if (limit := self.gate.max_wer) is None:
            return
        totals = test.totals(slice(None))
        if (rate := totals["errors"] / max(totals["words"], 1)) > limit:
            name = name_measure(test.languages, test.by_characters)[0]
            self.reasons.append(
                f"Its {name}, {rate:.2%}, is above publish.gate.max_wer ({limit:.2%})."
            )
        elif self._is_too_small(totals):
            self.doubts.append(
                "The test set is too small to tell whether it meets publish.gate.max_wer: it has "
                f"{totals['utterances']:,} of the {self.gate.min_utterances:,} utterances that "
                "publish.gate.min_utterances asks for."
            )

    def keep_languages(self, live: Live, languages: Sequence[str]) -> None:
        if dropped := ", ".join(sorted({*live.languages} - {*languages})):
            fault = f"It lacks the live model's {dropped}"
            if self.gate.keep_languages:
                self.reasons.append(f"{fault} (publish.gate.keep_languages).")
            else:
                self.notes.append(f"{fault}.")

    def compare(
        self, counted: Mapping[str, Paired], live: Live, languages: Sequence[str]
    ) -> dict[str, Any] | None:
        present = {code for paired in counted.values() for code in paired.languages}
        if new := ", ".join(sorted(code for code in present if not live.knows(code))):
            self.notes.append(f"The live model lacks {new}, so the comparison leaves that out.")
        common = {code for code in {*languages, *present} if live.knows(code)}
        found = {}
        for name, paired in counted.items():
            expected = common & {*paired.languages}
            if name == MAIN_TEST_SET:  # It answers for the languages that no test set has.
                expected |= common - present
            comparison = paired.comparison()
            doubts = [
                *self._shrunk(name, comparison, live, common),
                *self._too_small(name, comparison, expected),
            ]
            self.doubts.extend(doubts)
            if comparison:
                found[name] = comparison
                self._judge(name, comparison, can_tell=not doubts)
        for name in sorted(live.tested.keys() - counted.keys()):
            self.notes.append(f"corpus.test_sets no longer has {name}, so that is left out.")
        whole = found.pop(MAIN_TEST_SET, {}) | ({"test_sets": found} if found else {})
        if live.no_speech:
            whole["no_speech"] = asdict(live.no_speech)
            self._judge_no_speech(live.no_speech)
        return whole or None

    def compare_sound(self, metrics: Mapping[str, Any], live: Live) -> None:
        """Of synthetic speech. Neither score needs the judge, so the stored ones still hold."""
        for key, name in _SOUND.items():
            if key not in metrics or key not in live.metrics:
                continue
            new, old, margin = metrics[key], live.metrics[key], getattr(self.gate, f"{key}_margin")
            found = (
                f"Its {name} is {new['spoken']:.2f} and the live model's {old['spoken']:.2f}, "
                f"where the recordings have {new['recorded']:.2f}"
            )
            can_tell = min(new["utterances"], old["utterances"]) >= self.gate.min_utterances
            if can_tell and margin is not None and old["spoken"] - new["spoken"] > margin:
                self.breaks(f"{key}_margin", found)
            else:
                self.notes.append(f"{found}.")

    def _shrunk(
        self, name: str, comparison: dict[str, Any] | None, live: Live, common: set[str]
    ) -> Iterator[str]:
        rows = comparison["languages"] if comparison else {}
        now = {code: rows[code]["utterances"] if code in rows else 0 for code in common}
        lost = [
            f"{code} has {now[code]:,} of its {before:,} utterances"
            for code, before in live.tested.get(name, {}).items()
            if code in common and now[code] < (1 - _MOST_LOST) * before
        ]
        if not lost:
            return
        fault = f"{_title(name)} has shrunk since {live.version} was published: {', '.join(lost)}."
        if live.version in self.gate.accept_smaller_test_set:
            self.notes.append(fault)
        else:
            yield (
                f"{fault} Restore the others or, if that is meant, set "
                f"publish.gate.accept_smaller_test_set to {live.version}."
            )

    def _too_small(
        self, name: str, comparison: dict[str, Any] | None, expected: set[str]
    ) -> Iterator[str]:
        nothing, rows = {"utterances": 0, "words": 0}, comparison["languages"] if comparison else {}
        problem = f"{_title(name)} is too small to tell"
        least = f"publish.gate.min_utterances is {self.gate.min_utterances:,}. Add test rows"
        if expected and self._is_too_small(totals := comparison or nothing):
            yield (
                f"{problem}: the utterances that both models can be scored on number "
                f"{totals['utterances']:,}, and {least}, or lower that."
            )
        elif few := [
            f"{code} ({row['utterances']:,})"
            for code in sorted(expected - {*self.gate.untested_languages})
            if self._is_too_small(row := rows.get(code, nothing))
        ]:
            yield (
                f"{problem} in {', '.join(few)}: {least}, or list the language under "
                "publish.gate.untested_languages."
            )

    def _is_too_small(self, totals: Mapping[str, Any]) -> bool:
        size = max(totals["utterances"], totals["words"] // _WORDS_PER_UTTERANCE)
        return size < self.gate.min_utterances

    def _judge(self, name: str, comparison: dict[str, Any], *, can_tell: bool) -> None:
        """An extra test set guards against losses, so it need not show a gain."""
        is_main, overall = name == MAIN_TEST_SET, _in_words(comparison)
        where = "" if is_main else f"Test set {name}: "
        faults = [*self._worse_languages(comparison)] if can_tell else []
        if not can_tell or _meets(self.gate.require if is_main else "within_noise", comparison):
            self.notes.insert(0 if is_main else len(self.notes), where + overall)
        elif is_main:
            faults.insert(0, f"{overall} publish.gate.require is {self.gate.require}.")
        else:
            faults.insert(0, f"{overall} Only publish.gate.require: nothing lets that pass.")
        self.reasons.extend(where + fault for fault in faults)

    def _worse_languages(self, comparison: dict[str, Any]) -> Iterator[str]:
        margin, cer_margin = self.gate.language_margin, self.gate.cer_margin
        for code, row in comparison["languages"].items():
            if self._is_too_small(row):  # One of `untested_languages`.
                continue
            rise = (row["errors"] - row["live_errors"]) / max(row["words"], 1)
            if margin is not None and rise > margin:
                name, units = name_measure([code], comparison["by_characters"])
                yield self._against(
                    "language_margin",
                    f"In {code}, its {name} is {_rates(row)} ({row['errors']:,} errors against "
                    f"{row['live_errors']:,}, in {row['words']:,} {units})",
                )
            new, live = comparison["cer"][code]["new"], comparison["cer"][code]["live"]
            if cer_margin is not None and round(new - live, 12) > cer_margin:
                fault = f"In {code}, its CER is {new:.2%} and the live model's {live:.2%}"
                yield self._against("cer_margin", fault)

    def _judge_no_speech(self, counts: NoSpeech) -> None:
        found = (
            f"It writes words for {counts.with_words} of {counts.clips} clips of silence and "
            f"noise, and the live model for {counts.live_with_words}"
        )
        rise = (counts.with_words - counts.live_with_words) / counts.clips
        if self.gate.no_speech_margin is not None and rise > self.gate.no_speech_margin:
            self.breaks("no_speech_margin", found)
        else:
            self.notes.append(f"{found}.")

    def _against(self, key: str, fault: str) -> str:
        return f"{fault}; publish.gate.{key} is {str(getattr(self.gate, key)).lower()}."


def _signs_of_divergence(health: Mapping[str, float]) -> Iterator[str]:
    steps, skipped = health.get("steps", 0), health.get("skipped_steps", 0)
    if skipped > _MOST_SKIPPED * steps:
        yield f"{skipped:,.0f} of {steps:,.0f} steps were skipped"
    if not health.get("dev_loss_finite", True):
        yield "its last dev loss was not finite"


def _meets(require: str, comparison: dict[str, Any]) -> bool:
    low, high = comparison["interval"]
    return {
        "better": high < 0,
        "no_worse": comparison["difference"] <= 0,
        "within_noise": low <= 0,
    }[require]


def _in_words(comparison: dict[str, Any]) -> str:
    low, high = (100 * end for end in comparison["interval"])
    name, units = name_measure(comparison["languages"], comparison["by_characters"])
    return (
        f"Its {name} is {_rates(comparison)}: {100 * comparison['difference']:+.2f} points, with "
        f"a 95% interval of {low:+.2f} to {high:+.2f} on {comparison['words']:,} {units}."
    )


def _rates(totals: dict[str, Any]) -> str:
    ours, theirs = (totals[key] / max(totals["words"], 1) for key in ("errors", "live_errors"))
    return f"{ours:.2%} and the live model's {theirs:.2%}"


def _title(test_set: str) -> str:
    return "The test set" if test_set == MAIN_TEST_SET else f"The test set {test_set}"
