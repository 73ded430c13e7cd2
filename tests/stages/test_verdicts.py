"""`evaluate` and `publish` on real exports: outages, damaged clips, bases and the gate's rules."""

import json
import re
import shutil
import sys
from contextlib import chdir
from dataclasses import replace
from unittest import mock

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import save_file

from speechmill.base.errors import UNAVAILABLE_EXIT
from speechmill.evaluation.recognition.overlap import Overlap
from speechmill.modeling.exports import ExportInfo
from speechmill.project.status import describe_project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("verdicts")]
EXPORT = "data/models/cohere"


def read(project, file):
    return json.loads((project.root / file).read_text())


def always_write(project, token):
    """Makes the export write this token first, whatever it hears."""
    weights = project.exported()
    bias = weights["log_softmax.mlp.layer0.bias"]
    tokenizer = read(project, f"{EXPORT}/tokenizer.json")
    ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
    bias.zero_()[ids[token]] = 1e4
    save_file(weights, project.root / EXPORT / "model.safetensors", {"format": "pt"})
    return project


@pytest.fixture(scope="module")
def challenged(trained, tmp_path_factory):
    """The live model writes nothing at all, and the export, not yet published, babbles."""
    project = trained.copy(tmp_path_factory.mktemp("challenged") / "project")
    project.set("publish.gate.min_utterances", 2)  # Each language has two.
    always_write(project, "<|endoftext|>").run_stages("inventory", "evaluate", "publish")
    return always_write(project, "e").run_stages("evaluate")


@pytest.fixture
def project(challenged, tmp_path):
    return challenged.copy(tmp_path / "project")


def stored(project):
    folders = ("metrics", "data/evaluations", "data/published", "data/releases")
    files = (file for folder in folders for file in (project.root / folder).rglob("*"))
    return {file: file.read_bytes() for file in files if file.is_file()}


@pytest.mark.parametrize(
    ("stage", "ranks"),
    [("evaluate", 1), ("publish", 1), pytest.param("publish", 2, marks=pytest.mark.cluster)],
)
def test_a_missing_tar_gives_no_verdict_and_may_be_retried(project, capsys, stage, ranks):
    project.set_train(processes=ranks).run_stages("inventory")
    before = stored(project)
    (project.root / "demo/hi.tar").rename(project.root / "away")
    with pytest.raises(SystemExit) as exit:
        project.run_stages(stage)
    assert exit.value.code == UNAVAILABLE_EXIT and stored(project) == before
    assert "hi.tar: No such file" in capsys.readouterr().err


def test_a_clip_that_stops_decoding_is_named_and_left_out_for_both_models(project):
    rows = pq.read_table(project.root / "data/corpus/kept").to_pylist()
    damaged, *others = (row for row in rows if row["split"] == "test")
    with (project.root / damaged["audio_path"]).open("r+b") as tar:
        tar.seek(damaged["audio_offset"])
        tar.write(bytes(damaged["audio_size"]))
    words = sum(len(row["transcript"].split()) for row in others)

    for stages in (["publish"], ["evaluate", "publish"]):
        shutil.rmtree(project.root / "data/published")
        project.set("publish.gate.require", "better").run_stages("inventory", *stages)
        verdict = read(project, "data/published/cohere.json")["verdict"]
        assert verdict["comparison"]["words"] == verdict["comparison"]["live_errors"] == words
        assert verdict["notes"][-1].endswith(f"both models: 1, such as {damaged['sample_id']!r}.")
    assert read(project, "metrics/cohere.json")["words"] == words


def test_a_model_that_writes_words_for_silence_is_refused(project):
    gate = {"require": "within_noise", "language_margin": None, "cer_margin": None}
    project.set("publish.gate", gate | {"min_utterances": 2}).run_stages("inventory", "publish")
    assert read(project, "data/published/cohere.json")["verdict"]["reasons"] == [
        "It writes words for 24 of 24 clips of silence and noise, and the live model for 0; "
        "publish.gate.no_speech_margin is 0.05."
    ]
    assert not list((project.root / "data/cache/decoding").iterdir())


