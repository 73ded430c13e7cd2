"""The smallest parts of a text that get a time: words, or letters where words have no spaces."""

import re
import unicodedata

from speechmill.text.normalize import is_mostly_unspaced

# Stands between two units that have no space between them. `str.split` splits at it.
BREAK = "\x1f"
# These belong to the letter after them: Thai's and Lao's leading vowels, and the signs that stack.
_LEADING = re.compile("[\u0e40-\u0e44\u0ec0-\u0ec4\u1039\u17d2]")
# No line may start with these: small kana, the signs of length and repetition, and Thai's vowels.
_TRAILING = re.compile("[ぁぃぅぇぉっゃゅょァィゥェォッャュョー々ゝヽๆฯะาำະາຳ]")


def with_breaks(text: str) -> str:
    """`text` with `BREAK` between its letters, in scripts without spaces. Marks stay in place."""
    if text.isascii():
        return text
    marked, is_unspaced, is_open = [], False, True
    for char in text:
        kind = unicodedata.category(char)
        is_letter = kind[0] in "LN" and not _TRAILING.match(char)
        opens = kind in ("Ps", "Pi")
        if (is_letter or opens) and not is_open and (is_unspaced or is_mostly_unspaced(char)):
            marked.append(BREAK)
        marked.append(char)
        if is_letter or char.isspace():
            is_unspaced = is_mostly_unspaced(char)
        is_open = opens or char.isspace() or bool(_LEADING.match(char))
    return "".join(marked)


def with_spaces(text: str) -> list[str]:
    """`text.split()`, with a space before each unit that does not follow a `BREAK`."""
    return [" " * (not mark) + unit for mark, unit in re.findall(rf"({BREAK}?)(\S+)", text)]


def width(text: str) -> int:
    """In the columns of a terminal: two for a wide letter, and none for a mark above or below."""
    return sum(
        1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me", "Cf")
    )
