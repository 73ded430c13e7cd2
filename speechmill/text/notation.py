"""Telephone numbers, dates and the like, rewritten so that their digits are read as people do."""

import regex

_MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July", "August", "September"),
    *("October", "November", "December"),
)
_MONTH, _DAY = f"(?:{'|'.join(_MONTHS)})", r"(?:0?[1-9]|[12]\d|3[01])"
_ALONE_BEFORE, _ALONE_AFTER = r"(?<!\w|\d[.,:/-]|\p{Sc})", r"(?![\w%]|[.,:/-]\d)"
_TELEPHONE = regex.compile(
    rf"""{_ALONE_BEFORE}(?:
        \+\d{{1,3}} (?:[ -]\(?\d{{2,5}}\)?){{2,4}}
      | (?:\(\d{{2,5}}\)\ ?|(?:\d-)?\d{{3}}-) \d{{3,4}}[ -]\d{{4}}
      | \d{{3,5}}-\d{{4,8}}(?<!00)(?<!\b[12]\d{{3}}-\d{{4}})  # Not 500-1000 or 1914-1918.
    ){_ALONE_AFTER}""",
    regex.VERBOSE,
)
_DATE = regex.compile(
    rf"{_ALONE_BEFORE}(?:(?P<year>\d{{4}})-(?P<month>0[1-9]|1[0-2])-(?P<day>{_DAY})"
    # 1/2/2024 is another day in America than elsewhere, so its numbers are said as they stand.
    r"|(?P<month>0?[1-9]|1[0-2])[/.-](?P<day>1[3-9]|2\d|3[01])[/.-](?P<year>\d{4})"
    rf"|(?P<day>1[3-9]|2\d|3[01])[/.-](?P<month>0?[1-9]|1[0-2])[/.-](?P<year>\d{{4}})){_ALONE_AFTER}"
)
_DAY_OF_MONTH = regex.compile(
    rf"(?<=\b{_MONTH} ){_DAY}{_ALONE_AFTER}|{_ALONE_BEFORE}{_DAY}(?= {_MONTH}\b)"
)
_VERSION = regex.compile(r"(?<![\d.])\d++(?:\.\d++){2,}")
_HOST = regex.compile(r"(?<![\w.-])(?:[a-z\d-]++\.){1,4}(?:com|org|net|edu|gov|io|in|uk)\b")
_NUMBERED = "War|Chapter|Part|Act|Book|Volume|Section|Article|Phase|Stage|Class|Type|Level|Grade"
_RULERS = "Henry|George|Edward|William|Charles|James|Richard|Louis|Elizabeth|John|Paul|Pius|Leo"
_ROMAN = regex.compile(
    rf"(?<=\b(?:{_NUMBERED}|(?P<ruler>{_RULERS})) )(?P<tens>X{{0,3}})(?P<ones>IX|IV|V?I{{0,3}})\b"
)
_ONES = ("", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX")


def rewrite_telephones(text: str) -> str:
    """A digit at a time, with a pause after each group."""

    def digits(found: regex.Match[str]) -> str:
        groups = regex.findall(r"\+?\d+", found[0])
        return ", ".join(" ".join(group) for group in groups)

    return _TELEPHONE.sub(digits, text)


def rewrite_english(text: str) -> str:
    text = _DATE.sub(lambda d: f"{_MONTHS[int(d['month']) - 1]} {d['day']}, {d['year']}", text)
    text = _DAY_OF_MONTH.sub(lambda day: f"{int(day[0])}th", text)  # 1th too is read as "first".
    text = _VERSION.sub(lambda found: found[0].replace(".", " point "), text)
    text = _HOST.sub(lambda found: found[0].replace(".", " dot "), text)
    return _ROMAN.sub(_arabic, text)


def _arabic(found: regex.Match[str]) -> str:
    number = 10 * len(found["tens"]) + _ONES.index(found["ones"])
    # A lone letter may be an initial, or the pronoun.
    if not number or (found["ruler"] and len(found[0]) == 1):
        return found[0]
    return f"the {number}th" if found["ruler"] else str(number)