def test_a_run_that_diverged_does_not_become_the_first_release(project):
    shutil.rmtree(project.root / "data/releases")
    export, health = project.root / EXPORT, {"steps": 15, "skipped_steps": 14}
    replace(ExportInfo.load(export), health=health).save(export)
    project.run_stages("inventory", "publish")
    receipt = read(project, "data/published/cohere.json")
    assert (receipt["outcome"], receipt["live"]) == ("refused", None)
    assert "Its run diverged: 14 of 15 steps were skipped" in receipt["verdict"]["reasons"][0]


def outcome(project, *stages):
    project.run_stages("inventory", *stages, "publish")
    receipt = read(project, "data/published/cohere.json")
    return receipt["outcome"], " ".join(receipt["verdict"]["reasons"])


def status(project):
    with chdir(project.root):
        return describe_project()


def tie(project):
    """Other weights, which write nothing either."""
    always_write(project, "<|endoftext|>")
    weights = project.exported()
    weights["log_softmax.mlp.layer0.bias"] *= 2
    save_file(weights, project.root / EXPORT / "model.safetensors", {"format": "pt"})
    return project


def test_a_tie_on_four_clips_gives_no_verdict_under_the_default_rules(project):
    assert outcome(tie(project).set("publish.gate", {}), "evaluate")[0] == "undecided"
    assert "The gate gave no verdict on the last model" in status(project)
    assert outcome(project.set("publish.gate.min_utterances", 2))[0] == "published"


@pytest.mark.parametrize("gone", [1, 2], ids=["a clip", "a language"])
def test_nothing_goes_live_once_test_clips_are_gone_until_the_user_accepts_it(project, gone):
    (live,) = (folder.name for folder in project.root.glob("data/releases/cohere/v*"))
    rows = pq.read_table(manifest := project.root / "demo/small.parquet").to_pylist()
    for row in [row for row in rows if (row["language"], row["split"]) == ("hi", "test")][:gone]:
        row["tar_member_name"] = "moved-away-" + row["tar_member_name"]
    pq.write_table(pa.Table.from_pylist(rows), manifest)
    tie(project).set("publish.gate.min_utterances", 1)

    result, why = outcome(project, "clean", "index", "evaluate")
    assert result == "undecided" and f"hi has {2 - gone} of its 2 utterances" in why
    assert read(project, "data/releases/cohere/latest.json")["version"] == live
    project.set("publish.gate.accept_smaller_test_set", live)
    if gone == 2:
        assert "too small to tell in hi (0)" in outcome(project)[1]
        project.set("publish.gate.untested_languages", ["hi"])
    assert outcome(project)[0] == "published"


def add_test_set(project, name):
    """The English dev rows, on which no model was trained. Each is said to be "e"."""
    rows = pl.read_parquet(project.root / "demo/small.parquet").filter(split="dev", language="en")
    rows = rows.drop("split").with_columns(transcript=pl.lit("e"))
    rows.write_parquet(project.root / "demo/extra.parquet")
    return project.set("corpus.test_sets", {name: "demo/extra.parquet"})


def test_an_extra_test_set_counts_in_the_gate_and_status_shows_it(project):
    """Both models get every word of the test split wrong, and only the live one writes "e"."""
    assert outcome(project.set("publish.gate.require", "nothing"))[0] == "published"
    project.set("publish.gate", {"min_utterances": 2, "cer_margin": None})
    result, why = outcome(add_test_set(tie(project), "libri"), "evaluate")
    assert result == "refused"
    assert why.startswith("Test set libri: Its WER is 100.00% and the live model's 0.00%")
    assert "Test set libri, WER: 100.0%" in status(project)


def test_rows_that_only_the_live_model_was_trained_on_are_left_out_for_both(project):
    rows = pl.read_parquet(project.root / "demo/small.parquet").filter(language="en")
    extra = pl.concat([rows.filter(split="dev"), rows.filter(split="train")[:3]]).drop("split")
    extra.write_parquet(project.root / "demo/extra.parquet")
    project.set("corpus.test_sets", {"mixed": "demo/extra.parquet"}).run_stages("inventory")
    # As if the new model came from another corpus, which lacks these rows.
    record = project.root / EXPORT / "trained-audio.parquet"
    pq.write_table(pq.read_table(record).slice(0, 0), record)
    with mock.patch("speechmill.inference.test_sets.find_overlap") as find:
        find.side_effect = lambda _, sets, __: dict.fromkeys(sets, Overlap(()))
        outcome(project, "evaluate")

    verdict = read(project, "data/published/cohere.json")["verdict"]
    assert read(project, "metrics/cohere.json")["test_sets"]["mixed"]["utterances"] == 5
    assert verdict["comparison"]["test_sets"]["mixed"]["utterances"] == 2
    assert f"for both models: 3, such as {extra['sample_id'][2]!r}" in verdict["notes"][-1]


