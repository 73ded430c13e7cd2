"""How splits are drawn. Those that a project keeps are in test_stored_splits.py."""

import itertools
import random
import tempfile
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from speechmill.corpus.reports.report import format_summary
from speechmill.corpus.settings import CorpusSettings
from speechmill.corpus.splitting.splits import SplitChooser
from speechmill.corpus.splitting.stored_splits import StoredSplits

LANGUAGES = ["hi", "bn", "ta", "te", "mr", "gu", "kn", "ml", "pa", "or", "as", "en"]
TEXTS = ["id", "speaker", "text", "language", "split", "recording_id", "labelled_by"]
NUMBERS = {"audio_hash": pl.Int64, "start_s": pl.Float64, "channel": pl.Int64}
_ids = itertools.count()


def people(rows, speakers, language="en", sentences=10**9, prefix="s", segments=0, **more):
    """With `segments`, that many rows in a row are of one recording."""
    first = next(_ids)
    return [
        {
            "id": f"u{(n := next(_ids))}",
            "speaker": f"{prefix}{at % speakers}" if speakers else None,
            "text": f"sentence {n % sentences}",
            "language": language,
            "audio_hash": hash((first, at // (segments or 1))),
            "start_s": float(at % segments) if segments else None,
            **more,
        }
        for at in range(rows)
    ]


def decide(rows, earlier=None, **keys):
    """Each id's split or reason, and what is stored."""
    frame = pl.DataFrame(
        rows, schema=dict.fromkeys([*TEXTS, "reason", "detail"], pl.String) | NUMBERS
    )
    frame = frame.rename({"id": "sample_id", "text": "transcript"})
    frame = frame.with_columns(position=pl.int_range(pl.len()), duration_s=1.0)
    with tempfile.TemporaryDirectory() as scratch:
        rules = CorpusSettings(sources=["m"], **keys)
        chooser = SplitChooser(rules, earlier or StoredSplits.empty(), Path(scratch))
        for piece in frame.iter_slices(len(frame) // 2 + 1):
            chooser.add(piece)
        stored = chooser.decide()
    found = chooser.apply(frame).select("sample_id", pl.coalesce("reason", "split"))
    return dict(found.rows()), stored


def in_two_splits(rows, splits, key):
    kept = [row for row in rows if splits[row["id"]] in ("train", "dev", "test")]
    pairs = {(row[key], splits[row["id"]]) for row in kept}
    return [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 150),
            st.integers(0, 30),
            st.sampled_from(["en", "hi"]),
            st.sampled_from([3, 40, 10**9]),
            st.sampled_from("ab"),
            st.sampled_from([0, 0, 3, 50]),
        ),
        min_size=2,
        max_size=5,
    ),
    st.sampled_from([2, 5000]),
)
def test_no_row_moves_and_no_recording_is_divided_as_the_corpus_grows(additions, most):
    rows, before, stored = [], {}, None
    for addition in additions:
        new = people(*addition)
        new[0]["language"] = "ta"  # Perhaps of a recording that is otherwise in another language.
        random.Random(len(rows)).shuffle(rows := rows + new)
        splits, stored = decide(rows, stored, max_held_out=most)
        assert before.items() <= splits.items()
        sizes = Counter((row["language"], splits[row["id"]]) for row in rows)
        assert all(n <= most for (_, split), n in sizes.items() if split in ("dev", "test"))
        assert "train" in splits.values()
        assert in_two_splits(rows, splits, "audio_hash") == []
        before = splits


@pytest.mark.slow
@pytest.mark.parametrize("shared_speakers", [True, False])
def test_twelve_languages_of_fifteen_speakers_all_get_dev_and_test_speakers(shared_speakers):
    rows = [r for c in LANGUAGES for r in people(150, 15, c, prefix="s" if shared_speakers else c)]
    splits, _ = decide(rows)
    sizes = Counter((row["language"], splits[row["id"]]) for row in rows)
    assert all(sizes[code, split] == 10 for code in LANGUAGES for split in ("dev", "test"))
    assert in_two_splits(rows, splits, "speaker") == []


