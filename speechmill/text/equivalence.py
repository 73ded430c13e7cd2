"""A reference and a hypothesis as they are scored: no way of writing counts as an error.

`normalize` alone decides what the same sentence is, for splits and leaks, and must not change.
Scoring goes further. It reads digits, contractions and abbreviations as the words that were said,
and where they can be read in several ways, in the way that the other text has.
"""

from collections.abc import Iterator
from functools import lru_cache

from rapidfuzz.distance import Levenshtein

from speechmill.text.languages import is_unspaced
from speechmill.text.normalize import normalize
from speechmill.text.numbers import spoken
from speechmill.text.numbers.vocabulary import INDIC
from speechmill.text.tags import without_tags
from speechmill.text.writing import english
from speechmill.text.writing.accepted import closest_spellings, lists_spellings
from speechmill.text.writing.choices import Choice, Words, as_units, closest, stretches
from speechmill.text.writing.rules import USUAL, Rules
from speechmill.text.writing.sounds import number_key, sounds_alike

_MOST_WORDS = 24  # Of a number that is looked for in another spelling.


def as_compared(
    reference: str, hypothesis: str, language: str | None, rules: Rules = USUAL
) -> tuple[str, str]:
    """Both as lower-case words with single spaces. `language` is a code.

    What the reference writes as one word stays one: "25" becomes "twenty‿five".
    """
    is_usual = language == "en" and not rules.equivalences
    one = english.plain(reference) if is_usual else None
    if one and (other := one if hypothesis == reference else english.plain(hypothesis)):
        return one, other
    if lists_spellings(reference):
        sides = [Words(t.split(), []) for t in closest_spellings(reference, hypothesis, language)]
    else:
        sides = [_read(reference, language)]
        sides.append(sides[0] if hypothesis == reference else _read(hypothesis, language))
    if rules.equivalences:
        sides = [_with_own(side, _groups(rules.equivalences, language)) for side in sides]
    expected, heard = _agree(*sides)
    if rules.across_scripts and expected != heard:
        heard = _in_scripts_of(expected, heard)
    return " ".join(expected), " ".join(heard)


def _agree(reference: Words, hypothesis: Words) -> tuple[list[str], list[str]]:
    if not (reference.choices or hypothesis.choices) or reference.words == hypothesis.words:
        return as_units(reference, hypothesis.words)
    expected: list[str] = []
    heard: list[str] = []
    for ours, theirs in stretches(reference, hypothesis):
        if theirs.choices:
            theirs = closest(_with_spellings_of(ours.words, theirs), ours.words)
        if ours.choices:
            ours = closest(_with_spellings_of(theirs.words, ours), theirs.words)
        left, right = as_units(ours, theirs.words)
        expected += left
        heard += right
    return expected, heard


def _read(text: str, language: str | None) -> Words:
    found, done = Words([], []), 0
    if spoken.has_digits(text):
        if language and is_unspaced(language):
            return Words(normalize(spoken.spell_out(text, language), language).split(), [])
        text = without_tags(text)
        for start, end, _ in spoken.find(text, language):
            _add_words(found, text[done:start], language)
            ways = _number(text[start:end], language)
            at = len(found.words)
            found.words.extend(ways[0].split())
            found.choices.append(
                Choice(at, len(found.words), ways, has_spellings=language in INDIC)
            )
            done = end
    _add_words(found, text[done:], language)
    return found


@lru_cache(maxsize=1 << 14)
def _number(written: str, language: str | None) -> tuple[str, ...]:
    """Speakers of the Indic languages often say their numbers in English."""
    codes = [language, "en"] if language in INDIC else [language]
    ways = (
        normalize(way, language)
        for code in codes
        for start, end, found in spoken.find(written, code)
        if (start, end) == (0, len(written))
        for way in found
    )
    return (*dict.fromkeys(ways),) or (normalize(spoken.spell_out(written, language), language),)


