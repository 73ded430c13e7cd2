"""What a reader must know beside a test set's rates, in the same words wherever they are shown."""

from collections.abc import Iterator, Mapping
from typing import Any

from speechmill.evaluation.errors.intervals import ENOUGH_UNITS
from speechmill.evaluation.errors.listed_words import describe_listed

_IDS_SHOWN = 3
_FORMATTING = ("casing", "punctuation")
_LEFT_OUT = {
    "unreadable": "Clips that do not decode",
    "trained_on": "Test rows whose audio the model was trained on",
}


def remarks(scores: Mapping[str, Any]) -> list[str]:
    """Whole sentences."""
    lines = [*_on_base(scores.get("base")), *_on_overlap(scores)]
    if "terms" in scores:
        lines.append(describe_listed(scores["terms"]))
    if rates := [
        f"{scores[key]:.1%} in {key}" for key in _FORMATTING if scores.get(key) is not None
    ]:
        lines.append(f"Errors on the words that it got right: {' and '.join(rates)}.")
    if scores.get("small_sample"):
        lines.append(
            f"The test set has fewer than {ENOUGH_UNITS} speakers or utterances: too few to "
            "trust its intervals."
        )
    for key, what in _LEFT_OUT.items():
        if ids := scores.get(f"{key}_ids"):
            shown = ", ".join(map(repr, ids[:_IDS_SHOWN]))
            lines.append(f"{what} are left out: {scores[key]:,}, such as {shown}.")
    return lines


def _on_base(base: Mapping[str, Any] | None) -> Iterator[str]:
    if not base:
        return
    name, lacks = base["name"], ", ".join(base["lacks"])
    if not base["utterances"]:
        why = f"lacks {lacks}" if lacks else "could not transcribe"
        yield f"Its base, {name}, {why}, so there is no score from before training."
        return
    for rate, test in base["paired"].items():
        low, high = (100 * end for end in test["interval"])
        verdict = "better" if test["difference"] < 0 else "worse"
        verdict = verdict if test["p_value"] < 0.05 else "may be chance"
        found = f" ({low:+.1f} to {high:+.1f}), p = {test['p_value']:.2g}, {verdict}"
        if base["small_sample"]:  # The test would be far too sure.
            found = ", on too small a sample to tell"
        yield (
            f"{rate.upper()} went from {base['before'][rate]:.1%} ({name}) to "
            f"{base['after'][rate]:.1%}: {100 * test['difference']:+.1f} points{found}."
        )
    if lacks:
        yield f"{name} lacks {lacks}, so before and after leave that out."


def _on_overlap(scores: Mapping[str, Any]) -> Iterator[str]:
    if not (overlap := scores.get("overlap")):
        return
    if overlap["sentences"]:
        yield (
            f"{overlap['sentences']:,} of {scores['utterances']:,} test utterances have a sentence "
            "that is also in the training split."
        )
    if "seen" in overlap:
        seen, unseen = (
            "WER {wer:.1%}, CER {cer:.1%}".format_map(overlap[key]) if key in overlap else "none"
            for key in ("seen", "unseen")
        )
        yield f"Seen in training: {seen}. Unseen: {unseen}."
    if unchecked := overlap["unchecked"]:
        yield f"{unchecked:,} more training clips were not read, and may repeat test audio."
