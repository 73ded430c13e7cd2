"""Lists of names and terms for a search to favour."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from speechmill.base.errors import UserError

FILE = "terms.txt"  # In a model's folder: the list that it always uses.
MOST_TERMS, MOST_CHARS = 100_000, 100
_MOST_BYTES = 4 * MOST_TERMS * MOST_CHARS
# Of a table or a list on one line, or of another library's "term :2.0" and "term /1.5".
_SEPARATOR = re.compile(r"[\t,;|](?=.*\w)|\s[:/]\s*-?[\d.]+$|:-?\d+\.\d+$")

Terms = tuple[str, ...]


def read_terms(path: Path | None) -> Terms:
    """One to a line. None without a file."""
    if path is None:
        return ()
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give a text file with one term to a line.")
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is too large for a list of up to {MOST_TERMS:,} terms.")
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        lines = ["\0"]
    if any("\0" in line for line in lines):
        raise UserError(f"{path} is not UTF-8 text. Save it as that, with one term to a line.")
    if not (terms := checked_terms(lines, f"{path}, line")):
        raise UserError(f"{path} has no terms. Put one on each line.")
    return terms


def checked_terms(given: Iterable[str], where: str) -> Terms:
    """Sorted, so that equal lists decode alike. `where` comes before a term's number."""
    terms = set()
    for number, line in enumerate(given, 1):
        term = unicodedata.normalize("NFC", line).strip().strip(",;|\t ")
        if _SEPARATOR.search(term) or len(term) > MOST_CHARS:
            raise UserError(
                f"{where} {number}: {term[:40]!r} is not one term. Give each apart, in at most "
                f"{MOST_CHARS} characters, with no comma, column or weight."
            )
        if any(map(str.isalnum, term)):
            terms.add(" ".join(term.split()))
        if len(terms) > MOST_TERMS:
            raise UserError(f"{where} {number}: over {MOST_TERMS:,} terms, which is the limit.")
    return (*sorted(terms),)


def own_terms(model: Path) -> Terms:
    """Those in a model's folder."""
    return read_terms(model / FILE if (model / FILE).exists() else None)


def write_terms(terms: Terms, model: Path) -> None:
    if terms:
        (model / FILE).write_text("".join(f"{term}\n" for term in terms), encoding="utf-8")


def joined(*lists: Terms) -> Terms:
    return (*sorted({term for terms in lists for term in terms}),)
