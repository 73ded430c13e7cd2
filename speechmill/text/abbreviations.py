"""Common abbreviations and signs as words.

A model wrote the Indic entries, and no native speaker has reviewed them.
"""

import unicodedata
from functools import cache

import regex

from speechmill.text.notation import rewrite_english, rewrite_telephones

# A key's dots may be left out, unless it ends in "!". "#" is for those that follow a number, where
# a singular may come after "/". "_" stands for a space.
_TABLE = """
en mr.=mister mrs.=missus dr.=doctor prof.=professor capt.=captain lt.=lieutenant
en sgt.=sergeant smt.=shrimati mt.=mount vs.=versus e.g.!=for_example i.e.!=that_is dept.=department
en approx.=approximately govt.=government etc.=et_cetera jr.=junior sr.=senior ltd.=limited
en inc.=incorporated pvt.=private corp.=corporation ave.!=avenue rd.!=road blvd.=boulevard
en jan.!=January feb.=February apr.=April aug.=August sep.!=September sept.=September oct.=October
en nov.=November dec.=December &=and +=plus ==equals @=at ×=times
en #a.m.=ay_em #p.m.=pee_em #km.=kilometers/kilometer #cm.=centimeters/centimeter
en #mm.=millimeters/millimeter #kg.=kilograms/kilogram #mg.=milligrams/milligram
en #ml.=milliliters/milliliter #lb.=pounds/pound #lbs.=pounds #oz.=ounces/ounce #ft.=feet/foot
en #mph=miles_per_hour #km/h=kilometers_per_hour #hr.=hours/hour #hrs.=hours #min.=minutes/minute
en #mb=megabytes/megabyte #gb=gigabytes/gigabyte #°=degrees/degree
en #°c=degrees_Celsius/degree_Celsius #°f=degrees_Fahrenheit/degree_Fahrenheit
hi डॉ.=डॉक्टर प्रो.!=प्रोफ़ेसर पं.!=पंडित कि.मी.=किलोमीटर कि.ग्रा.=किलोग्राम से.मी.=सेंटीमीटर
hi #km=किलोमीटर #kg=किलोग्राम #°=डिग्री &=और
mr डॉ.=डॉक्टर प्रा.!=प्राध्यापक सौ.!=सौभाग्यवती श्री.=श्री उदा.!=उदाहरणार्थ कि.मी.=किलोमीटर
mr #km=किलोमीटर #kg=किलोग्रॅम #°=अंश &=आणि
bn ডা.!=ডাক্তার ডাঃ=ডাক্তার ড.!=ডক্টর মোঃ=মোহাম্মদ কি.মি.=কিলোমিটার
bn #km=কিলোমিটার #kg=কিলোগ্রাম #°=ডিগ্রি &=এবং
as ডা.!=ডাক্তৰ ডাঃ=ডাক্তৰ ড.!=ডক্টৰ কি.মি.=কিলোমিটাৰ #km=কিলোমিটাৰ #kg=কিলোগ্ৰাম #°=ডিগ্ৰী &=আৰু
gu ડૉ.=ડૉક્ટર ડો.!=ડોક્ટર પ્રો.!=પ્રોફેસર દા.ત.!=દાખલા_તરીકે કિ.મી.=કિલોમીટર
gu #km=કિલોમીટર #kg=કિલોગ્રામ #°=ડિગ્રી &=અને
pa ਡਾ.!=ਡਾਕਟਰ ਪ੍ਰੋ.!=ਪ੍ਰੋਫ਼ੈਸਰ ਕਿ.ਮੀ.=ਕਿਲੋਮੀਟਰ #km=ਕਿਲੋਮੀਟਰ #kg=ਕਿਲੋਗ੍ਰਾਮ #°=ਡਿਗਰੀ &=ਅਤੇ
or ଡା.!=ଡାକ୍ତର ଡ.!=ଡକ୍ଟର କି.ମି.=କିଲୋମିଟର #km=କିଲୋମିଟର #kg=କିଲୋଗ୍ରାମ #°=ଡିଗ୍ରୀ &=ଏବଂ
ta டா.!=டாக்டர் திரு.=திரு திருமதி.=திருமதி எ.கா.!=எடுத்துக்காட்டாக கி.மீ.=கிலோமீட்டர்
ta #km=கிலோமீட்டர் #kg=கிலோகிராம் #°=டிகிரி &=மற்றும்
te డా.!=డాక్టర్ ప్రొ.!=ప్రొఫెసర్ ఉదా.!=ఉదాహరణకు కి.మీ.=కిలోమీటర్లు
te #km=కిలోమీటర్లు #kg=కిలోగ్రాములు #°=డిగ్రీలు &=మరియు
kn ಡಾ.!=ಡಾಕ್ಟರ್ ಪ್ರೊ.!=ಪ್ರೊಫೆಸರ್ ಉದಾ.!=ಉದಾಹರಣೆಗೆ ಕಿ.ಮೀ.=ಕಿಲೋಮೀಟರ್
kn #km=ಕಿಲೋಮೀಟರ್ #kg=ಕಿಲೋಗ್ರಾಂ #°=ಡಿಗ್ರಿ &=ಮತ್ತು
ml ഡോ.!=ഡോക്ടർ പ്രൊഫ.!=പ്രൊഫസർ ശ്രീ.=ശ്രീ ഉദാ.!=ഉദാഹരണത്തിന് കി.മീ.=കിലോമീറ്റർ
ml #km=കിലോമീറ്റർ #kg=കിലോഗ്രാം #°=ഡിഗ്രി
"""
# Besides units, these may end a sentence, and then their dot is also its full stop.
_MAY_END = {"etc.", "jr.", "sr.", "ltd.", "inc.", "corp.", "ave.!", "rd.!", "blvd.", "dept."}
_LETTER = r"[\p{L}\p{M}]"
_NEW_SENTENCE = regex.compile(r"""["'”’)]*(?:\s*$|\s+["'“‘(]*\p{Lu})""")
_ENGLISH = [
    (regex.compile(pattern), words)
    for pattern, words in (
        (r"\b[Nn]o\. ?(?=\d)|(?<!\w)#(?=\d)", "number "),
        (r"(?<!\p{Lu}\w* )\bSt\.?(?= \p{Lu})", "saint"),
        (r"(?<=\w )St\b(?:\.(?= \p{Ll}|,))?", "street"),
        (r"\bMs\b\.?", "miz"),
        (r"\bUS\b(?=.*\p{Ll})|(?<=\p{Ll}.*)\bUS\b", "U S"),
        (r"(?<=(?<![\w.])[A-HJ-Z])\.(?= \p{Lu})", ""),  # J. K. Rowling
        # A range, but not a date.
        (r"(?<![\d.,-])(\d{1,4})[-–](?=[1-9]\d{0,3}(?![\d-]))", r"\1 to "),
    )
]
_INITIALS = regex.compile(r"(?<![\w.])(?:[A-Z]\.){2,}")


