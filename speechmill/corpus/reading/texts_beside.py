"""Finds the text or the subtitles that lie beside a recording."""

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from speechmill.base.s3.paths import scan
from speechmill.text.languages import Languages

_KINDS = ("srt", "vtt", "txt")  # Best first.
_TEXT = re.compile(rf"(.+)\.({'|'.join(_KINDS)})", re.IGNORECASE)


class TextsBeside:
    """`talk.mp4` may have `talk.srt`, or one that names its language, such as `talk.en.vtt`."""

    def __init__(self, languages: Languages) -> None:
        self._languages = languages
        self._in_folder = lru_cache(64)(self._list)

    def all(self, audio: Path) -> list[tuple[Path, str | None]]:
        """Best first, each with the language in its name."""
        return self._in_folder(audio.parent).get(audio.stem, [])

    def best(self, audio: Path, language: str) -> Path | None:
        """One that names another language is a translation."""
        return next((file for file, code in self.all(audio) if code in (None, language)), None)

    def _list(self, folder: Path) -> dict[str, list[tuple[Path, str | None]]]:
        found: dict[str, list[tuple[Path, str | None]]] = defaultdict(list)
        texts = filter(None, (_TEXT.fullmatch(entry.name) for entry in scan(folder)))
        for text in sorted(texts, key=lambda text: (_KINDS.index(text[2].lower()), text[0])):
            found[text[1]].append((folder / text[0], None))
            stem, _, tag = text[1].rpartition(".")
            if stem and (language := self._languages.find(tag)):
                found[stem].append((folder / text[0], language.code))
        return found
