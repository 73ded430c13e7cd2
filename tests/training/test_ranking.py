from dataclasses import asdict
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speechmill.evaluation.dev import DevHypothesis
from speechmill.params.training import TrainSettings
from speechmill.training import selection
from speechmill.training.log import Log
from speechmill.training.ranking import evaluation_of, is_out_of_patience, ranked
from speechmill.training.state import Progress
from speechmill.training.validation import _scores
from speechmill.training.world import World

NAMES = ("dev/wer", "dev/cer", "dev/loss")
TRAIN = TrainSettings(steps=9)


def evaluations(*scores):
    return [evaluation_of(n, dict(zip(NAMES, s, strict=True))) for n, s in enumerate(scores, 1)]


def order(scores, **train):
    return [e["step"] for e in ranked(scores, TrainSettings(steps=9, **train))]


@pytest.mark.parametrize(
    ("metric", "steps"), [("wer", [3, 1, 2, 4]), ("cer", [2, 1, 3, 4]), ("loss", [3, 2, 1, 4])]
)
def test_the_metric_decides_the_loss_settles_ties_and_broken_weights_come_last(metric, steps):
    scores = (0.3, 0.1, 1.03), (0.31, 0.099, 1.02), (0.3, 0.101, 1), (0.1, 0.01, float("nan"))
    assert order(evaluations(*scores), dev_metric=metric) == steps


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        pytest.param((1.0, 0.93, 2.9), (1.006, 0.46, 1.1), id="Whisper on Malayalam"),
        pytest.param((1.0, 0.5, 1.0), (1.3, 0.46, 1.1), id="the CER beats the loss"),
        pytest.param((1.0, 1.0, 5.0), (1.4, 1.1, 2.0), id="silence and a first babble"),
        pytest.param((1.0, 1.0, 2.99), (1.0, 0.82, 3.0), id="silence and the first letters"),
        pytest.param((0.5, 0.3, 1.0), (0.55, 0.1, 1.0), id="a narrow lead in WER"),
        pytest.param((0.25, 0.1, 1.0), (0.2, 0.13, 1.2), id="a wide lead in WER"),
        pytest.param((1.0, float("nan"), 3.0), (1.006, 0.46, 1.0), id="a CER that was not kept"),
    ],
)
def test_a_clearly_worse_model_is_never_preferred(worse, better):
    assert order(evaluations(worse, better)) == [2, 1]
    assert order(evaluations(better, worse)) == [1, 2]


def test_a_slightly_lower_loss_does_not_outweigh_far_more_errors():
    assert order(evaluations((1, 0.9, 1.0), (0.4, 0.2, 1.1)), dev_metric="loss") == [2, 1]


def test_a_language_without_spaces_is_ranked_by_characters():
    scores = evaluations((0.2, 0.2, 1), (1.0, 0.15, 1))  # A wrong character spoils a sentence.
    assert order([e | {"unspaced": True} for e in scores]) == [2, 1]


def test_small_steps_do_not_lead_to_a_clearly_worse_best():
    scores = evaluations(*((0.5 - n / 1000, 0.1 * 1.1**n, 1) for n in range(12)))
    assert ranked(scores, TRAIN)[0]["cer"] < 0.125


@given(st.lists(st.tuples(*[st.floats(0, 1.5)] * 3), min_size=2, max_size=8))
def test_a_new_evaluation_never_promotes_one_whose_checkpoint_may_be_pruned(scores):
    before, after = order(evaluations(*scores[:-1])), order(evaluations(*scores))
    assert [step for step in after if step < len(scores)] == before