def test_the_scores_of_another_run_decide_nothing(project, capsys):
    export = project.root / EXPORT
    replace(ExportInfo.load(export), fingerprint="another").save(export)
    with pytest.raises(SystemExit):
        outcome(project)
    assert "The export changed after `evaluate`" in capsys.readouterr().err


def test_the_live_model_decodes_each_clip_once_and_a_changed_rule_needs_no_torch(project, capsys):
    def decoded(*stages):
        capsys.readouterr()
        outcome(project, *stages)
        return re.findall(
            r"Scoring the live release, .* on (\d+) utterances", capsys.readouterr().err
        )

    assert decoded() == ["28"]  # With 24 of silence and noise.
    project.set("publish.gate.language_margin", 0.5).run_stages("inventory")
    said = project.command(sys.executable, "-X", "importtime", "stages/publish.py", "cohere")
    assert "The gate refused" in said and not re.search(r"\| +torch$|Scoring", said, re.MULTILINE)
    add_test_set(project, "more")
    assert decoded("evaluate") == ["2"]
    project.set("models.cohere.evaluate.beams", 2)
    assert decoded("evaluate") == ["30"]


def with_base(project):
    """As if the export had been trained from the live model."""
    (live,) = project.root.glob("data/releases/cohere/v1-*")
    shutil.copytree(live, project.root / "base", ignore=shutil.ignore_patterns("speechmill.json"))
    return project.set("models.cohere.pretrained", "base")


def test_the_base_decodes_each_clip_once_and_status_shows_before_and_after(project, capsys):
    with_base(project).run_stages("inventory", "evaluate")
    scores = read(project, "metrics/cohere.json")
    assert scores["base"]["before"] == {"wer": 1.0, "cer": 1.0}  # It writes nothing.
    assert scores["base"]["after"] == {"wer": scores["wer"], "cer": scores["cer"]}
    assert "Scoring the base model, base, on 4 utterances." in capsys.readouterr().err
    assert "WER went from 100.0% (base) to" in status(project)

    add_test_set(project, "extra")
    project.run_stages("inventory", "evaluate")
    assert "on 2 utterances." in capsys.readouterr().err
    again = read(project, "metrics/cohere.json")
    assert again["base"] == scores["base"]

    project.add_code("base/config.json", "").run_stages("inventory", "evaluate")
    assert "on 6 utterances." in capsys.readouterr().err

    project.set("models.cohere.evaluate.base", False).run_stages("inventory", "evaluate")
    assert not read(project, "metrics/cohere.json").get("base")


def test_a_base_that_lacks_a_language_or_cannot_transcribe_is_no_error(project, capsys):
    for file in with_base(project).root.glob("base/*token*.json"):
        file.write_text(file.read_text().replace("<|hi|>", "<|ta|>"))
    project.run_stages("inventory", "evaluate")
    base = read(project, "metrics/cohere.json")["base"]
    assert (base["lacks"], [*base["languages"]], base["utterances"]) == (["hi"], ["en"], 2)

    (project.root / "base/model.safetensors").write_bytes(b"no weights")
    project.run_stages("inventory", "evaluate")
    assert "Its base, base, could not transcribe" in capsys.readouterr().out


def test_the_card_counts_only_the_hours_that_batches_held(project):
    rows = pq.read_table(project.root / "data/corpus/kept").to_pylist()
    seconds = sorted(row["duration_s"] for row in rows if row["split"] == "train")
    project.set("models.cohere.batch.max_duration_s", longest := seconds[11] + 1e-6)
    project.set("publish.gate.require", "nothing").run_stages("inventory", "bucket", "publish")
    (release,) = project.root.glob("data/releases/cohere/v2-*")
    hours = read(project, release / "manifest.json")["lineage"]["hours"].values()
    trained = sum(s for s in seconds if s <= longest)
    assert 3600 * sum(row["train"] for row in hours) == pytest.approx(trained, abs=0.01)
    assert "more hours of the training split" in (release / "README.md").read_text()
