"""A Parakeet's word pieces, and which of them a language may use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np
import regex

from speechmill.base.errors import UserError
from speechmill.text.languages import Languages

WORD_START = "▁"
_NO_TEXT = regex.compile(r"<\|.*\|>|<(unk|pad|blank)>")  # Such as <|nospeech|>.
_BYTE = regex.compile(r"<0x..>")
_MORE_SCRIPTS = {"ja": ["Hiragana", "Katakana"], "ko": ["Han"], "sr": ["Latin"]}


@dataclass(frozen=True)
class Pieces:
    names: Sequence[str]  # By id. The blank may follow the last.
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    _foreign: dict[tuple[str, ...], np.ndarray | None] = field(default_factory=dict)

    @classmethod
    def from_tokenizer(cls, file: Path, size: int) -> Self:
        """`size` is the number of the model's tokens, with the blank."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(file))
        tokenizer.encode_special_tokens = True  # "<pad>" in a transcript is text.
        names = [tokenizer.id_to_token(n) or "" for n in range(size)]
        return cls(
            names,
            lambda word: [
                n for n in tokenizer.encode(word, add_special_tokens=False).ids if n < size
            ],
            lambda ids: tokenizer.decode([n for n in ids if _is_text(names[n])]),
        )

    @classmethod
    def from_sentencepiece(cls, model: bytes, punctuation: str) -> Self:
        """NeMo takes out a space before any of `punctuation`."""
        from sentencepiece import SentencePieceProcessor

        pieces = SentencePieceProcessor(model_proto=model)
        space = regex.compile(rf"\s(?=[{regex.escape(punctuation)}])" if punctuation else "$^")
        names = pieces.id_to_piece([*range(len(pieces))])
        return cls(names, pieces.encode, lambda ids: space.sub("", pieces.decode(ids)))

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(self.decode([*ids]).split())

    def words(self, ids: Sequence[int]) -> list[list[int]]:
        words: list[list[int]] = []
        for number in ids:
            if not words or (self.names[number].startswith(WORD_START) and self.text(words[-1])):
                words.append([])
            words[-1].append(number)
        return words

    def spell(self, text: str, written: Sequence[int]) -> list[list[int]]:
        """Each word's ids. A word that the model has `written` keeps the pieces that it chose."""
        own = {self.text(word): word for word in self.words(written)}
        return [
            own.get(word) or [n for n in self.encode(word) if _is_text(self.names[n])]
            for word in text.split()
        ]

    def foreign(self, language: str, model: Path) -> np.ndarray:
        """The ids of the pieces with a letter of another script than the language's."""
        if (scripts := _scripts_of(language)) not in self._foreign:
            self._foreign[scripts] = self._outside(scripts) if scripts else np.zeros(0, int)
        if (found := self._foreign[scripts]) is None:
            raise UserError(
                f'{model} cannot write the language "{language}": it has no letter of its script. '
                "Name another model, or fine-tune this one."
            )
        return found

    def _outside(self, scripts: Sequence[str]) -> np.ndarray | None:
        """None if no piece is within them."""
        own = "".join(rf"\p{{scx={script}}}" for script in scripts)
        texts = {n: name for n, name in enumerate(self.names) if _is_text(name)}
        if not any(
            map(regex.compile(rf"(?=\p{{L}})[{own}]|{_BYTE.pattern}").match, texts.values())
        ):
            return None
        other = regex.compile(rf"(?![{own}\p{{scx=Common}}])\p{{L}}")
        found = [n for n, name in texts.items() if other.search(name) and not _BYTE.match(name)]
        return np.array(found, int)


def _is_text(name: str) -> bool:
    return not _NO_TEXT.fullmatch(name)


@lru_cache(1024)
def _scripts_of(code: str) -> tuple[str, ...]:
    """By their names or ISO 15924 codes. Empty if they are not known."""
    if not (language := Languages().find(code)):
        return ()
    scripts = language.script.split("/")
    if scripts == ["Other"]:
        import langcodes

        scripts = [langcodes.get(language.code).maximize().script or "Other"]
    try:
        regex.compile(rf"\p{{scx={scripts[0]}}}")
    except regex.error:
        return ()
    return (*scripts, *_MORE_SCRIPTS.get(language.code, ()))
