import json
import random

import pytest

import speechmill
from speechmill.evaluation.errors.formatting import count_formatting, formatting_rates
from speechmill.evaluation.errors.score_files import score_files
from speechmill.params.config import load_params
from speechmill.params.scoring import scoring_rules
from speechmill.project.inputs import MODEL_STAGES, settings_of


def errors(reference, hypothesis, language=None, **rules):
    return speechmill.score(reference, hypothesis, language, **rules).errors


@pytest.mark.parametrize(
    ("language", "one", "other"),
    [
        ("en", "It costs $25, Mr. Hale", "it costs twenty-five dollars mister hale"),
        ("en", "in 1984 and 2021", "in nineteen eighty four and two thousand and twenty one"),
        ("en", "105 seats on the 3rd", "a hundred and five seats on the third"),
        ("en", "$2.5 million, up 0.5%", "$2,500,000 up point five per cent"),
        ("en", "$4.05 at 3:30 p.m.", "four dollars and five cents at three thirty PM"),
        ("en", "Rs. 1,50,000", "one lakh fifty thousand rupees"),
        ("en", "call 007 123", "call double oh seven one two three"),
        ("en", "I can't, she's gone, we'd won", "i cannot she has gone we had won"),
        ("en", "don't go, the dog 's here", "dont go the dog is here"),
        ("en", "Dr. Li's colour, um, is OK", "doctor li's color is okay"),
        ("en", "Two CEO's re-imaged the GCP's", "two ceos reimaged the g c p's"),
        ("en", "mm, a long-term 5 mm gap", "a long term five millimetres gap"),
        ("en", "R&D e-mail in the U.S.", "r and d email in the US"),
        ("en", "5 km on Baker St.", "five kilometres on baker street"),
        ("hi", "१५ अगस्त 1947 को", "पन्द्रह अगस्त उन्नीस सौ सैंतालिस को"),
        ("hi", "₹1,50,000 का 5%", "डेढ़ लाख रुपए का पांच फीसदी"),
        ("hi", "2रा दिन, 25वीं बार", "दूसरा दिन पच्चीसवीं बार"),
        ("hi", "मेरे पास 25 हैं", "मेरे पास twenty five हैं"),
        ("mr", "350 रुपये", "साडेतीनशे रुपये"),
        ("bn", "১৯৭১ সালে", "উনিশশো একাত্তর সালে"),
        ("ta", "33 பேர், 5வது நாள்", "முப்பத்தி மூன்று பேர் ஐந்தாவது நாள்"),
        ("te", "₹250", "రెండు వందల యాభై రూపాయలు"),
        ("kn", "125 ಜನ", "ನೂರಿಪ್ಪತ್ತೈದು ಜನ"),
        ("ml", "25 പേർ", "ഇരുപത്തഞ്ച് പേർ"),
        ("gu", "500 રૂપિયા", "પાંચસો રૂપિયા"),
        ("de", "21 Tage", "einundzwanzig Tage"),
    ],
)
def test_no_way_of_writing_is_an_error(language, one, other):
    assert errors(one, other, language) == errors(other, one, language) == 0
    if language != "de":
        assert errors(one, other) == 0  # The script shows the language.


@pytest.mark.parametrize(
    ("reference", "hypothesis", "wrong", "words"),
    [
        ("one two three", "one two four", 1, 3),
        ("one two three", "124", 1, 3),
        ("one two three", "1, 2, 3.", 0, 3),
        ("42 members", "43 members", 1, 2),
        ("42 members", "forty three members", 1, 2),
        ("1,234 members", "members", 1, 2),
        ("$25", "£25", 1, 1),
        ("25%", "25", 1, 1),
        ("1.5", "15", 1, 1),
        ("$19.50", "1950", 1, 1),
        ("-4", "4", 1, 1),
        ("the 2nd", "the 2", 1, 2),
        ("we'll go", "well go", 1, 2),
        ("I can't go", "I can go", 1, 3),
        ("the customer's order", "the customers order", 1, 3),
        ("they re-sign", "they resign", 2, 3),
        ("a long-term plan", "a longterm plan", 2, 4),
        ("ask Jean-Marc", "ask", 2, 3),
        ("tell the U.S. now", "tell the us now", 1, 4),
        ("salt & pepper", "salt pepper", 1, 3),
        ("a 5 mm gap", "a 5 gap", 1, 4),
        ("in the ER now", "in the now", 1, 4),
    ],
)
def test_wrong_words_and_numbers_are_errors(reference, hypothesis, wrong, words):
    found = speechmill.score(reference, hypothesis, "en")
    assert (found.errors, found.words) == (wrong, words)


def test_a_long_recording_scores_as_its_sentences_do():
    reference, hypothesis = (
        "in 1984 we'd sold 105 cars ",
        "in nineteen eighty four we had 106 cars ",
    )
    found = speechmill.score(reference * 300, hypothesis * 300, "en")
    assert (found.errors, found.words) == (2 * 300, 6 * 300)