def test_sentences_are_kept_apart_too_where_some_speakers_share_none():
    rows = people(800, 40, sentences=7) + people(200, 20, prefix="apart")
    splits, _ = decide(rows)
    assert Counter(splits.values()) == {"train": 900, "dev": 50, "test": 50}
    assert in_two_splits(rows, splits, "speaker") == in_two_splits(rows, splits, "text") == []


@pytest.mark.parametrize("speakers", [0, 3])
def test_without_enough_speakers_whole_sentences_are_held_out_but_never_a_digit(speakers):
    rows = people(1000, speakers, sentences=250)
    splits, _ = decide(rows)
    assert Counter(splits.values())["test"] == 48 and in_two_splits(rows, splits, "text") == []
    digits = people(1000, speakers, sentences=10)
    splits, _ = decide(digits)
    assert Counter(splits.values())["test"] == 50
    assert len({row["text"] for row in digits if splits[row["id"]] == "train"}) == 10


def test_a_huge_language_gets_the_limit_and_lists_only_its_held_out_rows():
    rows = people(2000, 200)
    splits, stored = decide(rows, max_held_out=20)
    assert Counter(splits.values()) == {"train": 1960, "dev": 20, "test": 20}
    assert len(stored.rows) == 40
    grown, _ = decide(rows + people(200, 200), stored, max_held_out=20)
    assert splits.items() < grown.items() and Counter(grown.values())["held_out_speaker"] == 4


def test_a_trained_row_of_a_huge_language_cannot_follow_a_held_out_speaker():
    rows = people(2000, 400)
    splits, stored = decide(rows, max_held_out=22)
    held = next(row["speaker"] for row in rows if splits[row["id"]] == "test")
    trained = next(row for row in rows if splits[row["id"]] == "train")
    trained["speaker"] = held
    assert decide(rows, stored, max_held_out=22)[0][trained["id"]] == "held_out_speaker"


def test_a_tenth_speaker_moves_no_row_nor_does_a_row_that_returns():
    first, stored = decide(nine := people(900, 9))
    _, stored = decide(nine[::2], stored)
    assert first.items() < decide(nine + people(100, 1, prefix="tenth"), stored)[0].items()


def test_a_language_with_one_speaker_is_not_held_out_whole():
    many, lone = people(100, 50), people(200, 1, "ta", prefix="only")
    splits, _ = decide(many + lone)
    assert {splits[row["id"]] for row in lone} == {"train", "dev", "test"}
    assert in_two_splits(many, splits, "speaker") == []


@pytest.mark.parametrize(
    ("rows", "splits"), [(1, "train"), (2, "test train"), (3, "dev test train")]
)
@pytest.mark.parametrize(("segments", "share"), [(0, 0.001), (0, 0.49), (40, 0.001), (40, 0.3)])
def test_a_corpus_of_few_recordings_fills_what_splits_it_can(rows, splits, share, segments):
    found, _ = decide(
        people(rows * (segments or 1), 0, segments=segments), dev_share=share, test_share=share
    )
    assert Counter(found.values()) == dict.fromkeys(splits.split(), segments or 1)


@pytest.mark.parametrize("speakers", [0, 1, 200])
def test_recordings_are_held_out_whole_and_a_new_cut_follows_its_recording(speakers):
    rows = people(400, speakers, segments=10)
    splits, stored = decide(rows)
    assert Counter(splits.values()) == {"train": 360, "dev": 20, "test": 20}
    cuts = [row | {"id": f"new {row['id']}", "start_s": row["start_s"] + 0.5} for row in rows]
    again, _ = decide(cuts, stored)
    assert [again[row["id"]] for row in cuts] == [splits[row["id"]] for row in rows]


def test_clips_that_name_one_recording_stay_together():
    rows = [row | {"recording_id": f"r{at // 10}"} for at, row in enumerate(people(400, 0))]
    splits, _ = decide(rows)
    assert Counter(splits.values())["test"] == 20
    assert in_two_splits(rows, splits, "recording_id") == []


