"""Finds what a text writes in digits, and says it in words.

English and the Indic languages have ordinals, decimals, money and percentages. About eighty other
languages have whole numbers. A number may be said in several ways, and the usual one comes first.
"""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from functools import cache, lru_cache

from speechmill.text.numbers.integers import by_rule, cardinals, has_words, phrases
from speechmill.text.numbers.vocabulary import HALVES, IRREGULAR, SCALES, SIGNS

_LONGEST = 15  # Digits. A longer number is read one digit at a time.
_INDIC_LETTER = "[\u0900-\u0963\u0970-\u0dff\u200c\u200d](?<!\\d)"
_RUPEE = r"₹|(?<!\w)(?:rs|inr|रु|रू|ரூ|రూ|ರೂ|રૂ|ਰੁ)\.?"
_HUNDREDTH = {"₹": "p", "$": "c", "€": "c", "£": "d"}
_SHORT_SCALES = {"k": "thousand", "m": "million", "mn": "million", "b": "billion", "bn": "billion"}
_FRACTIONS = {"½": "1/2", "¼": "1/4", "¾": "3/4", "⅓": "1/3", "⅔": "2/3"}
_HAS_DIGIT = re.compile(r"[\d½¼¾⅓⅔]")


def spell_out(text: str, language: str | None) -> str:
    """The text with each number in its usual words. `language` is a code.

    The rest is left as it is, and so is all of a text whose language has no number words.
    """
    return "".join(ways[0] for ways in pieces(text, language))


def pieces(text: str, language: str | None) -> Iterator[list[str]]:
    """The text from left to right: the ways to say each number, and `[text]` between them."""
    done = 0
    for start, end, ways in find(text, language):
        before = " " * (start > 0 and (start == done or text[start - 1].isalnum()))
        yield [text[done:start] + before]
        yield ways
        if text[end : end + 1].isalpha():
            yield [" "]
        done = end
    yield [text[done:]]


def has_digits(text: str) -> bool:
    if text.isascii():  # This is several times as fast as a search.
        return len(text.encode().translate(None, b"0123456789")) < len(text)
    return bool(_HAS_DIGIT.search(text))


def find(text: str, language: str | None) -> Iterator[tuple[int, int, list[str]]]:
    """Where each number starts and ends, with its signs and endings, and the ways to say it."""
    if language and has_digits(text) and has_words(language):
        for match in _pattern(language).finditer(text):
            yield match.start(), match.end(), _readings(language, **match.groupdict(""))


@cache
def _pattern(language: str) -> re.Pattern[str]:
    if language not in SIGNS:  # Their points and commas mean different things in each.
        return re.compile(r"(?<![\d.,])(?P<whole>\d+)(?![.,]?\d)")
    scales = "|".join(word for words in SCALES[language].values() for word in words)
    if language == "en":
        special = r"""(?P<clock>(?:[01]?\d|2[0-4]):[0-5]\d(?![\d:]\d))
            | (?P<fraction>(?:\d{1,3}\ ?)?[½¼¾⅓⅔]
              | (?<![/\d])(?:\d{1,3}\ )?(?:1/[2-58]|2/[35]|3/[458])(?![/\d]))"""
        ending = r"(?:st|nd|rd|th|['’]?s|(?(currency)(?:k|mn?|bn?)|k))(?!\w)"
    else:
        special = r"(?P<clock>\d\d?:\d\d(?![\d:]\d))"
        ending = f"(?:-?(?:{_INDIC_LETTER})+| (?:ஆம்|ஆவது|வது|वां|वाँ|वीं|वें|তম|ನೇ|వ)(?!{_INDIC_LETTER}))"
        ending = ending.replace(" ", r"\ ")
    return re.compile(
        rf"""{special}
        | (?P<minus>(?<![^\s(])(?<!\d\ )[-−])?
          (?:(?P<currency>[$€£¥]|{_RUPEE})\ ?)?
          (?P<whole>\d{{1,3}}(?:,\d\d)*(?:,\d{{3}})+(?!\d) | \d+ | (?<![\w.])(?=\.\d))
          (?:\.(?P<decimals>\d+))?
          (?:\ ?(?P<scale>{scales})(?!\w|{_INDIC_LETTER}))?
          (?:\ ?(?P<sign>%|(?<=\d)[$€£₹¢](?!\.?\d)|[$€£₹](?!\ ?\.?\d))
            | (?P<ending>{ending}))?""",
        re.VERBOSE | re.IGNORECASE,
    )


