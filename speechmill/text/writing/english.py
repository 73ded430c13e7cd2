"""English contractions, titles, units, spellings and hesitations."""

import re
from functools import cache, lru_cache

from speechmill.text.normalize import normalize

# Symbols that `normalize` keeps. They stand for an apostrophe, for a hyphen or an initial's full
# stop, for an ampersand, and for capitals that may be said one by one.
_APOSTROPHE, _JOINT, _AND, _CAPITALS = "^", "~", "+", "="
_LETTERS = b"abcdefghijklmnopqrstuvwxyz' "
_INSIDE = re.compile(r"['’ʼ](?<=\w.)(?=\w)| ['’](?<=\w..)(?=(?:s|re|ll|ve|m|d)\b)")
_ACRONYM = re.compile(r"[A-Z](?<!\w.)[A-Z]{1,5}(?![\w~]|\^(?!s\b))")
# Any other hyphen is a space. "Re-sign" is not "resign", nor is "long-term" "longterm".
_PREFIX = re.compile(
    r"""\b(e|non|multi|pre|post|anti|semi|mid|sub|inter|micro|bio|un|de|wi|co(?!.op\b)
    | re(?!.(?:sign|cover|creat|form|leas|sent|serv|sort|treat|press|collect|count|pair|mark|store))
    | to(?=.(?:day|morrow|night)) | o(?:n|ff)(?=.line) | good(?=.bye)) [-‐‑] (?=[^\W\d])""",
    re.IGNORECASE | re.VERBOSE,
)
_MILLIMETRES = re.compile(r"^\s*mm\b")
_INITIAL = re.compile(r"\.(?<=\b[^\W\d].)(?=[^\W\d]\b)")

# A word, and the ways to read it. The first replaces it unless another matches better.
_TABLE = """
won't=will not; can't=can not/cannot; cannot=can not; shan't=shall not; let's=let us; ain't=aint
y'all=you all; ma'am=madam; o'clock=oclock/o clock; gonna=going to; wanna=want to; gotta=got to
kinda=kind of; sorta=sort of; dunno=do not know; woulda=would have; coulda=could have
shoulda=should have; gimme=give me; lemme=let me; outta=out of; cuz=because; alright=all right
uh=; um=; uhm=; umm=; er=; erm=; hmm=; hm=; mhm=; mmm=; mm=/millimeters/millimetres/millimeter
"""
# These stay as they are written, unless the other text has one of their readings.
_ALSO = """
mr=mister; mrs=missus/misses/missis; ms=miss/miz; dr=doctor/drive; prof=professor; st=saint/street
capt=captain; gov=governor; gen=general; sen=senator; rep=representative; pres=president
rev=reverend; hon=honorable/honourable; asst=assistant; assoc=associate; lt=lieutenant; col=colonel
sgt=sergeant; jr=junior; sr=senior; esq=esquire; smt=shrimati; mt=mount; rd=road; ave=avenue
inc=incorporated; ltd=limited; corp=corporation; pvt=private; dept=department; govt=government
vs=versus; etc=et cetera/etcetera; approx=approximately; ok=okay/o k; percent=per cent; til=till
km=kilometers/kilometres/kilometer/kilometre; cm=centimeters/centimetres/centimeter/centimetre
kg=kilograms/kilogram/kilos; mg=milligrams/milligram; ml=milliliters/millilitres; lb=pound/pounds
lbs=pounds; oz=ounces/ounce; ft=feet/foot; mph=miles per hour/miles an hour; hrs=hours
gb=gigabytes/gigabyte; mb=megabytes/megabyte; rs=rupees; pm=p m; am=a m
jan=january; feb=february; aug=august; sept=september; oct=october; nov=november; dec=december
"""
_ENDINGS = {
    "t": ["not"],
    "re": ["are"],
    "ll": ["will", "shall"],
    "ve": ["have"],
    "m": ["am"],
    "d": ["would", "had", "did"],
    "s": ["is", "has"],
}
_OTHER_WORDS = re.compile("were|its|ill|id|(?:s?h|w)ell|(?:sh|w)ed")  # Without their apostrophe.
_NO_INITIALS = ("us", "it", "who", "")  # "U.S." equals "US", but not "us".
_NEVER_POSSESSIVE = re.compile("it|s?he|that|t?here|wh(?:at|o|ere|en|y)|how")


