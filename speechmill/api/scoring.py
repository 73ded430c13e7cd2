"""`speechmill.score`."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from speechmill.base.errors import UserError
from speechmill.text.languages import Languages


@dataclass(frozen=True)
class Score:
    """The rates are fractions: the errors of all utterances, over the references' length."""

    wer: float
    cer: float
    errors: int  # In words.
    words: int
    utterances: int
    languages: dict[str, "Score"] = field(default_factory=dict)
    normalizer: str = field(default="", compare=False)  # Compare only scores with the same.


def score(
    references: str | Iterable[str | Sequence[Sequence[str]]],
    hypotheses: str | Iterable[str],
    language: str | Iterable[str] | None = None,
    *,
    equivalences: Iterable[Iterable[str]] = (),
    across_scripts: bool = False,
) -> Score:
    """Error rates after the normalising that `speechmill evaluate` applies.

    `language` is one for all, or one for each utterance; without it, the script decides. A
    reference may be a list of words, each a list of its accepted spellings.
    """
    from speechmill.base.settings import parse_settings
    from speechmill.evaluation import scoring
    from speechmill.text.writing.guess import guess_language
    from speechmill.text.writing.rules import Rules

    own = {"equivalences": [*equivalences], "across_scripts": across_scripts}
    rules = parse_settings(Rules, own, file="score")
    if not isinstance(references, str):
        references = [_as_json(r) if isinstance(r, list | tuple) else r for r in references]
    expected, found = _texts(references, "references"), _texts(hypotheses, "hypotheses")
    if language is None or isinstance(language, str):
        labels = [language or ""] * len(expected)
    else:
        labels = _texts(language, "language")
    for name, texts in (("hypotheses", found), ("languages", labels)):
        if len(texts) != len(expected):
            raise UserError(f"There are {len(expected):,} references, and {len(texts):,} {name}.")
    table = Languages()  # A project may have added a language, so any other label is kept.
    codes = {label: known.code for label in {*labels} if (known := table.find(label))}
    if language is None:
        codes[""] = guess_language(expected, found) or ""
    scores = scoring.score(expected, found, [codes.get(label, label) for label in labels], rules)
    if not scores["words"]:
        raise UserError("The references have no words, so there is no error rate.")
    rows = [row for row in scores.pop("languages").items() if language is not None]
    by_language = {code: Score(**row, normalizer=rules.version) for code, row in rows if code}
    return Score(**scores, languages=by_language, normalizer=rules.version)


def _as_json(spellings: Sequence[object]) -> str:
    if not all(isinstance(word, list | tuple) for word in spellings):
        raise UserError(f"The reference {spellings!r} should be text, or a list of lists of texts.")
    return json.dumps(spellings, ensure_ascii=False, default=repr) if spellings else ""


def _texts(given: str | Iterable[Any], name: str) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given)
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise UserError(f"{name}[{at}] is {text!r}, and should be text.")
    return texts
