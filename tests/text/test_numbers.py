import random

import pytest
from indic_numtowords import num2words

from speechmill.text.equivalence import as_compared
from speechmill.text.normalize import normalize
from speechmill.text.numbers.integers import cardinals
from speechmill.text.numbers.spoken import spell_out
from speechmill.text.numbers.vocabulary import INDIC
from speechmill.text.writing.sounds import number_key

LANGUAGES = ("en", *INDIC)
ZEROS = dict(zip(LANGUAGES, "0०০௦౦०૦೦൦੦୦০", strict=True))


def is_same(one, other, language):
    return len({*as_compared(one, other, language)}) == 1


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_number_equals_its_words_and_no_other_numbers(language):
    draw = random.Random(language)
    for _ in range(60):
        number = draw.randrange(10 ** draw.randint(1, 9))
        digits = str(number)
        own_digits = "".join(chr(ord(ZEROS[language]) + int(digit)) for digit in digits)
        place = 10 ** draw.randrange(len(digits))
        others = {number + place, number * 10, number // 10, int(digits[::-1])} - {number}
        # The library's own words, but for Kannada's and Malayalam's, which are sometimes wrong.
        published = [] if language in ("kn", "ml") else [num2words(number, language)]
        for words in (draw.choice(cardinals(number, language)), *published):
            for written in (digits, f"{number:,}", own_digits):
                assert is_same(written, words, language), (written, words)
                assert is_same(words, written, language), (written, words)
            for other in others:
                assert not is_same(str(other), words, language), (other, words)
                assert not is_same(words, str(other), language), (other, words)
        assert not any(is_same(digits, str(other), language) for other in others)


@pytest.mark.parametrize("language", LANGUAGES)
def test_no_spelling_is_of_two_numbers(language):
    owners = {}
    for number in (*range(1200), *range(2000, 200_000, 1000)):
        for words in cardinals(number, language):
            assert owners.setdefault(number_key(normalize(words)), number) == number, words


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        ("en", "It costs $25, Mr. Hale", "It costs twenty five dollars, Mr. Hale"),
        ("en", "$1.01 or £2.5 million", "one dollar and one cent or two point five million pounds"),
        ("en", "the 22nd, in the 1990s", "the twenty second, in the nineteen nineties"),
        ("en", "-3.5% at 4:05", "minus three point five percent at four oh five"),
        ("hi", "₹1,50,000 और २५वां", "एक लाख पचास हज़ार रुपये और पच्चीसवां"),
        ("kn", "83 110", "ಎಂಬತ್ಮೂರು ನೂರ ಹತ್ತು"),
        ("bn", "২য় ১০%", "দ্বিতীয় দশ শতাংশ"),
        ("ta", "2020ல்", "இரண்டாயிரத்து இருபதில்"),
        ("de", "21 und 3,5", "einundzwanzig und 3,5"),
        ("xx", "21", "21"),
    ],
)
def test_numbers_are_spelt_out_in_their_usual_words(language, written, said):
    assert spell_out(written, language) == said


def test_a_number_of_any_length_is_read_digit_by_digit():
    assert spell_out("7" * 5000, "en").split() == ["seven"] * 5000
