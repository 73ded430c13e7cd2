"""Models' labels take the style of people's transcripts."""

import polars as pl
import pytest

from speechmill.base.files import read_json
from speechmill.corpus.cleaning.clean import clean
from speechmill.corpus.settings import CorpusSettings
from speechmill.text.style import Style

PLAIN = ["we didn't go", "it rained all day", "two of us stayed"]
PRINTED = ["We met in Paris.", "So I left, at last.", "Did 2 of us stay?"]
LABEL = "Well, I don’t owe “you” $21.50 — a well-known sum!"


@pytest.mark.parametrize(
    ("people", "label", "expected"),
    [
        (PLAIN, LABEL, "well i don't owe you twenty one dollars and fifty cents a well known sum"),
        ([*map(str.upper, PLAIN)], "It's the 3rd.", "IT'S THE THIRD"),
        ([*PLAIN, "room 12 a-b"], "It is 3.5%, or so-so.", "it is 3.5% or so-so"),
        ([*PLAIN, "oh [noise]"], "Yes, [noise].", "yes [noise]"),
        (PRINTED, LABEL, LABEL),
        (PRINTED, "THEN I SAW PARIS", "Then I saw Paris."),
        (PRINTED[:2], "12 came, and left.", "Twelve came, and left."),
        ([*PLAIN, *PLAIN, *PRINTED], "Either Way, 5.", "Either Way, 5."),
    ],
)
def test_a_label_is_written_as_people_wrote(people, label, expected):
    style = Style.of(people, "en")
    assert style.rewrite(label) == style.rewrite(expected) == expected


def test_vowel_signs_are_not_punctuation():
    assert Style.of(["वह घर गया"], "hi").rewrite("हाँ, 2 दिन।") == "हाँ दो दिन"


@pytest.mark.parametrize("restyles", [True, False])
def test_only_labels_change_and_only_in_a_language_that_people_wrote(tmp_path, restyles):
    rows = [("en", "Hello, 2 U.", "model"), ("hi", "हाँ, दो।", "model"), ("en", "Mine!", None)]
    rows += [("en", "As it was.", "speechmill label"), *(("en", t, None) for t in PLAIN * 5)]
    table = pl.DataFrame(rows, ["language", "text", "labelled_by"], orient="row")
    table.with_row_index("path").write_csv(tmp_path / "rows.csv")
    settings = CorpusSettings(sources=["rows.csv"], restyle_labels=restyles)
    clean(settings, tmp_path, tmp_path / "out")
    first, *others = pl.read_parquet(tmp_path / "out/rows")["transcript"]
    assert first == ("hello two u" if restyles else rows[0][1])
    assert others == table["text"][1:].to_list()
    repairs = read_json(tmp_path / "out/report.json")["by_repair"]
    assert repairs == ({"restyled": 1} if restyles else {})