def test_patience_counts_evaluations_since_the_best():
    scores = evaluations(*((wer, 0, 1) for wer in (0.5, 0.6, 0.4, 0.4, 0.45)))
    train = TrainSettings(steps=9, patience=2)
    assert [is_out_of_patience(scores[:n], train) for n in range(6)] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("scores", "stops"),
    [
        ([(1.0, 0.9, 2), (1.01, 0.7, 2), (1.02, 0.5, 2)], False),
        ([(0.5, 0.2, 2), (0.51, 0.199, 2), (0.51, 0.198, 2)], False),
        ([(0.5, 0.2, 2), (0.51, 0.2, 1.9), (0.51, 0.2, 1.8)], False),
        ([(0.9, 0.7, 5), (1.0, 1.0, 4), (1.0, 1.0, 3)], False),
        ([(0.2, 0.1, 2), (0.3, 0.15, 1.9), (0.4, 0.2, 1.8)], True),
        ([(1.0, 1.0, 3), (1.0, 1.0, 3.1), (1.0, 1.0, 3.2)], True),
        ([(1.0, 1.0, 3), *[(1.0, 0.5, float("nan"))] * 2], True),
    ],
)
def test_a_run_goes_on_while_its_cer_or_its_loss_still_falls(scores, stops):
    assert is_out_of_patience(evaluations(*scores), TrainSettings(steps=9, patience=2)) == stops


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """The exported steps of a stored ranking. An average scores as its worst member, or better."""

    def choose(*scores, **train):
        loaded = []
        monkeypatch.setattr(selection, "load_average", lambda folders, _: loaded.append(folders))
        monkeypatch.setattr(selection, "damage", lambda _: None)
        for step in range(1, len(scores) + 1):
            (tmp_path / f"step-{step}").mkdir(exist_ok=True)

        def validate():
            members = [scores[int(folder.name[5:]) - 1] for folder in loaded[-1]]
            wer, cer, loss = max(members, key=lambda score: score[1])
            return dict(zip(NAMES, (wer - 0.01, cer - 0.03, loss), strict=True))

        saved = {"step": len(scores), "best_step": 1, "best_score": scores[0][::2]}
        progress = Progress.load(saved | {"evaluations": evaluations(*scores)})
        state = SimpleNamespace(progress=progress, world=World(), model=None, ema=None)
        state.settings = TrainSettings(steps=9, **train)
        return selection.choose_steps(state, tmp_path, Log(None), validate)

    return choose


def test_a_bad_early_step_is_neither_exported_nor_averaged_in(choose):
    scores = (1.0, 0.93, 2.9), (1.02, 0.48, 1.2), (1.006, 0.46, 1.1)
    assert choose(*scores, export="best") == [3]
    assert choose(*scores, export="best", average_best=3) == [3, 2]


def test_by_default_the_last_step_is_exported_unless_it_is_clearly_worse(choose):
    best, close, collapsed = (0.3, 0.1, 1), (0.305, 0.1, 1.3), (0.9, 0.7, 3)
    assert choose(best, close) == [2]
    assert choose(best, close, collapsed) == choose(best, (1, 1, float("nan"))) == [1]
    assert choose(best, collapsed, export="last") == [2]


def test_a_checkpoint_of_the_first_release_keeps_its_best():
    progress = Progress.load({"step": 8, "best_step": 4, "best_score": [0.5, 2.0]})
    assert progress.evaluations == [{"step": 4, "wer": 0.5, "cer": None, "loss": 2.0}]


def test_a_paused_run_keeps_the_normaliser_of_its_earlier_dev_scores():
    said = SimpleNamespace(transcript="two cats", language="en")
    paused = Progress.load({"step": 8, "evaluations": [{"step": 4, "wer": 0.5}]})
    for progress, wer in ((paused, 0.5), (Progress.load({"step": 2}), 0), (Progress(), 0)):
        normalizer = Progress.load(asdict(progress)).normalizer
        assert _scores([DevHypothesis(said, "2 cats")], normalizer)["wer"] == wer


def test_only_the_present_judges_evaluations_are_ranked():
    progress = Progress()
    for step, judge, wer in ((1, "lenient", 0.1), (2, "strict", 0.5), (3, "strict", 0.4)):
        progress.step = step
        progress.add_evaluation(dict(zip(NAMES, (wer, wer / 2, 1), strict=True)), judge)
    assert order(progress.evaluations) == [3, 2]