def test_a_project_adds_equivalences_and_its_scores_say_so(tmp_path, monkeypatch):
    own = [["Bengaluru", "Bangalore"], ["COVID-19", "covid"], ["New Delhi", "Dilli"]]
    texts = "Bangalore and New Delhi had COVID-19", "bengaluru and dilli had covid"
    assert errors(*texts) == 4
    assert errors(*texts, equivalences=own) == errors(*texts[::-1], equivalences=own) == 0
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "own.yaml").write_text(json.dumps(own))
    assert scoring_rules().version == "2" != scoring_rules(file).version
    file.write_text("- Bengaluru\n- Bangalore\n")
    with pytest.raises(speechmill.UserError, match=r"own\.yaml, equivalences: each line should"):
        scoring_rules(file)


def test_a_projects_rules_make_only_evaluate_stale(tmp_path):
    def settings(**more):
        params = {"corpus": {"sources": [{"path": "a.tsv"}]}, "models": {"m": {"recipe": "cohere"}}}
        (tmp_path / "params.yaml").write_text(json.dumps(params | more))
        return {stage: settings_of(load_params(tmp_path), stage, "m") for stage in MODEL_STAGES}

    before, after = settings(), settings(scoring={"equivalences": [["Acme", "Ackmee"]]})
    assert [stage for stage in MODEL_STAGES if before[stage] != after[stage]] == ["evaluate"]


@pytest.mark.parametrize(
    ("latin", "same", "another"),
    [
        ("computer", "कंप्यूटर", "कम्पाउंडर"),
        ("doctor", "ডাক্তার", "ডিরেক্টর"),
        ("school", "स्कूल", "स्केल"),
        ("cat", "कैट", "कोट"),
        ("mobile", "മൊബൈൽ", "മോഡൽ"),
        ("bus", "பஸ்", "பாஸ்போர்ட்"),
        ("bank", "బ్యాంకు", "బంతి"),
        ("office", "ಆಫೀಸ್", "ಆಫರ್"),
        ("phone", "ફોન", "ફેન"),
        ("namaste", "नमस्ते", "नमक"),
        ("ATM", "एटीएम", "आत्मा"),
    ],
)
def test_on_request_a_latin_word_equals_itself_in_an_indic_script(latin, same, another):
    assert errors(f"यह {latin} है", f"यह {same} है", "hi") == 1
    assert errors(f"यह {latin} है", f"यह {same} है", "hi", across_scripts=True) == 0
    assert errors(f"यह {same} है", f"यह {latin} है", "hi", across_scripts=True) == 0
    assert errors(f"यह {latin} है", f"यह {another} है", "hi", across_scripts=True) == 1


def test_accepted_spellings_score_as_in_the_voice_of_india_benchmark():
    from voi_oiwer import oiwer

    draw, words = (
        random.Random(0),
        ["दिन", "दान", "है।", "25", "पच्चीस", "5%", "Bank", "bank", "ई-मेल"],
    )

    def phrase(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    for _ in range(500):
        most = draw.choice([1, 1, 3])
        slots = [
            [phrase(most) for _ in range(draw.randint(1, 3))] for _ in range(draw.randint(1, 6))
        ]
        hypothesis = phrase(7)
        *_, kinds, length, _, _ = oiwer(hypothesis, slots, "hindi")
        found = speechmill.score([slots], [hypothesis], "hi")
        assert (found.errors, found.words) == (sum(kinds), length), (slots, hypothesis)


def test_a_file_of_references_may_list_spellings(tmp_path):
    reference, hypothesis = tmp_path / "ref.tsv", tmp_path / "hyp.tsv"
    reference.write_text('a\t[["नमस्ते"], ["दुनिया", "विश्व"]]\nb\tदो दिन\n')
    hypothesis.write_text("a\tनमस्ते विश्व\nb\t2 दान\n")
    found = score_files(reference, hypothesis)
    assert (found["errors"], found["words"], found["normalizer"]) == (1, 4, "2")
    reference.write_text('a\t[["नमस्ते"], "दुनिया"]\n')
    with pytest.raises(speechmill.UserError, match=r'ref\.tsv, id "a": .* list of lists'):
        score_files(reference, hypothesis)


def test_casing_and_punctuation_have_rates_of_their_own():
    def rates(reference, hypothesis):
        return formatting_rates(count_formatting([reference], [hypothesis]))

    # Of four right words, one has another case. Of three marks, one is wrong and one is added.
    found = rates("Well, Anna is 3.5 today.", "Well, anna. is four today?")
    assert found == {"casing": 1 / 4, "punctuation": 2 / 3}
    assert rates("यह दिन है।", "यह दिन है.") == {"casing": None, "punctuation": 0}
    assert rates("IT IS LATE", "It is late.") == {"casing": None, "punctuation": None}


@pytest.mark.slow
@pytest.mark.parametrize(("system", "wrong"), [("microsoft", 3_472), ("espnet", 3_397)])
def test_the_errors_in_earnings_calls_stay_as_documented(real_data, system, wrong):
    """docs/performance.md lists by kind what more Whisper's normaliser charges."""
    found = score_files(real_data / "earnings/ref.tsv", real_data / f"earnings/{system}.tsv")
    assert (found["errors"], found["words"]) == (wrong, 39_417)
