"""The audit's measures, threshold and actions, on numbers that can be checked by hand."""

from unittest import mock

import numpy as np
import polars as pl
import pytest
import soxr
from tokenizers import Tokenizer, models, pre_tokenizers

from speechmill.corpus.relabelled import AuditChanges
from speechmill.curation.audit.actions import decide
from speechmill.curation.audit.evidence import ctc_evidence, decoder_evidence
from speechmill.curation.audit.folds import shortened
from speechmill.curation.audit.review import mark_differences
from speechmill.curation.audit.sound import clipped_share, find_originals, sketch
from speechmill.curation.audit.style import in_style_of
from speechmill.curation.audit.task import _in_style
from speechmill.curation.audit.threshold import MEASURES, Scale
from speechmill.evaluation.transcriber import Likelihood, Word
from speechmill.modeling.ctc_likelihood import Alphabet
from speechmill.params.auditing import THRESHOLD, AuditSettings
from speechmill.params.entry import Batching, ModelSettings
from speechmill.params.training import TrainSettings
from speechmill.text.writing.rules import USUAL

TOKENS = "_|abcdefghijklmnopqrstuvwxyz"
SAID = "the quick brown fox jumps over my lazy dog"


def evidence(text):
    """A model that is sure of each letter of `SAID`, by 10 nats, with two blanks after it."""
    path = [TOKENS.index(token) for char in SAID.replace(" ", "|") for token in (char, "_", "_")]
    return ctc_evidence(10 * (np.eye(len(TOKENS))[path] - 1), text, Alphabet(TOKENS, 0))


@pytest.mark.parametrize(
    ("text", "fault", "wrong_frames"),
    [
        ("the quick brown fox", "words_missing", len(" jumps over my lazy dog")),
        ("the quick my lazy dog", "words_missing", len("brown fox jumps over ")),
        # To make room for the 13 added letters, 5 others leave their frames.
        ("the quick brown fox and his wife jumps over my lazy dog", "words_added", 13 + 5),
    ],
)
def test_a_ctc_loss_counts_the_wrong_frames_and_names_the_fault(text, fault, wrong_frames):
    found = evidence(text)
    assert found.fault == fault
    assert found.loss == pytest.approx(10 * wrong_frames / len(text), rel=0.16)


def test_case_and_punctuation_cost_nothing_and_an_impossible_text_has_a_finite_loss():
    assert evidence("The quick, brown fox jumps over my lazy dog.")[:4:2] == (0, 0)
    assert evidence("pack each box with five dozen liquor jugs").fault == "other_text"
    assert evidence(SAID * 4).fault == "words_added" and np.isfinite(evidence(SAID * 4).loss)


@pytest.mark.parametrize(
    ("heard", "text", "expected"),
    [
        ("Well, Ann saw it.", "WELL ANN SAW IT", "Well, Ann saw it."),
        ("Well, Ann saw it.", "will anne saw that", "Will, Anne saw that."),
        ("Ann saw it?", "and ann saw it too", "And Ann saw it too?"),
        ("Well, Ann saw it.", "saw", "Saw."),
        ("we saw them", '"We saw Ann!"', "we saw ann"),
        ("", "Kept, as it is.", "Kept, as it is."),
    ],
)
def test_a_text_takes_the_models_case_and_punctuation_and_keeps_its_words(heard, text, expected):
    assert in_style_of(heard, text, "en") == expected


def test_one_wrong_word_stands_out_even_where_the_model_slips_and_many_rows_have_one():
    rng, rows = np.random.default_rng(0), []
    for worst in (*rng.normal(16, 2, 300), *rng.gamma(0.4, 5, 700)):
        words = [Word(word, -worst * (word == "fox"), 0.0, 1) for word in SAID.split()]
        given, decoy = Likelihood(-worst, 0, words, [0] * 9), Likelihood(-110, 0, [], [0] * 9)
        rows.append(decoder_evidence(given, decoy, SAID, SAID.replace("fox", "cat")))
    table = np.array([[getattr(row, name) for name in MEASURES] for row in rows])
    flagged = Scale.fit(table).suspicion(table) > THRESHOLD
    assert flagged[:300].mean() > 0.6 and flagged[300:].mean() < 0.02
    assert rows[0].fault == "wrong_word"


def test_words_that_only_an_unsure_hypothesis_has_count_for_less():
    given, longer = Likelihood(-5, 0, [], [0] * 9), f"{SAID} and ran far away"
    sure, fairly, unsure = (
        decoder_evidence(given, given, SAID, longer, confidence).missing
        for confidence in (1.0, 0.7, 0.35)
    )
    assert sure == fairly == 2 * unsure == len(" and ran far away")


