import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from speechmill.base.errors import UserError
from speechmill.text.english import Dictionary
from speechmill.text.front_end import FrontEnd
from speechmill.text.spoken import write_out

TEXTS = {
    "en": ["The quick brown fox jumps over the lazy dog."],
    "hi": ["एक दो, तीन।"],
    "ml": ["ഒന്ന്"],
}


@pytest.fixture(scope="module")
def front_end():
    return FrontEnd.fit(TEXTS, pronunciations={"nguyen": "win", "R2": "{AA1 R T UW1}"})


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en", "Dr. Lee & Ms. Roy paid $2.", "doctor Lee and miz Roy paid two dollars."),
        ("en", "St. John St. is 1 km long", "saint John street is one kilometer long"),
        ("en", "It is 3km. Go at 4 p.m. today", "It is three kilometers. Go at four pee em today"),
        ("en", "No. 5, by J. K. Day", "number five, by J K Day"),
        ("en", "5-10 cats, etc. Then", "five to ten cats, et cetera. Then"),
        ("en", "I said no. So am I. Jan left {AH0}", "I said no. So am I. Jan left {AH0}"),
        ("en", "Call 555-0199.", "Call five five five, zero one nine nine."),
        ("en", "+1 (80) 21", "plus one, eight zero, two one"),
        ("en", "№ 2 is 6 ℃", "number two is six degrees Celsius"),
        ("en", "1914-1918", "nineteen fourteen to nineteen eighteen"),
        ("en", "2024-03-01", "March first, twenty twenty four"),
        (
            "en",
            "22/6/1999 or Feb. 2",
            "June twenty second, nineteen ninety nine or February second",
        ),
        ("en", "1/2/1999, May 5%", "one/two/nineteen ninety nine, May five percent"),
        ("en", "v2.0.1 at b.com", "v two point zero point one at b dot com"),
        ("en", "Henry VIII in Part II", "Henry the eighth in Part two"),
        ("en", "Tell John I came, Paul Ives", "Tell John I came, Paul Ives"),
        ("hi", "011-23456", "शून्य एक एक, दो तीन चार पाँच छह"),
        ("hi", "डॉ. राम ने ₹5 दिए", "डॉक्टर राम ने पाँच रुपये दिए"),
        ("hi", "डॉलर 2 किमी", "डॉलर दो किलोमीटर"),
        ("ml", "ഡോ. രവി 3 km", "ഡോക്ടർ രവി മൂന്ന് കിലോമീറ്റർ"),
    ],
)
def test_numbers_and_abbreviations_are_written_out(language, written, said):
    assert write_out(written, language) == said


@pytest.mark.parametrize("code", ["hi", "bn", "ta", "te", "mr", "gu", "kn", "ml", "pa", "or", "as"])
def test_each_indic_language_says_numbers_money_and_units_in_its_own_script(code):
    said = write_out("₹1,250.50 12% 3 km 4kg", code)
    assert len(said.split()) >= 8 and not any(c.isascii() for c in said.replace(" ", ""))


@pytest.mark.parametrize(
    ("text", "language", "symbols"),
    [
        ("“Cat,” -- dog?!", "en", "K AE1 T , _ D AO1 G ?"),
        ("café’s 2", "en", "K AH0 F EY1 Z _ T UW1"),
        ("an NHS", "en", "AE1 N _ EH1 N _ EY1 CH _ EH1 S"),
        ("Nguyen R2", "en", "W IH1 N _ AA1 R T UW1"),
        ("दो cat।", "hi", "द ओ _ K AE1 T ."),
        ("न कमल नमस्ते", "hi", "न अ _ क अ म अ ल _ न अ म अ स त ए"),
        ("ज़रा", "hi", "ज ़ अ र आ"),
        ("അവന്\u200d അത് പൊന്നു", "ml", "അ വ അ ൻ _ അ ത ് _ പ ഒ ന ന ഉ"),
        ("Ça", "fr", "ç a"),
    ],
)
def test_english_and_indic_words_are_read_by_sound(front_end, text, language, symbols):
    assert " ".join(s.replace(" ", "_") for s in front_end.read(text, language)) == symbols


def test_what_training_lacked_gets_a_stand_in_or_is_named(front_end):
    said = [front_end.symbols[at] for at in front_end.encode("{AA0 K AA ZH}?", "en")]
    assert said == ["AA1", "K", "AA1", "."]
    assert front_end.missing("{AA0 K AA ZH}?", "en") == ["ZH"]


@pytest.mark.parametrize("said", ["{s iy1}", "{S IY1", "{S EE1}", "{S,IY1}", "{SIY1}", "{}"])
def test_a_slip_in_a_pronunciation_is_named(said):
    with pytest.raises(UserError, match=r"model\.pronunciations: .* for 'sea', is not ARPAbet"):
        FrontEnd.fit(TEXTS, pronunciations={"sea": said})


@pytest.mark.parametrize("phonemes", [True, False])
def test_a_saved_front_end_reads_as_before(tmp_path, phonemes):
    fitted = FrontEnd.fit(TEXTS, phonemes=phonemes, pronunciations={"cat": "dog"})
    fitted.save(tmp_path)
    loaded = FrontEnd.load(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {*FrontEnd.FILES}
    assert loaded.encode("Cat 5", "en") == fitted.encode("dog five", "en")
    assert loaded.lexicon("en")["cat"] == (["D", "AO1", "G"] if phonemes else [*"dog"])


@pytest.mark.slow
@given(st.text() | st.text("a'{}AH0 1.$%-é"), st.sampled_from(["en", "hi", "zh"]))
def test_any_text_is_encoded(front_end, text, language):
    assert {*front_end.encode(text, language)} <= {*range(len(front_end.symbols))}


@pytest.mark.slow
def test_words_that_the_dictionary_lacks_get_nine_phonemes_in_ten_right():
    dictionary, errors, phonemes = Dictionary(), 0, 0
    words = random.Random(1).sample(sorted(dictionary.words), 300)
    for word, listed in [(word, dictionary.words.pop(word).split()) for word in words]:
        pair = ([p.rstrip("012") for p in said] for said in (dictionary.pronounce(word), listed))
        errors, phonemes = errors + Levenshtein.distance(*pair), phonemes + len(listed)
    assert errors / phonemes < 0.1
