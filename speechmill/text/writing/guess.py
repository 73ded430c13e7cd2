"""Whose number words and spellings apply to texts that come without a language."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from speechmill.text.languages import Languages
from speechmill.text.normalize import normalize
from speechmill.text.numbers.integers import cardinals
from speechmill.text.numbers.vocabulary import INDIC

_TEXTS_SAMPLED, _CHARS_SAMPLED = 500, 2000
_MOST_ACCENTED = 0.005  # Of the letters of an English text.
# What tells apart the languages that share a script.
_COMMON = {"hi": " (?:है|हैं|में|और|नहीं) ", "mr": " (?:आहे|आहेत|आणि|नाही) |ळ", "bn": "র", "as": "[ৰৱ]"}


def guess_language(*sides: Sequence[str]) -> str | None:
    """An Indic language, by its script and its words; or English, if hardly a letter has an
    accent; or None."""
    sampled = (text for texts in sides for text in texts[:: len(texts) // _TEXTS_SAMPLED + 1])
    sample = normalize(" ".join(text[:_CHARS_SAMPLED] for text in sampled))
    scripts = Counter[str]()
    for char, times in Counter(filter(str.isalpha, sample)).items():
        scripts["ascii" if char.isascii() else unicodedata.name(char, "?").split()[0]] += times
    if scripts["ascii"] >= (1 - _MOST_ACCENTED) * scripts.total():
        return "en"
    del scripts["ascii"]
    script, table = scripts.most_common(1)[0][0], Languages()

    def evidence(code: str) -> tuple[int, int]:
        numbers = {word for n in range(1001) for way in cardinals(n, code) for word in way.split()}
        common = len(re.findall(_COMMON[code], f" {sample} "))
        return common, sum(len(word) * sample.count(normalize(word)) for word in numbers)

    alike = [code for code in INDIC if table.require(code, "").script.upper() == script]
    return max(alike, key=evidence) if alike[1:] else next(iter(alike), None)