def _add_words(found: Words, text: str, language: str | None) -> None:
    if language != "en":
        found.words.extend(normalize(text, language).split())
        return
    words, places = english.read(english.after_number(text) if found.words else text)
    done = 0
    for place in places:
        found.words.extend(words[done:place])
        ways, at, done = english.ways(words[place]), len(found.words), place + 1
        found.words.extend(ways[0].split())
        if len(ways) > 1 or " " in ways[0]:
            found.choices.append(Choice(at, len(found.words), ways[1:]))
    found.words.extend(words[done:])


def _with_spellings_of(other: list[str], text: Words) -> Words:
    """Number words have many spellings. Those that `other` has become readings."""
    if not any(choice.has_spellings for choice in text.choices) or text.words == other:
        return text
    choices = [
        choice._replace(readings=[*choice.readings, *_spellings_in(other, choice)])
        if choice.has_spellings
        else choice
        for choice in text.choices
    ]
    return Words(text.words, choices)


def _spellings_in(words: list[str], number: Choice) -> Iterator[str]:
    keys, longest = _keys(number.readings)
    starts = {key[:1] for key in keys}
    for start, word in enumerate(words):
        if number_key(word)[:1] in starts:
            ends = range(start + 1, min(start + longest, len(words)) + 1)
            phrases = (" ".join(words[start:end]) for end in ends)
            yield from (phrase for phrase in phrases if number_key(phrase) in keys)


@lru_cache(maxsize=1 << 12)
def _keys(readings: tuple[str, ...]) -> tuple[set[str], int]:
    longest = max(len(reading.split()) for reading in readings)
    return {*map(number_key, readings)}, min(2 * longest + 1, _MOST_WORDS)


_Groups = dict[str, dict[tuple[str, ...], list[str]]]  # By first word, then by phrase.


@lru_cache(maxsize=64)
def _groups(equivalences: tuple[tuple[str, ...], ...], language: str | None) -> _Groups:
    groups: _Groups = {}
    for group in equivalences:
        phrases = [tuple(_read(phrase, language).words) for phrase in group]
        for phrase in filter(None, phrases):
            groups.setdefault(phrase[0], {}).setdefault(phrase, []).extend(map(" ".join, phrases))
    return groups


def _with_own(text: Words, groups: _Groups) -> Words:
    """The longest of the project's phrases at each word is a choice, in place of those in it."""
    words, own = text.words, list[Choice]()
    for at, word in enumerate(words):
        if word in groups and at >= (own[-1].end if own else 0):
            here = [phrase for phrase in groups[word] if phrase == (*words[at : at + len(phrase)],)]
            if longest := max(here, key=len, default=None):
                end = at + len(longest)
                usual = [way for c in text.choices if c[:2] == (at, end) for way in c.readings]
                own.append(Choice(at, end, [*groups[word][longest], *usual]))
    taken = {at for choice in own for at in range(choice.start, choice.end)}
    others = [c for c in text.choices if taken.isdisjoint([c.start, *range(c.start, c.end)])]
    return Words(words, sorted([*own, *others], key=lambda choice: choice[:2]))


def _in_scripts_of(expected: list[str], heard: list[str]) -> list[str]:
    """The hypothesis, with each word that the reference has in another script written as there."""
    found: list[str] = []
    for ours, theirs in stretches(Words(expected, []), Words(heard, [])):
        edits = Levenshtein.opcodes(ours.words, theirs.words)
        wrong = [w for e in edits if e.tag != "equal" for w in ours.words[e.src_start : e.src_end]]
        choices = []
        for at, word in enumerate(theirs.words):
            others = (one for one in dict.fromkeys(wrong) if one.isascii() != word.isascii())
            if alike := [one for one in others if sounds_alike(one, word)]:
                choices.append(Choice(at, at + 1, alike))
        found += closest(Words(theirs.words, choices), ours.words).words
    return found