@lru_cache(maxsize=1 << 14)
def _readings(
    language: str,
    whole: str,
    *,
    decimals: str = "",
    scale: str = "",
    currency: str = "",
    sign: str = "",
    ending: str = "",
    minus: str = "",
    clock: str = "",
    fraction: str = "",
) -> list[str]:
    if clock:
        return _clock(clock[:-3], clock[-2:], language)
    if fraction:
        return _fraction(fraction)
    if language not in SIGNS:
        return _whole(whole, language)
    signs, ending, scale = SIGNS[language], ending.lower().lstrip(" -'’"), scale.lower()
    if ending in _SHORT_SCALES and currency:
        scale, ending = _SHORT_SCALES[ending], ""
    unit = ("₹" if currency[1:] else currency) or sign.replace("¢", "c")
    if ending:
        ways = _with_ending(whole, decimals, scale, ending, language)
    else:
        ways = _amount(whole, decimals, scale, language, is_bare=not unit)
    if unit:
        is_one = whole == "1" and not scale
        ways = phrases(ways, _units(unit, language, is_one and not decimals))
        if unit in _HUNDREDTH and len(decimals) == 2 and not scale and not ending:
            ways = _with_hundredths(whole, int(decimals), unit, language) + ways
    return phrases(signs["-"] if minus else [""], ways)


def _units(unit: str, language: str, is_one: bool) -> list[str]:
    words = SIGNS[language].get(unit) or SIGNS["en"][unit]
    return words[::-1] if is_one and language == "en" and unit != "%" else words


def _with_hundredths(whole: str, hundredths: int, unit: str, language: str) -> list[str]:
    count = _amount(whole or "0", "", "", language, is_bare=False)
    large = phrases(count, _units(unit, language, whole == "1"))
    if not hundredths:
        return large
    if _HUNDREDTH[unit] not in SIGNS[language]:
        return []
    number = cardinals(hundredths, language)
    small = phrases(number, _units(_HUNDREDTH[unit], language, hundredths == 1))
    if not whole.strip("0"):
        return small
    return phrases(large, ["and", ""] if language == "en" else [""], small) + phrases(large, number)


def _amount(whole: str, decimals: str, scale: str, language: str, *, is_bare: bool) -> list[str]:
    """A bare number has no unit, so it may be a year or a code."""
    digits = whole.replace(",", "")
    if len(digits) > _LONGEST or len(decimals) > _LONGEST:
        ways = _one_by_one(digits, language)
        return phrases(ways, *_after_point(decimals, language), [scale])
    value = Decimal(f"{digits or 0}.{decimals or 0}")
    if decimals:
        ways = _decimal(value, decimals, language)
    elif is_bare and not scale and "," not in whole:
        ways = _whole(digits, language)
    else:
        ways = cardinals(int(digits), language) + _in_hundreds(int(digits), language)
    scales = SCALES[language]
    if scale:
        size = next(size for size, words in scales.items() if scale in words)
        ways = phrases(ways + ["a"] * (value == 1 and language == "en"), [scale, *scales[size]])
        value *= int(size)
        if value == int(value) and value < 10**_LONGEST:
            ways += cardinals(int(value), language)
    for size, words in scales.items():  # 2,500,000 is also 2.5 million, and 350 is साढ़े तीन सौ.
        count = value / int(size)
        if 1 <= count < 1000 and count == round(count, 2):
            places = f"{count:.2f}".partition(".")[2].rstrip("0")
            if places and int(size) > 1000:
                ways = ways + phrases(_decimal(count, places, language), words)
            elif places and language != "en":
                ways = ways + phrases(_halves(count, language), words)
            elif int(size) > 1000:
                ways = ways + phrases(cardinals(int(count), language), words)
    return phrases(ways)


