import pytest

from speechmill.base.errors import UserError
from speechmill.base.settings import parse_settings
from speechmill.params.publishing import GateSettings
from speechmill.release.gate import Live, NoSpeech, apply_gate
from speechmill.release.paired import Row

SAID = "one two three four five six seven eight nine ten"
HEARD = SAID.replace("ten", "tin")
TEXTS = {"x": HEARD, ".": SAID, "?": None}


def rows(ours, theirs, languages=None, speakers=None):
    """`ours` and `theirs` say which utterances, of ten words each, have one word wrong."""
    size = len(ours)
    columns = languages or ["en"] * size, ours, theirs or "?" * size, speakers or [None] * size
    each = zip(*columns, strict=True)
    return [Row(code, SAID, TEXTS[new], TEXTS[old], who) for code, new, old, who in each]


def verdict(ours, theirs, languages=None, speakers=None, *, knows=(), tested=(), extra=(), **gate):
    live = theirs and Live("v1-a", knows, dict(tested))
    sets = {"test": rows(ours, theirs, languages, speakers), **dict(extra)}
    return apply_gate(GateSettings(**gate), sets, live, sorted({*knows, *(languages or ["en"])}))


def marks(wrong, start=0, size=200):
    return ("." * start + "x" * wrong).ljust(size, ".")


@pytest.mark.parametrize(
    ("ours", "theirs", "passes"),
    [
        (marks(10), marks(50), ["better", "no_worse", "within_noise", "nothing"]),
        (marks(19), marks(20, start=100), ["no_worse", "within_noise", "nothing"]),
        (marks(20), marks(20), ["no_worse", "within_noise", "nothing"]),
        (marks(21), marks(20, start=100), ["within_noise", "nothing"]),
        (marks(50), marks(20), ["nothing"]),
    ],
    ids=["clearly better", "a little better", "a tie", "a little worse", "clearly worse"],
)
def test_each_requirement_passes_what_it_says(ours, theirs, passes):
    levels = ("better", "no_worse", "within_noise", "nothing")
    assert [level for level in levels if not verdict(ours, theirs, require=level).reasons] == passes


@pytest.mark.parametrize(
    ("key", "spoken", "utterances", "gate", "passes"),
    [
        ("quality", 3.1, 64, {}, False),
        ("quality", 3.3, 64, {}, True),
        ("quality", 3.1, 4, {}, True),
        ("quality", 3.1, 64, {"quality_margin": None}, True),
        ("likeness", 0.8, 64, {}, False),
        ("likeness", 0.88, 64, {}, True),
    ],
)
def test_a_voice_that_sounds_worse_is_refused_at_the_same_wer(
    key, spoken, utterances, gate, passes
):
    scores = {"spoken": {"quality": 3.5, "likeness": 0.9}[key], "recorded": 1, "utterances": 64}
    live, sets = Live("v1-a", metrics={key: scores}), {"test": rows(marks(20), marks(20))}
    metrics = {key: scores | {"spoken": spoken, "utterances": utterances}}
    found = apply_gate(GateSettings(**gate), sets, live, ["en"], metrics=metrics)
    assert [f"{key}_margin" in reason for reason in found.reasons] == ([] if passes else [True])
    assert any(f"is {spoken:.2f} and the live" in line for line in (*found.reasons, *found.notes))


def test_a_refusal_gives_the_rates_and_the_setting():
    refused = verdict(marks(50), marks(20))
    (reason,) = refused.reasons
    assert reason.startswith("Its WER is 2.50% and the live model's 1.00%: +1.50 points")
    assert reason.endswith("on 2,000 words. publish.gate.require is no_worse.")
    assert refused.comparison["languages"] == {
        "en": {"errors": 50, "live_errors": 20, "words": 2000, "utterances": 200}
    }


def test_a_gain_from_one_speaker_is_not_measurably_better():
    speakers = [f"speaker {at // 20}" for at in range(200)]
    assert not verdict(marks(0), marks(20), require="better").reasons
    assert verdict(marks(0), marks(20), speakers=speakers, require="better").reasons


def test_one_language_may_not_pay_for_the_others():
    languages = ["hi"] * 100 + ["en"] * 100
    assert not verdict(marks(20), marks(90, start=100), languages).reasons  # Exactly the margin.
    (reason,) = verdict(marks(21), marks(90, start=100), languages).reasons
    assert reason.startswith("In hi, its WER is 2.10% and the live model's 0.00% (21 errors")
    assert not verdict(marks(21), marks(90, start=100), languages, language_margin=None).reasons


@pytest.mark.parametrize("require", ["better", "no_worse", "within_noise"])
@pytest.mark.parametrize(("ours", "theirs"), [(".", "."), ("x", "."), ("." * 19, "x" * 19)])
def test_a_test_set_that_is_too_small_gives_no_verdict_either_way(ours, theirs, require):
    found = verdict(ours, theirs, require=require)
    assert not found.decided and "too small to tell" in found.reasons[0]


