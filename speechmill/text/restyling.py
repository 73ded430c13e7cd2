"""Gives plain transcripts the casing and punctuation that a model wrote for the same speech.

No word is changed, added or dropped, however wrong the model was.
"""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from rapidfuzz.distance import Levenshtein

_FULL_STOPS = ".।。۔"
SENTENCE_MARKS = _FULL_STOPS + "?!？！؟॥"
_MARKS = SENTENCE_MARKS + ",;:、，،"

Passage = tuple[Sequence[str], str]  # The transcripts of some clips, and what was heard in them.


@dataclass(frozen=True)
class _Heard:
    word: str
    mark: str  # After it.
    opens_sentence: bool


def is_plain(transcript: str) -> bool:
    """Whether it is all in one case, or has no punctuation in a script without case."""
    if transcript.lower() == transcript.upper():
        return not _has_marks(transcript)
    return transcript.islower() or transcript.isupper()


def is_styled(heard: str) -> bool:
    return _has_marks(heard) and not (heard.islower() or heard.isupper())


def restyle(passages: Sequence[Passage]) -> list[list[str]]:
    """Each passage's transcripts, each as whole sentences. All must be in one language.

    A word that the model missed is cased as it mostly wrote that word elsewhere.
    """
    heard = [[*_words(text)] for _, text in passages]
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for word in chain.from_iterable(heard):
        if not word.opens_sentence:
            spellings[word.word.lower()][word.word] += 1
    usual = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    stops = Counter(w.mark for w in chain.from_iterable(heard) if w.mark and w.mark in _FULL_STOPS)
    stop = max(stops, key=stops.__getitem__, default="")
    return [
        [*_restyle_passage(transcripts, words, usual, stop)]
        for (transcripts, _), words in zip(passages, heard, strict=True)
    ]


def _restyle_passage(
    transcripts: Sequence[str], heard: Sequence[_Heard], usual: dict[str, str], stop: str
) -> Iterator[str]:
    said = [_bare(word).lower() for text in transcripts for word in text.split()]
    matched = {
        block.a + n: heard[block.b + n]
        for block in Levenshtein.editops(said, [w.word.lower() for w in heard]).as_matching_blocks()
        for n in range(block.size)
    }
    start = 0
    for text in transcripts:
        words, opens, written = text.lower().split(), True, []
        adds_marks, end = not _has_marks(text), start + len(words)
        for at, word in enumerate(words, start):
            match = matched.get(at)
            cased = match.word if match and not match.opens_sentence else usual.get(said[at])
            word = word.replace(said[at], cased or said[at], 1)
            if opens and word[0].title().lower() == word[0]:  # Not so for ß.
                word = word[0].title() + word[1:]
            mark = match.mark if match else ""
            if at == end - 1:
                mark = mark if mark and mark in SENTENCE_MARKS else stop
            elif (
                at + 1 not in matched
            ):  # A mark beside a misheard word belongs to another sentence.
                mark = ""
            written.append(word + mark * adds_marks)
            opens = written[-1][-1] in SENTENCE_MARKS
        start = end
        yield " ".join(written)


def _words(text: str) -> Iterator[_Heard]:
    opens = True
    for word in text.split():
        if bare := _bare(word):
            after = word[word.index(bare) + len(bare) :]
            mark = "" if ".." in after else next((c for c in after if c in _MARKS), "")
            yield _Heard(bare, mark, opens)
            opens = any(c in SENTENCE_MARKS for c in after)


def _bare(word: str) -> str:
    return word.strip("".join(c for c in word if unicodedata.category(c)[0] == "P"))


def _has_marks(text: str) -> bool:
    """The one in 3.5 does not count."""
    return any(word[-1] in _MARKS for word in text.split())
