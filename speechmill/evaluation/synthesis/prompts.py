"""The texts that a text-to-speech model is scored on: a user's file, or held-out transcripts."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from speechmill.base.errors import UserError
from speechmill.corpus.reading.formats.tables import read_tsv, without_empty_columns
from speechmill.corpus.store import Utterance
from speechmill.text.languages import Languages

_LANGUAGE, _TEXT = {"lang", "language"}, {"text", "prompt", "transcript", "sentence"}
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def sayable(text: str) -> str:
    """In the form of the corpus's transcripts. Empty if it has no letter or digit."""
    text = " ".join(unicodedata.normalize("NFC", _CONTROL.sub(" ", text)).split())
    return text if any(character.isalnum() for character in text) else ""


def choose_prompts(
    file: str | None, held_out: Sequence[Utterance], languages: Sequence[str]
) -> list[Utterance]:
    return read_prompts(Path(file), languages) if file else [*held_out]


def read_prompts(path: Path, languages: Sequence[str]) -> list[Utterance]:
    """`language<TAB>text` lines, or texts alone if the corpus has one language.

    Under a header, the columns may be in any order, and among others.
    """
    prompts: list[Utterance] = []
    columns: list[int] = []
    for number, cells in read_tsv(path, always_unquotes=True):
        where = f"{path}, line {number}"
        if not prompts and not columns and (columns := _named_columns(cells, languages)):
            header = cells
            continue
        if columns and len(cells) > max(columns) and not any(cells[len(header) :]):
            cells = [cells[at] for at in columns]
        cells = without_empty_columns(cells)
        # With one language, a line of a CSV file would pass for a text.
        first, *rest = re.split("[,;]", cells[0].replace('"', ""))
        has_two = len(languages) > 1 or (rest and first.lower() in {*languages, *_LANGUAGE})
        if len(cells) > 2 or (len(cells) == 1 and has_two):
            raise UserError(f"{where}: expected language<TAB>text.")
        code = _code(cells[0], languages, where) if len(cells) == 2 else languages[0]
        if not (text := sayable(cells[-1])):
            raise UserError(f"{where}: there is no text to say.")
        name = f"prompt-{len(prompts) + 1}"
        prompts.append(Utterance(len(prompts), name, code, text, 0.0, None, Path(), 0, 0, None))
    if not prompts:
        raise UserError(f"{path} has no prompts. Write one on each line, as language<TAB>text.")
    return prompts


def _named_columns(cells: Sequence[str], languages: Sequence[str]) -> list[int]:
    """Where a header has the language, if at all, and the text. Empty if it is no header."""
    if cells[0] in languages:
        return []
    language, text = (
        [at for at, cell in enumerate(cells) if cell.lower() in names][:1]
        for names in (_LANGUAGE, _TEXT)
    )
    return language + text if text else []


def _code(label: str, languages: Sequence[str], where: str) -> str:
    code = label if label in languages else Languages().require(label, where).code
    if code not in languages:
        raise UserError(f'{where}: the corpus has no "{code}". It has: {", ".join(languages)}.')
    return code
