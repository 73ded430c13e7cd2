import base64
import csv
import html
import io
import re
from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speechmill.base.errors import UserError
from speechmill.base.paths import REPORT, ModelPaths
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.errors.alignment import align, error_kinds
from speechmill.evaluation.errors.score_files import format_scores as format_comparison
from speechmill.evaluation.errors.score_files import score_files
from speechmill.evaluation.errors.transcripts import read_transcripts
from speechmill.evaluation.recognition.assessment import ScoredSet, tracked_metrics
from speechmill.evaluation.recognition.base_model import BaseModel
from speechmill.evaluation.recognition.overlap import Overlap
from speechmill.evaluation.reports.remarks import remarks
from speechmill.evaluation.reports.report import write_project_report, write_report
from speechmill.evaluation.reports.results import format_scores, write_results
from speechmill.evaluation.scoring import count_errors
from speechmill.release.card import model_card
from speechmill.release.catalog import Manifest

TEXTS = st.lists(st.sampled_from(["a", "b", "ab", "दिन", "दान"])).map(" ".join)


@pytest.fixture
def assess(tmp_path):
    clip = tmp_path / "clip.wav"
    soundfile.write(clip, np.sin(np.arange(32_000) / 9), 16_000)

    def assess(*rows):
        utterances = [
            Utterance(n, f"<i>{n}", code, said, 2.0, None, clip, 0, clip.stat().st_size, None)
            for n, (code, said, _) in enumerate(rows)
        ]
        return ScoredSet(utterances, [Hypothesis(heard, seconds=0.5) for *_, heard in rows])

    return assess


@given(TEXTS, TEXTS)
def test_an_alignment_holds_both_texts_and_as_many_errors_as_are_counted(reference, hypothesis):
    pairs, errors = (
        align(reference, hypothesis),
        count_errors([reference], [hypothesis]).word_errors,
    )
    assert [said for said, _ in pairs if said] == reference.split()
    assert [heard for _, heard in pairs if heard] == hypothesis.split()
    assert sum(said != heard for said, heard in pairs) == errors[0]
    assert sum(error_kinds([reference], [hypothesis]).values()) == errors[0]


def test_scores_are_raw_and_normalised_by_language_with_their_kinds(assess):
    assessment = assess(
        ("hi", "दिन है।", "दान है"), ("en", "One two three", "one three"), ("en", "a b c", "a b c d")
    )
    scores = assessment.scores()

    assert (scores["wer"], scores["raw"]["wer"]) == (3 / 8, 5 / 8)
    assert scores["macro"]["wer"] == pytest.approx((1 / 2 + 2 / 6) / 2)
    assert scores["macro"]["raw"]["wer"] == pytest.approx((2 / 2 + 3 / 6) / 2)
    assert [scores[kind] for kind in ("substitutions", "deletions", "insertions")] == [1, 1, 1]
    assert scores["languages"]["hi"]["substitutions"] == 1
    assert scores["real_time_factor"] == 0.25
    assert assessment.confusions(1) == [("hi", ("दिन", "दान"), 1), ("en", ("two", ""), 1)]
    tracked = tracked_metrics({**scores, "test_sets": {"noisy": scores}})
    assert tracked["test/raw_wer"] == tracked["test/sets/noisy/raw_wer"] == 5 / 8


def test_the_report_ranks_and_tests_the_models_plays_their_errors_and_escapes_text(
    assess, tmp_path
):
    good = [("en", "one two", "one two")] * 30
    results = {
        "worse": [("en", "one two", "one <<script>>")] * 30,
        "better": good,
        "apart": [("hi", "एक", "दो")],
    }
    with chdir(tmp_path):
        for name, rows in results.items():
            (out := ModelPaths(name).evaluation).mkdir(parents=True)
            write_results({"test": assess(*rows)}, {"recipe": "r", "run": "f", "step": 1}, out)
        write_project_report([*results, "new"], CorpusSettings(sources=["own.tsv"]))
        page = REPORT.read_text()

    assert re.findall("<summary>(.*): errors", page) == ["better", "worse", "apart"]
    assert "50.0 <small>p = 0.0004</small>" in page and "other utterances" in page
    assert "Not evaluated yet: new" in page and "synthetic" not in page
    assert "<script>" not in page and "<i>" not in page and "&lt;script&gt;" in page
    clips = re.findall('base64,([^"]+)', page)
    assert len(clips) == 11
    assert soundfile.info(io.BytesIO(base64.b64decode(clips[0]))).duration == pytest.approx(2, 0.1)