def measures(rng, rows, loss):
    """`loss` is the usual share of a wrong text's."""
    losses = 5 * loss * rng.gamma(16, 1 / 16, rows)
    return np.column_stack([losses, *rng.exponential(1, (3, rows)), rng.normal(5, 0.8, rows)])


@pytest.mark.parametrize("weakness", [0.02, 0.3])
@pytest.mark.parametrize("wrong", [0, 50, 400])
def test_the_threshold_follows_the_model_and_many_wrong_rows_do_not_hide(weakness, wrong):
    rng = np.random.default_rng(0)
    rows = np.concatenate([measures(rng, wrong, 1.0), measures(rng, 1000 - wrong, weakness)])
    flagged = Scale.fit(rows).suspicion(rows) > THRESHOLD
    assert flagged[:wrong].sum() >= 0.85 * wrong and flagged[wrong:].mean() < 0.04


def test_a_model_that_cannot_tell_right_from_wrong_flags_little():
    rows = measures(np.random.default_rng(0), 1000, 0.9)
    assert (Scale.fit(rows).suspicion(rows) > THRESHOLD).mean() < 0.05


def babble(seed):
    """Two seconds at 16 kHz whose loudness and colour change as speech's do."""
    rng = np.random.default_rng(seed)
    sounds = [np.convolve(rng.normal(size=2000), rng.normal(size=24), "same") for _ in range(16)]
    samples = np.concatenate([rng.random() * np.hanning(2000) * sound for sound in sounds])
    return (samples / np.abs(samples).max()).astype(np.float32)


def test_clipping_is_found_at_any_level_and_a_loud_peak_is_none():
    assert clipped_share(babble(0)) < 0.002 and clipped_share(np.zeros(9)) == 0
    clipped = (5 * babble(0)).clip(-1, 1)
    assert clipped_share(clipped / 10) == pytest.approx(np.mean(np.abs(clipped) == 1), rel=0.4)


def test_a_copy_is_found_at_another_gain_and_rate_and_the_lowest_rank_stays():
    sketches = [sketch(babble(n), 16_000) for n in range(20)]
    sketches.append(sketch(soxr.resample(babble(3), 16_000, 8000) / 3, 8000))
    table = np.array([[*one] for one in sketches], np.uint8)
    found = find_originals(table, np.full(21, 2.0), -np.arange(21))
    assert found.tolist() == [0, 1, 2, 20, *range(4, 21)]


def test_only_a_wrong_text_that_the_tokenizer_can_spell_is_relabelled(tmp_path):
    rows = [
        ("mended", "train", "other_text", "GO ON"),
        ("unspelt", "train", "words_added", "stop"),
        ("unheard", "train", "words_missing", ""),
        ("silent", "train", "no_speech", "go"),
        ("let be", "train", "clipped", "go"),
        ("reviewed", "train", "other_text", "go"),
        ("held out", "test", "other_text", "go"),
    ]
    table = pl.DataFrame(rows, ["sample_id", "split", "reason", "hypothesis"], orient="row")
    others = {"flagged": True, "transcript": pl.lit("so"), "duplicate_of": pl.lit(None, pl.String)}
    table.with_row_index("row").with_columns(**others).write_parquet(file := tmp_path / "a.parquet")
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, "go": 1, "on": 2}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def changes(action):
        settings = AuditSettings(action=action, keep=["clipped"])
        decide(file, settings, tokenizer, {"reviewed"}).save(tmp_path)
        return AuditChanges.load(tmp_path).apply(np.full(7, 9))

    assert [part.tolist() for part in changes("drop")] == [[9] * 7, [1, 1, 1, 1, 0, 0, 0]]
    assert [part.tolist() for part in changes("relabel")] == [[2] + [9] * 6, [0, 1, 1, 1, 0, 0, 0]]
    assert AuditChanges.load(tmp_path).relabelled["transcript"].to_pylist() == ["go on"]


def test_the_audits_own_run_is_short_and_never_starts_from_weights_that_saw_the_rows():
    train = TrainSettings(steps=1000, warmup_steps=100, warm_start=True)
    entry = ModelSettings(recipe="ctc", batch=Batching(), train=train)
    short = shortened(entry, 0.4).train
    assert (short.steps, short.warmup_steps, short.warm_start) == (400, 40, False)


def test_a_text_is_judged_as_the_model_would_write_it():
    row = mock.Mock(transcript="It costs $25, Mr. Hale", language="en")
    right = "IT COSTS TWENTY FIVE DOLLARS MISTER HALE"
    assert _in_style(row, right, USUAL) == right
    wrong = right.replace("FIVE", "SIX")
    assert _in_style(row, wrong, USUAL) == "It costs twenty five dollars, Mr. Hale"
    given, _ = mark_differences(row.transcript, right.replace("IT", "HE"), "en")
    assert [piece for piece, differs in given if differs] == ["It "]