def plain(text: str) -> str | None:
    """A quick `normalize` for most corpora's texts: of one case, and with only one reading."""
    if "'" in text or not _is_simple(text, lower := text.lower()):
        return None
    return " ".join(words) if _table().keys().isdisjoint(words := lower.split()) else None


def read(text: str) -> tuple[list[str], list[int]]:
    """Its marked and normalised words, and the places of those that `ways` may read otherwise."""
    lower, table = text.lower(), _table()
    if _is_simple(text, lower) and " '" not in text:
        words = lower.replace("'", _APOSTROPHE).split()
    else:
        words = normalize(_marked(text), "en").split()
    return words, [at for at, word in enumerate(words) if word in table or not word.isalpha()]


def after_number(text: str) -> str:
    """There "mm" is no hesitation."""
    return _MILLIMETRES.sub(f"mm{_CAPITALS}", text, 1) if "mm" in text else text


def _is_simple(text: str, lower: str) -> bool:
    is_letters = text.isascii() and not lower.encode().translate(None, _LETTERS)
    return is_letters and (text == lower or text.isupper())


def _marked(text: str) -> str:
    """The text with the marks that `ways` reads in place of punctuation that would be dropped."""
    if "'" in text or not text.isascii():
        text = _INSIDE.sub(_APOSTROPHE, text)
    if "-" in text or not text.isascii():
        text = _PREFIX.sub(rf"\1{_JOINT}", text)
    if "." in text:
        text = _INITIAL.sub(_JOINT, text)
    if not text.islower() and not text.isupper():
        text = _ACRONYM.sub(rf"\g<0>{_CAPITALS}", text)
    return text.replace("&", f" {_AND} ")


@lru_cache(maxsize=1 << 16)
def ways(word: str) -> tuple[str, ...]:
    """Of a word that `read` gave. The usual reading comes first."""
    if word in _table():
        return _table()[word]
    if word.endswith(_CAPITALS) and (letters := word.rstrip(_CAPITALS)):
        return *filter(None, ways(letters)), letters, " ".join(letters)  # "ER" is no hesitation.
    if _JOINT in word:
        parts = [ways(part) for part in word.split(_JOINT) if part]
        usual = [part[0] for part in parts]
        others = (
            [*usual[:at], other, *usual[at + 1 :]]
            for at, part in enumerate(parts[:8])
            for other in part[1:]
        )
        apart = [" ".join(" ".join(way).split()) for way in (usual, *others)]
        whole = ways(word.replace(_JOINT, ""))[0]
        return (*apart,) if whole in _NO_INITIALS else (*apart, whole)
    stem, _, ending = word.rpartition(_APOSTROPHE)
    bare = word.replace(_APOSTROPHE, "").replace(_CAPITALS, "")
    if not stem or ending not in _ENDINGS or (ending == "t" and not stem.endswith("n")):
        return (bare,)
    stem = stem[:-1] if ending == "t" else stem
    stems = ways(stem) if ending == "s" or _APOSTROPHE in stem else (stem,)
    full = [f"{stems[0]} {verb}".strip() for verb in _ENDINGS[ending]]
    if ending == "s" and not _NEVER_POSSESSIVE.fullmatch(stems[0]):
        # A possessive is not a plural, except that "CEO's" and "p's" are written for both.
        is_plural = stem.endswith(_CAPITALS) or len(stem) == 1
        return *(f"{one}'s" for one in stems), *full, *[bare] * is_plural
    return (*full,) if _OTHER_WORDS.fullmatch(bare) else (*full, bare)


@cache
def _table() -> dict[str, tuple[str, ...]]:
    from whisper_normalizer.english import EnglishSpellingNormalizer

    spellings = EnglishSpellingNormalizer().mapping.items()
    # The list is of British and American spellings, and a few of its entries hold markup.
    table: dict[str, tuple[str, ...]]
    table = {uk: (uk, normalize(us)) for uk, us in spellings if uk.isalpha()}
    for entries, keeps in ((_ALSO, True), (_TABLE, False)):
        for entry in re.split("; |\n", entries.strip()):
            word, readings = entry.split("=")
            bare = [word.replace("'", "")]
            found = [*bare * keeps, *readings.split("/"), *bare * ("'" in word)]
            table[word.replace("'", _APOSTROPHE)] = (*dict.fromkeys(found),)
    return table | {_AND: ("and", "plus")}