def test_twenty_utterances_are_enough_and_so_are_a_few_long_recordings():
    assert not verdict("." * 20, "." * 20).reasons
    assert not verdict("..", "x.", min_utterances=2).reasons
    assert verdict("x.", "..", min_utterances=2).decided
    for times, enough in ((49, False), (50, True)):  # 20 x 50 words, in two recordings.
        talk = " ".join([SAID] * times)
        assert on_texts([("en", talk, talk, talk)] * 2, min_utterances=20).decided == enough


@pytest.mark.parametrize("count", [0, 1, 19])
def test_a_language_with_too_few_test_rows_gives_no_verdict_unless_it_is_excused(count):
    languages, size = ["en"] * 200 + ["hi"] * count, 200 + count
    sides = marks(0, size=200) + "x" * count, marks(40, size=size), languages
    (reason,) = (found := verdict(*sides, knows=["en", "hi"])).reasons
    assert not found.decided and f"too small to tell in hi ({count})" in reason
    assert not verdict(*sides, knows=["en", "hi"], untested_languages="hi").reasons


def test_an_extra_test_set_may_stand_in_for_a_language_that_the_split_lacks():
    extra = {"hindi": rows(marks(0), marks(0), ["hi"] * 200)}
    assert not verdict(marks(0), marks(0), knows=["en", "hi"], extra=extra).reasons


@pytest.mark.parametrize(("hindi", "passes"), [(100, True), (95, True), (94, False), (30, False)])
def test_a_language_whose_test_rows_have_shrunk_gives_no_verdict(hindi, passes):
    """English has grown meanwhile, so the whole is larger than it was."""
    size, tested = 300 + hindi, {"test": {"en": 100, "hi": 100}}
    sides = marks(0, size=size), marks(50, size=size), ["en"] * 300 + ["hi"] * hindi
    found = verdict(*sides, tested=tested)
    assert found.decided == (not found.reasons) == passes
    if not passes:
        assert f"hi has {hindi} of its 100 utterances" in found.reasons[0]
        assert found.reasons[0].endswith("set publish.gate.accept_smaller_test_set to v1-a.")
        assert not verdict(*sides, tested=tested, accept_smaller_test_set="v1-a").reasons
        assert verdict(*sides, tested=tested, accept_smaller_test_set="v0-b").reasons


def test_accepting_a_smaller_test_set_does_not_accept_a_worse_model():
    tested = {"test": {"en": 1000}}
    found = verdict(marks(50), marks(0), tested=tested, accept_smaller_test_set="v1-a")
    assert found.decided and found.reasons[0].startswith("Its WER is 2.50%")


def test_rows_that_the_live_model_cannot_be_scored_on_count_as_lost():
    found = verdict(marks(0), "?" * 100 + "." * 100, tested={"test": {"en": 200}})
    assert "en has 100 of its 200" in found.reasons[0]
    assert not verdict(marks(0), "?" * 200).decided


@pytest.mark.parametrize(
    ("ours", "theirs", "outcome"),
    [
        (marks(21), marks(20, start=100), "passes"),  # Within noise.
        (marks(20), marks(20), "passes"),
        (marks(35), marks(20), "Test set libri: Its WER is 1.75% and the live model's 1.00%"),
        ("." * 5, "." * 5, "The test set libri is too small to tell"),
        (marks(0, size=100), marks(0, size=100), "The test set libri has shrunk"),
    ],
)
def test_a_gain_on_the_test_split_does_not_hide_what_an_extra_test_set_shows(ours, theirs, outcome):
    about = {"extra": {"libri": rows(ours, theirs)}, "tested": {"libri": {"en": 200}}}
    found = verdict(marks(0), marks(90), require="better", **about)
    assert not found.reasons if outcome == "passes" else outcome in " ".join(found.reasons)
    assert found.comparison["test_sets"]["libri"]["errors"] == ours.count("x")


def test_a_language_of_an_extra_test_set_has_its_margin_too():
    extra = {"wild": rows(marks(21), marks(90, start=100), ["hi"] * 100 + ["en"] * 100)}
    (reason,) = verdict(marks(0), marks(0), extra=extra).reasons
    assert reason.startswith("Test set wild: In hi, its WER is 2.10%")


def test_a_first_release_meets_only_the_absolute_limit():
    assert not verdict("xx", None, require="better").reasons
    assert not verdict("x" * 20, None, max_wer=0.1).reasons
    assert not verdict("xx", None, max_wer=0.1).decided
    assert verdict("xx", None, max_wer=0.09).reasons == [
        "Its WER, 10.00%, is above publish.gate.max_wer (9.00%)."
    ]