def test_a_machines_label_is_never_a_reference_nor_does_it_train_on_held_out_audio():
    human, machine = people(40, 0), people(400, 0, labelled_by="m")
    declared = people(1, 0, "hi", labelled_by="m", split="test")
    splits, stored = decide(human + machine + declared)
    assert {splits[row["id"]] for row in machine} == {"train"} and "test" in splits.values()
    assert splits[declared[0]["id"]] == "machine_label"
    relabelled = [row | {"labelled_by": "m", "split": "train"} for row in human]
    again, _ = decide(relabelled, stored)
    expected = ["train" if splits[row["id"]] == "train" else "machine_label" for row in human]
    assert [*again.values()] == expected


def test_a_few_human_rows_fill_dev_and_test_of_a_huge_model_labelled_language():
    _, stored = decide(machine := people(2000, 0, labelled_by="m"), max_held_out=20)
    assert stored.rows.is_empty()
    splits, _ = decide(machine + people(20, 0), stored, max_held_out=20)
    assert Counter(splits.values()) == {"train": 2000, "dev": 10, "test": 10}


def test_a_share_of_zero_holds_nothing_out():
    assert {*decide(people(50, 50), dev_share=0, test_share=0)[0].values()} == {"train"}


def test_declared_splits_are_honoured_in_their_usual_spellings(intake, manifest):
    labels = ["Training", "train-clean-100", "valid", "validation", "dev_other", "TEST", "eval"]
    result = intake(manifest([{"split": label} for label in labels]))
    assert result.values("split") == ["train", "train", "dev", "dev", "dev", "test", "test"]


def test_declared_rows_never_move_to_fill_a_split():
    splits, _ = decide(people(60, 0, split="train") + people(1, 0, split="test"))
    assert Counter(splits.values()) == {"train": 60, "test": 1}


def test_a_declared_test_set_gets_no_more_rows():
    rows = people(200, 0) + people(200, 0, "ta") + people(2, 0, split="test")
    splits, _ = decide(rows)
    counts = Counter((row["language"], splits[row["id"]]) for row in rows)
    assert (counts["en", "test"], counts["en", "dev"], counts["ta", "test"]) == (2, 10, 10)


def test_the_malayalam_corpus_gets_its_shares_with_speakers_apart(real_data):
    table = pl.read_parquet(real_data / "msc/manifest.parquet")
    rows = table.select("language", "speaker", id="sample_id", text="transcript").to_dicts()
    splits, _ = decide([row | {"audio_hash": at} for at, row in enumerate(rows)])
    sizes = Counter(splits.values())
    assert all(0.025 <= sizes[split] / len(rows) <= 0.1 for split in ("dev", "test"))
    assert in_two_splits(rows, splits, "speaker") == []


def test_the_summary_warns_of_a_language_without_dev_rows_and_of_a_share_far_off(
    intake, manifest, clip, write
):
    def segments(name, seconds, language):
        place = {"path": write(f"{name}.wav", clip(seconds)), "duration": 0.5}
        return [{**place, "start": at / 2, "language": language} for at in range(2 * seconds)]

    rows = segments("a", 20, "en") + segments("b", 21, "en") + segments("c", 22, "en")
    summary = format_summary(intake(manifest(rows + segments("d", 1, "hi")), audio=True).report)
    assert "warning: There are no dev rows of hi." in summary
    assert "warning: dev has 32.8% of the rows, though 5.0% was asked." in summary


def test_the_same_recording_under_two_names_is_found(intake, manifest, clip, write, tmp_path):
    for name, seconds in {"a": 1, "b": 2, "c": 3}.items():
        write(f"{name}.wav", clip(seconds))
    write("copy.wav", clip(1))
    samples, rate = soundfile.read(tmp_path / "b.wav", dtype="int16")
    soundfile.write(tmp_path / "lossless.flac", samples, rate)
    soundfile.write(tmp_path / "other.wav", soundfile.read(tmp_path / "c.wav")[0][::-1], rate)
    rows = [{"path": f"{name}.wav", "id": name, "split": "train"} for name in "abc"]
    rows += [
        {"path": "copy.wav", "id": "copy", "split": "test", "text": "other words"},
        {"path": "lossless.flac", "id": "lossless", "split": "test"},
        {"path": "other.wav", "id": "other", "split": "test"},
    ]
    report = intake(manifest(rows), audio=True).report
    assert report["overlap"]["recordings"]["examples"] == ["copy = a", "lossless = b"]
    assert "2 of 3 test recordings are also in train." in format_summary(report)