def expand(text: str, language: str) -> str:
    entries, pattern = _entries(language)
    text = text.replace("℃", "°C").replace("℉", "°F").replace("№", "No.")

    def words(found: regex.Match[str]) -> str:
        key, said = entries[(found.lastindex or 1) - 1]
        is_one = regex.search(r"(?<![\d.,])1 ?$", text[max(found.start() - 3, 0) : found.start()])
        said = said.split("/")[-1 if is_one else 0].replace("_", " ")
        may_end = key in _MAY_END or key.startswith("#")
        ends = may_end and found[0].endswith(".") and _NEW_SENTENCE.match(text, found.end())
        before = " " * bool(text[found.start() - 1 : found.start()].strip())
        return before + said + "." * bool(ends) + " " * text[found.end() :][:1].isalnum()

    if entries:
        text = rewrite_telephones(text)
        text = pattern.sub(words, text)
    if language == "en":
        text = _INITIALS.sub(lambda found: _letters(found[0]), rewrite_english(text))
        for rule, said in _ENGLISH:
            text = rule.sub(said, text)
    return text


def _letters(initials: str) -> str:
    return " ".join("ay" if letter == "A" else letter for letter in initials[::2])


@cache
def _entries(language: str) -> tuple[list[tuple[str, str]], regex.Pattern[str]]:
    lines = map(str.split, unicodedata.normalize("NFC", _TABLE).strip().splitlines())
    pairs = (entry.rpartition("=") for code, *row in lines if code == language for entry in row)
    entries = sorted(((key, said) for key, _, said in pairs), key=lambda entry: -len(entry[0]))
    return entries, regex.compile("|".join(f"({_pattern(key)})" for key, _ in entries), regex.I)


def _pattern(key: str) -> str:
    written = key.strip("#!")
    if written in "&+=@×":
        return regex.escape(written)
    dot = r"[.॰]" if key.endswith("!") else r"[.॰]?"
    letters = dot.join(map(regex.escape, written.removesuffix(".").split(".")))
    start = r"(?<=\d ?)" if key.startswith("#") else rf"(?<!{_LETTER}|\d)"
    return rf"{start}{letters}(?!{_LETTER}){dot if written.endswith('.') else ''}"
