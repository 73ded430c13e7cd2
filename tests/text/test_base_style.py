import pytest
from hypothesis import given
from hypothesis import strategies as st

from speechmill.text.restyling import is_plain, is_styled, restyle


@pytest.mark.parametrize(
    ("transcripts", "heard", "expected"),
    [
        (["well did they eat"], "Well, did they eat?", ["Well, did they eat?"]),
        (["I MET ANN'S SON"], 'I met "Ann\'s" son.', ["I met Ann's son."]),
        (["yes, it is paris"], "Yes. It is Paris.", ["Yes, it is Paris"]),
        # The model ran two clips together, and misheard a word.
        (
            ["we call it bear", "tom ran"],
            "We call it fair, tom ran.",
            ["We call it bear.", "Tom ran."],
        ),
        (["mark is going home"], "Mark is. Growing home.", ["Mark is going home."]),
        (["it rained we left"], "It rained. We left...", ["It rained. We left."]),
        (["so i left", "now i sleep"], "So I left. Now eye sleep.", ["So I left.", "Now I sleep."]),
        (["वह घर गया", "मैं आया"], "वह घर गया। मैं", ["वह घर गया।", "मैं आया।"]),
    ],
)
def test_the_true_words_take_the_models_casing_and_punctuation(transcripts, heard, expected):
    assert restyle([(transcripts, heard)]) == [expected]


WORDS = st.sampled_from(["a", "it's", "straße", "ß", "ıs", "3.5", "well-known", "-", "'em", "दिन"])
SAID = st.lists(WORDS, max_size=6).map(" ".join)
STYLES = st.sampled_from([str.title, str.upper, "{}.".format, '"{}",'.format, "{}?!".format, str])
HEARD = st.lists(st.builds(lambda word, style: style(word), WORDS, STYLES)).map(" ".join)


@given(st.lists(st.tuples(st.lists(SAID, max_size=3), HEARD), max_size=4))
def test_no_word_changes_whatever_was_heard(passages):
    for (transcripts, _), texts in zip(passages, restyle(passages), strict=True):
        assert [[w.lower().rstrip(".,?") for w in text.split()] for text in texts] == [
            text.split() for text in transcripts
        ]


def test_only_text_in_one_case_or_without_marks_is_plain():
    assert all(map(is_plain, ["it's 3.5", "NO, SIR", "वह गया"]))
    assert not any(map(is_plain, ["and then John", "Yes.", "वह गया।"]))
    assert is_styled("Yes.") and is_styled("वह गया।") and not is_styled("YES SIR")
