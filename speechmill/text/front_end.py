"""Text as the symbols that a voice learns and says. Training and `speak` share it."""

import gzip
import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Self

import regex

from speechmill.base.files import read_json, write_json
from speechmill.text.english import CMUDICT, VOWELS, Dictionary
from speechmill.text.languages import Languages
from speechmill.text.normalize import normalize
from speechmill.text.spoken import PHONEMES, check_pronunciations, respell, write_out
from speechmill.text.syllables import Rule, rewrite, sound_rules

_SETTINGS, _WORDS = "front_end.json", "front_end_words.tsv.gz"
_MARKS = {
    **dict.fromkeys(",;:—–()[]،؛、，；：", ","),
    **dict.fromkeys(".…।॥|۔。", "."),
    **dict.fromkeys("?؟？", "?"),
    **dict.fromkeys("!！", "!"),
}
_PAUSES = (" ", ",", ".", "?", "!")
_TOKEN = regex.compile(
    rf"(?P<phonemes>{PHONEMES})|(?P<word>[\p{{L}}\p{{N}}][\p{{L}}\p{{M}}\p{{N}}\u200d]*(?:'\p{{L}}+)*)"
    rf"|[{regex.escape(''.join(_MARKS))}]"
)
_LONGEST_INITIALS, _RARE = 4, 20


class FrontEnd:
    """English becomes phonemes, Indic scripts a letter a sound, and others lower-case characters.

    `symbols` are those of the training texts, and an id is a place among them.
    """

    FILES = (_SETTINGS, _WORDS)

    def __init__(
        self,
        symbols: Sequence[str],
        pronunciations: Mapping[str, str],
        words: Path | None,
        rules: Sequence[Rule],
    ) -> None:
        self.symbols, self.pronunciations, self._words = list(symbols), dict(pronunciations), words
        self.rules, self.is_sound = list(rules), [symbol not in _PAUSES for symbol in symbols]
        self._ids = {symbol: at for at, symbol in enumerate(symbols)}
        self._dictionary = Dictionary(words) if words else None
        # What training lacked is said as the nearest thing that it had.
        nearest = {"?": ".", "!": ".", ".": ",", ",": " "}
        stand_ins = [(mark, nearest[mark]) for mark in ",.?!"]
        for vowel in VOWELS:
            stand_ins += [(vowel + a, vowel + b) for a, b in ("21", "20", "12", "10", "02", "01")]
            stand_ins.append((vowel, f"{vowel}1"))
        for symbol, other in stand_ins:
            if other in self._ids:
                self._ids.setdefault(symbol, self._ids[other])

    @classmethod
    def fit(
        cls,
        texts: Mapping[str, Iterable[str]],
        *,
        phonemes: bool = True,
        pronunciations: Mapping[str, str] | None = None,
    ) -> Self:
        """`texts` are by language. Without `phonemes`, every word is read by its characters."""
        check_pronunciations(pronunciations or {}, "model.pronunciations")
        words = CMUDICT if phonemes and texts.get("en") else None
        letters = {letter for sentences in texts.values() for text in sentences for letter in text}
        rules = sound_rules(letters) if phonemes else []
        reader, heard = cls([], pronunciations or {}, words, rules), Counter(" ")
        for language, sentences in texts.items():
            for sentence in sentences:
                heard.update(reader.read(sentence, language))
        # A vowel that is rare with one stress is learnt better with its usual one.
        usual = {max((vowel + s for s in "102"), key=heard.__getitem__) for vowel in VOWELS}
        rare = {vowel + s for vowel in VOWELS for s in "012" if heard[vowel + s] < _RARE} - usual
        return cls(sorted(heard.keys() - rare), reader.pronunciations, words, rules)

    def save(self, folder: Path) -> None:
        """With its dictionary and rules, so that no later release changes what a model reads."""
        values = {key: getattr(self, key) for key in ("symbols", "pronunciations", "rules")}
        write_json(
            folder / _SETTINGS, {"format_version": 1, "phonemes": bool(self._words), **values}
        )
        if self._words:
            shutil.copyfile(self._words, folder / _WORDS)
        else:
            (folder / _WORDS).write_bytes(gzip.compress(b"", mtime=0))

    @classmethod
    def load(cls, folder: Path) -> Self:
        values = read_json(folder / _SETTINGS, format_version=1)
        words = folder / _WORDS if values["phonemes"] else None
        return cls(values["symbols"], values["pronunciations"], words, values["rules"])

    def encode(self, text: str, language: str) -> list[int]:
        """Leaves out the symbols that `missing` gives."""
        return [self._ids[symbol] for symbol in self.read(text, language) if symbol in self._ids]

    def missing(self, text: str, language: str) -> list[str]:
        """The text's sounds that training never had, with repeats."""
        symbols = self.read(text, language)
        return [symbol for symbol in symbols if symbol not in self._ids and symbol not in _PAUSES]

    def read(self, text: str, language: str) -> list[str]:
        """Words with one space between them, each followed by at most one of , . ? and !."""
        text, has_case = unicodedata.normalize("NFC", text), not text.isupper()
        text = write_out(respell(text, self.pronunciations), language).replace("’", "'")
        text = re.sub(r"--+| - ", "—", regex.sub(r"(?!\u200d)\p{Cf}", "", text))
        symbols: list[str] = []
        for token in _TOKEN.finditer(text):
            if token["phonemes"]:
                symbols += [" ", *token[0][1:-1].split()]
            elif token["word"]:
                for word in self._pronounce(token[0], language, has_case):
                    symbols += [" ", *word]
            elif symbols and symbols[-1] not in _PAUSES:
                symbols.append(_MARKS[token[0]])
            elif symbols and symbols[-1] == ",":
                symbols[-1] = _MARKS[token[0]]
        return symbols[1:]

    def _pronounce(self, word: str, language: str, has_case: bool) -> Iterator[Sequence[str]]:
        dictionary = self._dictionary if _takes_phonemes(language) else None
        plain = word.casefold()
        if dictionary and not plain.isascii():
            plain = regex.sub(r"\p{M}", "", unicodedata.normalize("NFKD", plain))
            plain = plain.translate(_LATIN_LETTERS)
        if not dictionary or not re.fullmatch("[a-z']+", plain):
            yield rewrite(normalize(word, language), self.rules)
        elif plain in dictionary.words:
            yield dictionary.pronounce(plain)
        elif has_case and word.isupper() and len(word) <= _LONGEST_INITIALS:
            yield from dictionary.spell(plain)
        else:
            yield dictionary.pronounce(plain)

    def lexicon(self, language: str) -> dict[str, list[str]]:
        """Lower-case words with their symbols, for programs that have no front end."""
        listed = self._dictionary.words if self._dictionary and _takes_phonemes(language) else {}
        words = {word: phonemes.split() for word, phonemes in listed.items()}
        words |= {word.lower(): self.read(word, language) for word in self.pronunciations}
        known = {symbol: self.symbols[at] for symbol, at in self._ids.items()}
        return {word: [known[s] for s in symbols if s in known] for word, symbols in words.items()}


_LATIN_LETTERS = str.maketrans({"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ı": "i"})


@lru_cache
def _takes_phonemes(code: str) -> bool:
    """In a language with a script of its own, a word in Latin letters is taken for English."""
    language = Languages().find(code)
    return code == "en" or (language is not None and not re.search("Latin|Other", language.script))