def shown(scored, folder):
    """The scores; then the command's output, the report and the model card, as one text each."""
    folder.mkdir()
    scores = write_results({"test": scored}, {"recipe": "r", "run": "f", "step": 1}, folder)
    write_report({"model": folder}, folder / "report.html")
    card = model_card("model", "v1", Manifest(files={"a": "0" * 64}, metrics=scores)).decode()
    return scores, [format_scores(scores, "Test"), (folder / "report.html").read_text(), card]


@pytest.mark.parametrize(
    ("clips", "speakers", "warns"), [(18, None, True), (20, None, False), (40, 19, True)]
)
def test_a_small_sample_is_flagged_wherever_scores_are_shown(
    assess, tmp_path, clips, speakers, warns
):
    scored = assess(*[("en", "one", "one")] * clips)
    named = [replace(u, speaker=speakers and f"s{u.row % speakers}") for u in scored.utterances]
    _, texts = shown(ScoredSet(named, scored.hypotheses), tmp_path / "out")
    assert ["too few to trust" in text for text in texts] == [warns] * 3


def test_before_and_after_are_paired_on_the_languages_that_the_base_has(assess, tmp_path):
    scored = assess(*[("en", "ab cd", "ab cx")] * 30, ("hi", "एक", "दो"))
    scored.base = BaseModel("owner/<b>", dict.fromkeys(range(30), "xb cx"), ["hi"])
    scores, texts = shown(scored, tmp_path / "out")

    rates = {"before": {"wer": 1.0, "cer": 0.4}, "after": {"wer": 0.5, "cer": 0.2}}
    assert scores["base"]["languages"] == {"en": rates} and scores["base"]["utterances"] == 30
    for text in texts:
        assert "to 50.0%: -50.0 points (-50.0 to -50.0), p = 0.0004, better." in text
        assert "CER went from 40.0%" in text and "lacks hi, so before and after" in text
    assert "<b>" not in texts[1] and "owner/&lt;b&gt;" in texts[2]
    assert "| en | 100.00% | 50.00% | 40.00% | 20.00% |" in texts[2]
    assert tracked_metrics(scores)["test/base/wer"] == 1.0


def test_a_small_sample_does_not_show_that_training_helped(assess):
    scored = assess(*[("en", "one", "one")] * 5)
    scored.base = BaseModel("base", dict.fromkeys(range(5), "two"))
    assert remarks(scored.scores())[0].endswith("-100.0 points, on too small a sample to tell.")


def test_no_p_value_is_shown_for_a_sample_that_is_too_small_to_have_one(assess, tmp_path):
    for name, heard in (("good", "one"), ("bad", "two")):
        scored = assess(*[("en", "one", heard)] * 40)
        few = [replace(u, speaker=f"s{u.row % 3}") for u in scored.utterances]
        scored = ScoredSet(few, scored.hypotheses)
        scored.base = BaseModel("base", dict.fromkeys(range(40), "two"))
        _, texts = shown(scored, tmp_path / name)
    write_report({name: tmp_path / name for name in ("good", "bad")}, tmp_path / "both.html")
    good, bad = tmp_path / "good/hypotheses.tsv", tmp_path / "bad/hypotheses.tsv"
    options = {"against": bad, "speakers": good.with_name("speakers.tsv")}
    result = score_files(good.with_name("references.tsv"), good, **options)
    texts += [(tmp_path / "both.html").read_text(), format_comparison(result, good, bad)]
    assert [text for text in texts if "p = " in text] == []


def test_the_worst_language_is_marked_and_has_its_own_counts_confusions_and_clips(assess, tmp_path):
    english = [("en", f"a b c d e f g w{n} v{n}", f"a b c d e f g x{n} y{n}") for n in range(30)]
    chinese = [("zh", "今天天气很好我们去公园", "今天天气很好我们去公元")]  # Its WER is 100%.
    _, (_, page, _) = shown(assess(*english * 2, *chinese, ("ta", "ஒன்று", "இரண்டு")), tmp_path / "o")

    sections = re.findall(r'<details class="language".*?</details>', page, re.DOTALL)
    worst, *others = (" ".join(re.sub("<.*?>", " ", part).split()) for part in sections)
    assert worst.startswith("ta worst WER 100.0%") and worst.endswith("ஒன்று இரண்டு 1")
    assert "Utterances: 1. Words: 1. Substitutions: 1. Deletions: 0. Insertions: 0." in worst
    assert [other[:6] for other in others] == ["en WER", "zh WER"]
    assert "ta, 1 wrong of 1" in page