def _whole(digits: str, language: str) -> list[str]:
    one_by_one = _one_by_one(digits, language)
    if len(digits) > _LONGEST or (len(digits) > 1 and int(digits[0]) == 0):
        return one_by_one + (cardinals(int(digits), language) if len(digits) == 2 else [])
    number = int(digits)
    ways = cardinals(number, language) + _in_hundreds(number, language)
    if language == "en" and 100 < number < 10_000 and number % 100:
        pairs = phrases(cardinals(number // 100, "en"), _whole(f"{number % 100:02}", "en")[:1])
        pairs = [pair.replace("zero", "oh") for pair in pairs] + pairs
        is_year = 1100 < number < 2000 or 2010 <= number < 2100
        ways = pairs + ways if is_year else ways + pairs
    elif 1100 <= number < 2000:
        ways = _in_hundreds(number, language) + ways
    return phrases(one_by_one + ways if len(digits) > 9 else ways + one_by_one)


def _in_hundreds(number: int, language: str) -> list[str]:
    """Nineteen hundred and five."""
    count, rest = divmod(number, 100)
    hundred = SCALES.get(language, {}).get("100")
    if not (hundred and 10 < count < 100 and count % 10):
        return []
    tail = phrases(["", "and"] if language == "en" else [""], cardinals(rest, language))
    return phrases(cardinals(count, language), hundred, tail if rest else [""])


def _one_by_one(digits: str, language: str) -> list[str]:
    words = [cardinals(int(digit), language) for digit in digits]
    ways = [" ".join(word[min(variant, len(word) - 1)] for word in words) for variant in range(3)]
    if language == "en":
        ways += [ways[0].replace("zero", word) for word in ("oh", "o") if len(digits) > 1]
        ways += [re.sub(r"\b(\w+) \1\b", r"double \1", way) for way in ways]
    return phrases(ways)


def _after_point(decimals: str, language: str) -> list[list[str]]:
    return [SIGNS[language]["."], _one_by_one(decimals, language)] if decimals else []


def _decimal(value: Decimal, decimals: str, language: str) -> list[str]:
    whole = cardinals(int(value), language)
    if value < 1:
        whole = [*whole, "", *(["oh", "nought"] if language == "en" else [])]
    ways = phrases(whole, *_after_point(decimals, language))
    if len(decimals) == 2 and int(decimals[0]):
        ways += phrases(whole, SIGNS[language]["."], cardinals(int(decimals), language))
    if int(decimals[-1]) == 0:  # 2.50 is 2.5, and 2.0 is 2.
        ways += _decimal(value, decimals[:-1], language) if decimals[1:] else whole[:1]
    if language == "en":
        ways += [way.replace("zero", "oh") for way in ways]
    return ways + _halves(value, language)


def _halves(value: Decimal, language: str) -> list[str]:
    whole, part = cardinals(int(value), language), f"{value % 1:.3f}".strip("0")
    if language == "en":
        return phrases(whole, ["and a half"]) if part == ".5" and value > 1 else []
    words = HALVES[language]
    if own := words.get(f"{int(value)}{part}"):
        return own
    before = words.get(f"+{part}", []) if value > 1 else []
    return phrases(before, whole + [""] * (value < 2))


def _with_ending(whole: str, decimals: str, scale: str, ending: str, language: str) -> list[str]:
    ways = _amount(whole, decimals, scale, language, is_bare=ending not in ("st", "nd", "rd", "th"))
    if language != "en":
        written = _nfc(f"{int(whole)}{ending}") if len(whole) == 1 and not decimals else ""
        for start, stems in IRREGULAR.get(language, {}).items():
            if written.startswith(_nfc(start)):
                return [stem + written.removeprefix(_nfc(start)) for stem in stems]
        return phrases([*(_join(way, ending) for way in ways), *phrases(ways, [ending])])
    if ending == "k":
        return phrases(ways, ["k", "thousand"])
    if ending == "s":
        return [re.sub("y$", "ie", way) + "e" * way.endswith("x") + "s" for way in ways]
    return phrases(_ordinal(way) for way in ways if " point " not in way or decimals)


def _ordinal(cardinal: str) -> str:
    head, _, last = cardinal.rpartition(" ")
    return f"{head} {_ordinal_words().get(last, last + 'th')}".strip()


@cache
def _ordinal_words() -> dict[str, str]:
    numbers = (*range(20), *range(20, 100, 10))
    return {cardinals(n, "en")[0]: by_rule(n, "en", "spellout-ordinal") for n in numbers}


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


# In the Dravidian languages, an ending replaces the last vowel or the -m of the word before it.
_JOINS = (
    ("(?:ு|(?<=ம)்) (?:ஆ(?=ம்|வது)|(?=வது))", "ா"),
    ("ு (?:ம்)$", "ாம்"),
    ("ம் (?:இல்|ல்)$", "த்தில்"),
    ("ு (?:இல்|ல்)$", "ில்"),
    ("ు (?=వ$)", ""),
    ("ು (?=ನೇ|ನೆಯ|ರ)", ""),
    ("ം (?:ൽ|ല്\u200d?)$", "ത്തിൽ"),
    ("[്ു] (?:ൽ|ല്\u200d?)$", "ിൽ"),
    ("[്ു] (?:ആ|ാ)", "ാ"),
    ("[്ു] (?=മത്ത)", "ാ"),
    ("(?<=[ीा]स) (?=व[ाीे]$|व्या)", "ा"),  # Marathi: विसावा.
    ("শ শে$", "শে"),
)


def _join(words: str, ending: str) -> str:
    head, _, last = words.rpartition(" ")
    joined = f"{last} {ending}"
    for pattern, replacement in _JOINS:
        joined = re.sub(pattern, replacement, joined)
    return f"{head} {joined.replace(' ', '')}"


def _clock(hours: str, minutes: str, language: str) -> list[str]:
    hour = cardinals(int(hours), language)
    if language != "en":
        halves = _halves(int(hours) + Decimal(int(minutes)) / 60, language)
        return phrases(hour, cardinals(int(minutes), language) if int(minutes) else [""]) + halves
    if not int(minutes):
        return phrases(hour, ["o'clock", "", "hundred"])
    minute = cardinals(int(minutes), "en")
    past = {15: ["quarter past", "a quarter past"], 30: ["half past"]}.get(int(minutes), [])
    return phrases(hour, ["oh", "o", "zero"] if int(minutes) < 10 else [""], minute) + phrases(
        past, hour
    )


def _fraction(written: str) -> list[str]:
    for sign, plain in _FRACTIONS.items():
        written = written.replace(sign, f" {plain}")
    *whole, above, below = map(int, re.findall(r"\d+", written))
    names = {2: ["half"], 4: ["quarter", "fourth"]}.get(
        below, [_ordinal(cardinals(below, "en")[0])]
    )
    if above > 1:
        part = phrases(cardinals(above, "en"), [name + "s" for name in names])
    else:
        part = phrases(["a", "one"] if whole else ["one", "a", ""], names)
    return phrases(cardinals(whole[0], "en"), ["and"], part) if whole else part
