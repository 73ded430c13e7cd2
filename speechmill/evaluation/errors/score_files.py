"""The result of `speechmill score`, as data and as text."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from speechmill.base.errors import UserError
from speechmill.base.progress import note
from speechmill.evaluation.errors.alignment import error_kinds
from speechmill.evaluation.errors.formatting import count_formatting, formatting_rates
from speechmill.evaluation.errors.intervals import ENOUGH_UNITS, compare, interval
from speechmill.evaluation.errors.listed_words import count_listed, describe_listed, listed_rates
from speechmill.evaluation.errors.transcripts import (
    HYPOTHESIS,
    REFERENCE,
    SPEAKER,
    read_texts,
    read_transcripts,
)
from speechmill.evaluation.scoring import Counts, compared, count_errors
from speechmill.text.languages import is_unspaced
from speechmill.text.normalize import is_mostly_unspaced, normalize
from speechmill.text.terms import Terms
from speechmill.text.writing.accepted import as_written
from speechmill.text.writing.guess import guess_language
from speechmill.text.writing.rules import USUAL, Rules

_IDS_SHOWN = 5
_TEXTS_SAMPLED = 1000


def score_files(
    reference: Path,
    hypothesis: Path,
    *,
    against: Path | None = None,
    speakers: Path | None = None,
    language: str | None = None,
    normalized: bool = True,
    rules: Rules = USUAL,
    like_whisper: bool = False,
    terms: Terms = (),
    reference_column: str | None = None,
    hypothesis_column: str | None = None,
) -> dict[str, Any]:
    """The keys are described in docs/reference/evaluation.md."""
    references = read_texts(reference, REFERENCE, reference_column).by_id
    given, written = [*references.values()], _as_written(references, reference)
    if not any(map(normalize if normalized else str.strip, written)):
        raise UserError(f"{reference} has no words to score against. Expected id<TAB>text lines.")
    files = {p: read_texts(p, HYPOTHESIS, hypothesis_column) for p in (hypothesis, against) if p}
    code = language or guess_language(written, *([*file.by_id.values()] for file in files.values()))
    if like_whisper and (code != "en" or not normalized):
        raise UserError("--like-whisper normalises English. Leave it out, or give --language en.")
    if terms and (like_whisper or not normalized):
        raise UserError("--terms needs the usual normaliser. Leave out the option that changes it.")
    speaker_of = _speakers_of(list(references), speakers) if speakers else None

    def prepare(heard: list[str]) -> tuple[list[str], list[str]]:
        if not normalized:
            return written, heard
        if not like_whisper:
            return compared(given, heard, [code] * len(given), rules)
        from whisper_normalizer.english import EnglishTextNormalizer

        whisper = EnglishTextNormalizer()
        return [*map(whisper, written)], [*map(whisper, heard)]

    def score_one(path: Path) -> tuple[dict[str, Any], Counts]:
        found = files[path]
        missing = [key for key in references if key not in found.by_id]
        extra = [key for key in found.by_id if key not in references]
        if extra and len(missing) == len(references):
            raise UserError(
                f'{path} shares no id with {reference}: it has "{extra[0]}", and the '
                f'references have "{missing[0]}". Use the same ids in both.'
            )
        if found.guessed and found.others and _repeats(found.by_id, references):
            raise UserError(
                f'{path}: the column "{found.guessed}" is the same as the references. Name the '
                f"hypotheses with {HYPOTHESIS.option}, from: {found.guessed}, "
                f"{', '.join(found.others[:20])}."
            )
        if found.guessed and found.others:
            note(f'{path}: scoring "{found.guessed}". {HYPOTHESIS.option} names another column.')
        heard = [found.by_id.get(key, "") for key in references]
        texts = prepare(heard)
        counts = count_errors(*texts)
        listed = count_listed(*texts, [code] * len(heard), terms) if terms else None
        return {
            **counts.summary(),
            **({} if listed is None else listed_rates(listed, counts.summary())),
            **error_kinds(*texts),
            **formatting_rates(count_formatting(given, heard)),
            "wer_interval": interval(counts.word_errors, counts.words, speaker_of),
            "cer_interval": interval(counts.char_errors, counts.chars, speaker_of),
            "missing": missing,
            "extra": extra,
        }, counts

    result, counts = score_one(hypothesis)
    result["normalized"] = normalized
    version = "whisper" if like_whisper else rules.version
    result["normalizer"], result["language"] = (version, code) if normalized else (None, None)
    by_characters = (language and is_unspaced(language)) or is_mostly_unspaced(
        normalize(" ".join(written[:: len(written) // _TEXTS_SAMPLED + 1]))
    )
    result["measure"] = "cer" if by_characters else "wer"
    if speaker_of:
        result["speakers"] = len(set(speaker_of))
    if against:
        result["against"], other = score_one(against)
        if by_characters:
            comparison = compare(counts.char_errors, other.char_errors, counts.chars, speaker_of)
        else:
            comparison = compare(counts.word_errors, other.word_errors, counts.words, speaker_of)
        result["comparison"] = asdict(comparison)
    return result


def format_scores(result: dict[str, Any], hypothesis: Path, against: Path | None) -> str:
    unit = "speakers" if "speakers" in result else "utterances"
    enough = result[unit] >= ENOUGH_UNITS
    lines = _format_one(result, hypothesis)
    if against:
        lines += _format_one(result["against"], against)
        difference, p_value = (result["comparison"][key] for key in ("difference", "p_value"))
        low, high = (100 * end for end in result["comparison"]["interval"])
        verdict = "neither is shown to be better"
        if p_value < 0.05:
            verdict = f"{hypothesis if difference < 0 else against} is better"
        found = f" ({low:+.2f} to {high:+.2f}), p = {p_value:.2g}: {verdict}"
        if not enough:  # The test would be far too sure.
            found = f", on too few {unit} to test: neither is shown to be better"
        lines.append(
            f"{result['measure'].upper()} difference {100 * difference:+.2f} points{found}."
        )
    if result["measure"] == "cer":
        lines.append("This language is written without spaces between words, so go by CER.")
    lines.append(
        f"{'Normalised' if result['normalized'] else 'Raw'} text; 95% intervals from resampling "
        f"{result[unit]:,} {unit}{'' if enough else ', too few to trust'}."
    )
    if result["normalized"]:
        rules = f"with the rules of {result['language']}"
        rules = rules if result["language"] else "with no number words: give --language"
        lines.append(f"Normaliser {result['normalizer']}, {rules}.")
    return "\n".join(lines)


def _format_one(result: dict[str, Any], path: Path) -> list[str]:
    wer, cer = (
        "{:.2%} ({:.2%} to {:.2%})".format(result[rate], *result[f"{rate}_interval"])
        for rate in ("wer", "cer")
    )
    kinds = "{substitutions:,} substituted, {deletions:,} deleted, {insertions:,} inserted"
    lines = [
        str(path),
        f"  WER {wer}, {result['errors']:,} errors in {result['words']:,} words",
        f"      {kinds.format(**result)}",
        f"  CER {cer}",
    ]
    for key in ("casing", "punctuation"):
        if result[key] is not None:
            lines.append(f"  {key.capitalize()} errors {result[key]:.2%}")
    if "terms" in result:
        lines.append(f"  {describe_listed(result['terms'])}")
    for key, fate in (("missing", "scored as empty"), ("extra", "with no reference to score by")):
        if ids := result[key]:
            shown = ", ".join(ids[:_IDS_SHOWN]) + (", ..." if len(ids) > _IDS_SHOWN else "")
            lines.append(f"  {len(ids):,} {key}, {fate}: {shown}")
    return lines


def _as_written(references: dict[str, str], path: Path) -> list[str]:
    texts = []
    for key, text in references.items():
        try:
            texts.append(as_written(text))
        except UserError as error:
            raise UserError(f'{path}, id "{key}": {error}') from None
    return texts


def _repeats(hypotheses: dict[str, str], references: dict[str, str]) -> bool:
    """Whether they are the references, but perhaps for case and punctuation."""
    shared = (key for key in references if key in hypotheses)
    return all(normalize(hypotheses[key]) == normalize(references[key]) for key in shared)


def _speakers_of(ids: Sequence[str], path: Path) -> list[str]:
    speakers = read_transcripts(path, SPEAKER)
    for key in ids:
        if not speakers.get(key):
            raise UserError(f'{path} names no speaker for "{key}". Add an id<TAB>speaker line.')
    return [speakers[key] for key in ids]
