"""Finds the language of clips, with any recogniser that gives likelihoods."""

from collections import Counter
from collections.abc import Collection
from unicodedata import name as character_name

import numpy as np

from speechmill.evaluation.transcriber import EncodedClips
from speechmill.modeling.ctc_likelihood import CtcClips
from speechmill.text.languages import Languages

UNDETERMINED = "und"  # ISO 639's code for it.


def detect_languages(clips: EncodedClips, count: int, candidates: Collection[str]) -> list[str]:
    """The likeliest of `candidates` for each of the `count` clips.

    A model that cannot tell transcribes in each. The script of what it wrote decides, and then
    its confidence; between equals, the first candidate. With no candidates, the script alone does.
    """
    codes = [*candidates]
    if not codes:
        first = {language.script: language.code for language in reversed([*Languages()])}
        texts = clips.transcribe([UNDETERMINED] * count)
        return [first.get(script_of(text) or "", "en") for text in texts]
    if told := clips.language_probabilities():
        return [max(codes, key=lambda code: row.get(code, 0.0)) for row in told]
    scores, known = [], Languages()
    confidences: dict[tuple[str, ...], list[float]] = {}
    for code in codes:
        texts, language = clips.transcribe([code] * count), known.find(code)
        # A CTC model writes the same whatever it is told.
        key = (*texts, "" if isinstance(clips, CtcClips) else code)
        if key not in confidences:
            confidences[key] = [f.confidence for f in clips.likelihoods(texts, [code] * count)]
        scripts = language.script.split("/") if language else ["Other"]
        fits = [scripts == ["Other"] or script_of(text) in scripts for text in texts]
        scores.append(np.add(fits, confidences[key]))
    return [codes[at] for at in np.argmax(scores, axis=0)]


def script_of(text: str) -> str | None:
    """That of most of its letters, as the table of languages names it."""
    names = Counter(character_name(char, "?").split()[0] for char in text if char.isalpha())
    if not names:
        return None
    first = names.most_common(1)[0][0].title()
    longer = {"Cjk": "Han", "Hiragana": "Han", "Katakana": "Han"}
    return (longer | {"Ol": "Ol_Chiki", "Meetei": "Meetei_Mayek"}).get(first, first)
