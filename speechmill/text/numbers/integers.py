"""Whole numbers as words: indic-numtowords for Indic languages, and CLDR's rules for the others."""

from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import islice, product

from indic_numtowords import num2words
from unicode_rbnf import RbnfEngine

from speechmill.text.numbers.vocabulary import ALSO, INDIC, MISSPELT, SCALES

_CRORE, _LAKH = 10**7, 10**5
_MOST_READINGS = 2000  # Tamil's variants multiply.
_KANNADA_HUNDREDS = "ನೂರ ಇನ್ನೂರ ಮುನ್ನೂರ ನಾನೂರ ಐನೂರ ಆರುನೂರ ಏಳುನೂರ ಎಂಟುನೂರ ಒಂಬೈನೂರ"


def phrases(*parts: Iterable[str]) -> list[str]:
    """Each way to take one alternative from every part, the first ones first."""
    ways = islice(product(*parts), _MOST_READINGS)
    return list(dict.fromkeys(" ".join(" ".join(way).split()) for way in ways))


@cache
def has_words(language: str | None) -> bool:
    return language in INDIC or language == "ur" or language in RbnfEngine.get_supported_languages()


@lru_cache(maxsize=1 << 14)
def cardinals(number: int, language: str) -> list[str]:
    """The ways to say a number that is not negative, the usual one first."""
    if language == "en":
        usual = by_rule(number, "en", "spellout-numbering")
        ways = [usual, by_rule(number, "en", "spellout-numbering-verbose")]
        if _LAKH <= number < 100 * _CRORE:
            ways += phrases(num2words(number, "en", variations=True))
            ways.append(ways[-1].replace(" and ", " "))
        ways += ["a" + way[3:] for way in ways if way.startswith("one ")]
        return phrases(ways + [way[2:] for way in ways if way.startswith("a ")])
    if language not in INDIC and language != "ur":
        said = _engine(language).format_number(number)
        return phrases(map(_plain, [said.text, *said.text_by_ruleset.values()]))
    if number >= 100 * _CRORE:  # The library reads these digit by digit.
        crores, rest = divmod(number, _CRORE)
        crore = SCALES.get(language, {}).get(str(_CRORE), ["کروڑ"])
        return phrases(cardinals(crores, language), crore, _rest(rest, language))
    ways = _kannada(number) if language == "kn" else num2words(number, language, variations=True)
    if language == "ml" and number % 100 == 53:  # One of the library's variants says 54.
        ways = [way for way in ways if not way.endswith("നാല്")]
    for wrong, right in MISSPELT.get(language, {}).items():
        ways = phrases(way.replace(wrong, word) for way in ways for word in right)
    for usual, others in ALSO.get(language, {}).items():
        ways = phrases(way.replace(usual, word) for word in (usual, *others) for way in ways)
    one = "ఒక " if language == "te" else "" if number < 100 else cardinals(1, language)[0] + " "
    # "One" may be left out before a hundred, a thousand or a lakh.
    return phrases([*ways, *(way.removeprefix(one) for way in ways)])


def by_rule(number: int, language: str, rule: str) -> str:
    return _plain(_engine(language).format_number(number, ruleset_names=[rule]).text)


@cache
def _engine(language: str) -> RbnfEngine:
    return RbnfEngine.for_language(language)


def _plain(words: str) -> str:
    return words.replace("\xad", "").replace("-", " ").replace(",", "")


def _rest(number: int, language: str) -> list[str]:
    return cardinals(number, language) if number else [""]


def _kannada(number: int) -> list[str]:
    """The library gives 82's word for 83, and loses the tens of 110, 120 and so on."""
    for size, word in ((_CRORE, "ಕೋಟಿ"), (_LAKH, "ಲಕ್ಷ"), (1000, "ಸಾವಿರ")):
        count, rest = divmod(number, size)
        if count:
            linked = word + "ದ" * (rest > 0 and size != _CRORE)
            return phrases(_kannada(count), [linked], _kannada(rest) if rest else [""])
    count, rest = divmod(number, 100)
    if count:
        hundreds = _KANNADA_HUNDREDS.split()[count - 1]
        return phrases([hundreds, hundreds + "ಾ"], _kannada(rest)) if rest else [hundreds + "ು"]
    return ["ಎಂಬತ್ಮೂರು"] if number == 83 else phrases(num2words(number, "kn", variations=True))