def test_a_new_language_cannot_hide_a_loss_in_the_old_ones():
    languages = ["en"] * 20 + ["hi"] * 2
    worse = verdict(marks(1, size=22), "." * 20 + "??", languages, knows=["en"])
    assert worse.reasons and worse.decided and worse.comparison["words"] == 200
    assert worse.notes == ["The live model lacks hi, so the comparison leaves that out."]


def test_a_dropped_language_is_refused_or_on_request_noted():
    def judged(**gate):
        live = Live("v1-a", ["ta"], {"test": {"ta": 50}})
        return apply_gate(GateSettings(**gate), {"test": rows("..", "??")}, live, ["en"])

    assert judged().reasons == ["It lacks the live model's ta (publish.gate.keep_languages)."]
    unrelated = judged(keep_languages=False)
    assert not unrelated.reasons and unrelated.comparison is None
    assert unrelated.notes[0] == "It lacks the live model's ta."


def test_case_and_punctuation_are_no_errors():
    found = on_texts([("en", "One, two.", "one two", "One, two.")])
    assert (found.comparison["errors"], found.comparison["live_errors"]) == (0, 0)


def test_a_percentage_is_not_taken_for_a_fraction():
    with pytest.raises(UserError, match=r"max_wer: expected a fraction: write 15% as 0\.15"):
        parse_settings(GateSettings, {"max_wer": 15})


def on_texts(rows, *, health=None, no_speech=None, **gate):
    """Each row is a language, the reference, the new model's text and the live one's."""
    settings, live = GateSettings(**{"min_utterances": 1} | gate), Live("v1", no_speech=no_speech)
    return apply_gate(settings, {"test": [Row(*row) for row in rows]}, live, health=health)


CHINESE = ("zh", "今天天气很好我们一起去公园吧", "错" * 14, "今天天气很好我们一起去公园啊")
MALAYALAM = ("ml", "മലയാളം", "കടകടകട", "മലയാളി")  # Both get the word wrong.
TIE = [("en", SAID, SAID, SAID)]
DIVERGED = {"steps": 15, "skipped_steps": 14, "dev_loss_finite": 0}


def test_a_language_without_spaces_is_measured_by_its_characters():
    (overall, by_language, _) = on_texts([CHINESE] * 30).reasons
    assert overall.startswith("Its CER is 100.00% and the live model's 7.14%")
    assert "(420 errors against 30, in 420 characters)" in by_language

    better = [("zh", CHINESE[1], CHINESE[3], CHINESE[2])] * 30
    assert not on_texts(better, require="better", max_wer=0.1).reasons
    mixed = on_texts([*better, ("en", SAID, HEARD, SAID)])
    assert [mixed.comparison[key] for key in ("errors", "live_errors", "words")] == [31, 420, 430]
    assert "error rate (by characters in zh)" in mixed.notes[0]
    assert mixed.reasons[0].startswith("In en, its WER is 10.00%")


def test_a_worse_cer_is_refused_at_equal_wer():
    assert on_texts([MALAYALAM]).reasons == [
        "In ml, its CER is 100.00% and the live model's 16.67%; publish.gate.cer_margin is 0.05."
    ]
    assert not on_texts([MALAYALAM], cer_margin=0.9).reasons


@pytest.mark.parametrize(
    ("health", "passes"),
    [
        ({}, True),
        ({"steps": 100, "skipped_steps": 25, "dev_loss_finite": 1}, True),
        ({"steps": 100, "skipped_steps": 26}, False),
        ({"steps": 100, "skipped_steps": 0, "dev_loss_finite": 0}, False),
    ],
)
def test_a_run_that_diverged_is_refused_even_as_the_first_release(health, passes):
    first = apply_gate(GateSettings(), {"test": rows(".", None)}, None, health=health)
    assert (not first.reasons) == passes


@pytest.mark.parametrize(("ours", "passes"), [(0, True), (4, True), (5, False), (24, False)])
def test_more_words_for_silence_than_the_live_model_are_refused(ours, passes):
    found = on_texts(TIE, no_speech=NoSpeech(24, ours, 3))
    assert (not found.reasons) == passes
    assert f"words for {ours} of 24 clips" in (found.reasons or found.notes)[-1]


def test_every_rule_holds_where_its_key_is_absent_and_require_nothing_passes_everything():
    faults = {"health": DIVERGED, "no_speech": NoSpeech(24, 24, 0)}
    block = parse_settings(GateSettings, {"max_wer": None, "require": "no_worse"})
    found = on_texts([CHINESE] * 20, **faults, **block.model_dump(exclude_unset=True))
    keys = ["refuse_diverged", "require", "language_margin", "cer_margin", "no_speech_margin"]
    assert [reason.split()[-3] for reason in found.reasons] == [f"publish.gate.{k}" for k in keys]
    assert not on_texts([CHINESE], **faults, require="nothing").reasons