def test_a_users_text_is_no_markup_in_the_model_card(assess):
    from markdown_it import MarkdownIt

    evil = "<img src=x> [a](b) *c* _d_ `e` &amp; | ~~f~~\n# g"
    scores = assess(("en", "a", "a")).scores() | {"unreadable": 1, "unreadable_ids": [evil]}
    scores |= {"judge": {"name": evil, "fingerprint": "0"}, "floor": {"wer": 0.1}}
    lineage = {"started_from": evil, "params": {"path": evil}}
    manifest = Manifest(files={"a": "0"}, metrics=scores, gate={"notes": [evil]}, lineage=lineage)
    card = model_card("model", "v1", manifest).decode()

    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(card)
    assert "<img" not in card and not re.search("<(a|em|s|code>e|h1>g)\\b", page)
    assert html.unescape(page).count(" ".join(evil.split())) == 3  # And once more as an id.


def test_a_text_or_an_id_is_no_formula_in_a_spreadsheet_and_scores_the_same(assess, tmp_path):
    texts = ["=SUM(1,2)", "+1 more", "-2", "@home", "'=quoted", '"=SUM(3)" said he', "plain"]
    scored = assess(*[("en", text, text) for text in texts])
    named = [replace(u, sample_id=u.transcript, speaker=u.transcript) for u in scored.utterances]
    shown(ScoredSet(named, scored.hypotheses), out := tmp_path / "out")

    for table in out.glob("*.tsv"):
        cells = [
            cell for row in csv.reader(table.read_text().splitlines(), "excel-tab") for cell in row
        ]
        assert len(cells) == 14 and not [cell for cell in cells if cell[0] in "=+-@"]
        assert read_transcripts(table) == dict(zip(texts, texts, strict=True))


def test_seen_and_unseen_utterances_are_scored_apart(assess, tmp_path):
    scored = assess(*[("en", "a b", "a b")] * 3, ("en", "c d", "c x"))
    scored.overlap = Overlap(frozenset({0, 1, 2}))
    scores, texts = shown(scored, tmp_path / "out")

    assert [scores["overlap"][key]["utterances"] for key in ("seen", "unseen")] == [3, 1]
    for text in texts:
        assert "3 of 4 test utterances have a sentence that is also in the training" in text
        assert "Seen in training: WER 0.0%, CER 0.0%. Unseen: WER 50.0%, CER 33.3%." in text


def test_a_clip_that_does_not_decode_is_named_and_counts_against_no_model(assess, tmp_path):
    whole = assess(("en", "a b", "a b"), ("en", "c d", "c x"), ("en", "e f", "e f"))
    lost = Hypothesis("", unreadable=True)
    scores, texts = shown(
        ScoredSet(whole.utterances, [*whole.hypotheses[:2], lost]), tmp_path / "damaged"
    )
    assert (scores["wer"], scores["unreadable"], scores["unreadable_ids"]) == (1 / 4, 1, ["<i>2"])
    assert all("do not decode are left out: 1" in text for text in texts)

    shown(whole, tmp_path / "whole")
    write_report({name: tmp_path / name for name in ("damaged", "whole")}, tmp_path / "both.html")
    assert "0.0 <small>too few to test" in (tmp_path / "both.html").read_text()
    with pytest.raises(UserError, match="No clip of the test set decodes"):
        ScoredSet(whole.utterances, [lost] * 3)


def test_tabs_and_line_breaks_in_ids_leave_tables_that_score_the_same(assess, tmp_path):
    ids = ["a\tb", "a\\tb", "a\nb", "a\r\nb", "a\u2028b", "plain"]
    scored = assess(*[("en", "one two", f"one {word}") for word in ["two"] * 4 + ["x", "y"]])
    named = [replace(u, sample_id=ids[u.row], speaker=f"s\t{u.row}") for u in scored.utterances]
    scores, _ = shown(ScoredSet(named, scored.hypotheses), out := tmp_path / "out")

    tables = [out / f"{name}.tsv" for name in ("references", "hypotheses", "speakers")]
    for table in tables:
        assert [line.count("\t") for line in table.read_text().splitlines()] == [1] * 6
    again = score_files(*tables[:2], speakers=tables[2])
    assert (again["wer"], again["speakers"], scores["wer"]) == (2 / 12, 6, 2 / 12)


def test_scores_of_two_normalisers_never_share_a_table(assess, tmp_path):
    folders = {name: tmp_path / name for name in ("old", "new")}
    for folder in folders.values():
        folder.mkdir()
        write_results(
            {"test": assess(("en", "one two", "one"))}, {"recipe": "ctc", "run": None}, folder
        )
    findings = folders["old"] / "findings.json"
    findings.write_text(findings.read_text().replace('"normalizer": "2",', ""))

    write_report(folders, tmp_path / "report.html")

    titles = re.findall("<h2>(.*)</h2>", (tmp_path / "report.html").read_text())
    assert titles == ["Test set: test, by normaliser 1", "Test set: test, by normaliser 2"]
