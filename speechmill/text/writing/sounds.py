"""What Indic words sound like, so that two spellings of one word can be recognised."""

import re
import unicodedata
from functools import cache, lru_cache

from speechmill.text.english import Dictionary

# The scripts from Devanagari to Malayalam give a letter the same place in their blocks of 128.
# Capitals are long vowels and retroflex consonants, "h" after a stop is its breath, "æ" and "ɔ"
# are the vowels of "bat" and "ball", "~" is a nasal sign, and "." is the virama.
_PLACES = {
    0x01: "~ ~ h",
    0x05: "a A i I u U ri li æ e E Y ɔ o O W",
    0x15: "k kh g gh n c ch j jh n T Th D Dh N t th d dh n n p ph b bh m y r R l L Z v S S s h",
    0x3E: "A i I u U ri ri æ e E Y ɔ o O W .",
}
_ELSEWHERE = "ৎ=t. ৰ=ra ৱ=va ੰ=~ ੜ=Da ୟ=ya ୱ=va ൺ=N. ൻ=n. ർ=r. ൽ=l. ൾ=L. ൿ=k. ൗ=W ॲ=æ ം=m."
_INDIC = re.compile("[\u0900-\u0d7f]")
_DRAVIDIAN = re.compile("[\u0b80-\u0d7f]")
_TAMIL = re.compile("[\u0b80-\u0bff]")
_VOWELS = "aAiIuUæeEYɔoOW"
_UNVOICED = str.maketrans("gjDdbs", "kcTtpc")  # Tamil writes each pair alike.

# How the Indic scripts write each sound of English. "a" is the vowel that a consonant carries.
_ENGLISH = """
AA A|ɔ|O|o|a AE Y|æ|E|e|A|a|yA AH [aAeEiuoOɔ]? AO ɔ|O|o|A|a AW A[uUov]|W AY A(?:y|y?[iIe])|Y|ay?[iI]
EH e|E|Y|æ ER [aAeiu]?[rR] EY [eE][yi]? IH [iIeE]|a IY [iI]y?|[eE] OW [oO]|W|a OY [ɔoOA](?:y|y?[iI])
UH [uU] UW [uU] B b CH ch? D [Dd] DH dh?|th? F h?ph? G g HH h JH jh? K kh? L [lL] M [m~]
N [nN~] NG [n~]g? P ph? R [rR]? S [sS] SH [Ss] T [Tt]|RR? TH th? V v|bh? W v|[oOuU]y? Y y?
Z jh?|s ZH j|S
"""
# How each letter of a romanised Indic word, or of a name, is written in its own script.
_ROMANISED = """
aa A ee I oo U ai Y|Ay?[iI] au W|A[uU] ou W a [aA] e [eE] i [iI] o [oOɔa] u [uU] chh ch ch ch?
zh Z th [tT]h? dh [dD]h? kh kh? gh gh? ph ph? bh bh? jh jh? b b|v c k|c d [dD] f ph? l [lLZ] m [m~]
sh [Ss] n [nN~] q k r [rRD] s [sS] t [tT] v v|b w v|b x k[sS] y y|[iI] z jh?
"""


def _pairs(table: str) -> dict[str, str]:
    return dict(zip(table.split()[::2], table.split()[1::2], strict=True))


@cache
def _letters() -> dict[int, str]:
    table = dict.fromkeys(range(0x900, 0xD80), "")
    for block in range(0x900, 0xD80, 0x80):
        for start, sounds in _PLACES.items():
            for at, sound in enumerate(sounds.split(), block + start):
                # A vowel sign or a virama replaces the consonant's own vowel.
                table[at] = {0x15: f"{sound}a", 0x3E: f"<{sound}"}.get(start, sound)
    return table | {ord(entry[0]): entry[2:] for entry in _ELSEWHERE.split()}


def _romanised(text: str) -> str:
    letters = unicodedata.normalize("NFC", text).translate(_letters())
    return letters.replace("a<", "").replace("<", "")


@lru_cache(maxsize=1 << 16)
def number_key(words: str) -> str:
    """The same for the spellings of one reading of a number, whether its words are joined or not.

    Nasal signs, doubled consonants and the lengths of i and u vary, and in the Dravidian languages
    so do the short vowels at which words join.
    """
    if not _INDIC.search(words):
        return words.replace(" ", "")
    key = _undoubled(_romanised(words))
    if _DRAVIDIAN.search(words):
        key = re.sub(rf"(?:[aiu.] |iy)(?=[{_VOWELS}])", "", key).replace(" ", "")
        key = re.sub(rf"[nNm]\.(?=[^{_VOWELS}])|m\.$", "~", key)
        return re.sub(rf"(?<=..)u|\.|(?<=[tR])[ai](?=[^{_VOWELS}rR])", "", key)
    key = key.replace(" ", "").replace("I", "i").replace("U", "u")
    return re.sub(rf"~|[nNm]\.(?=[^{_VOWELS}yv])", "", key)


def _undoubled(romanised: str) -> str:
    return re.sub(r"([^.])\.\1", r"\1", romanised)


@lru_cache(maxsize=1 << 16)
def sounds_alike(one: str, other: str) -> bool:
    """Whether one is in Latin letters, and the other is how an Indic script would write it."""
    latin, indic = (one, other) if one.isascii() else (other, one)
    if not (re.fullmatch("[a-z]{1,30}", latin) and _INDIC.search(indic)):
        return False
    is_tamil, written = bool(_TAMIL.search(indic)), _romanised(indic)
    written = _undoubled(written).replace(".", "")
    written = written.translate(_UNVOICED) if is_tamil else written
    return bool(_spellings(latin, is_tamil, bool(_DRAVIDIAN.search(indic))).fullmatch(written))


@cache
def _dictionary() -> Dictionary:
    return Dictionary()


@lru_cache(maxsize=1 << 14)
def _spellings(word: str, is_tamil: bool, is_dravidian: bool) -> re.Pattern[str]:
    """By its pronunciation in English, by the names of its letters, or letter by letter."""
    english, romanised = _pairs(_ENGLISH), _pairs(_ROMANISED)
    spoken = [_dictionary().words.get(word, "").split()]
    if len(word) <= 5:
        spoken.append([phoneme for name in _dictionary().spell(word) for phoneme in name])
    ways = [[english[phoneme.rstrip("012")] for phoneme in way] for way in spoken if way]
    letters = re.findall("|".join([*romanised, "."]), re.sub(r"([^aeiou])\1", r"\1", word))
    ways.append([romanised.get(letter, letter) for letter in letters])
    if re.search("i[^aeiou]e$", word):  # "Mobile", as it is said outside America.
        ways.append([*ways[-1][:-3], english["AY"], ways[-1][-2]])
    # A consonant's own vowel may be silent, and a glide or a nasal sign may follow any vowel.
    patterns = ("".join(_then_optional(sound) for sound in way) for way in ways)
    pattern = f"i?(?:{'|'.join(patterns)}){'u?' * is_dravidian}"
    return re.compile(pattern.translate(_UNVOICED) if is_tamil else pattern)


def _then_optional(sound: str) -> str:
    is_vowel = re.search(f"[{_VOWELS}]", sound) and not sound.startswith(("v", "y"))
    return f"(?:{sound}){'(?:~|ya?)?' if is_vowel and 'R' not in sound else 'a?'}"
