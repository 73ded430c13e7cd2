"""Every `full` preset, at its released size and on 8 ranks, with the hub out of reach."""

import json
import re
import sys
from contextlib import chdir

import pytest

from benchmarks.train_project import open_corpus, write_corpus
from speechmill.params.entry import resolve_entry
from speechmill.training.meter import GPUS
from speechmill.training.rehearsal.measure import measure
from speechmill.training.rehearsal.report import describe_run, format_report

# From the model cards, with the rows of the tokens that the preset adds.
PARAMETERS = {
    "cohere": 2.07e9,
    "qwen": 2.05e9,
    "whisper": 1.55e9,
    "ctc": 0.315e9,
    "parakeet": 1.15e9,
    "diffusion": 0.41e9,
    "omnivoice": 0.62e9,
}
RECIPES = [
    pytest.param(name, marks=pytest.mark.omnivoice if name == "omnivoice" else pytest.mark.cluster)
    for name in PARAMETERS
]


@pytest.fixture(scope="module")
def long_clips(tmp_path_factory):
    """Of 7 s on average and up to 30 s, in 12 languages."""
    with chdir(tmp_path_factory.mktemp("corpus")):
        write_corpus(500, dev=8)
        return open_corpus()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_full_preset_suits_100_hours_and_150_000(recipe, long_clips, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    judge = {"evaluate": {"asr": "owner/judge"}} if recipe in ("diffusion", "omnivoice") else {}
    settings = resolve_entry({"recipe": recipe, "preset": "full", **judge}, None, "entry")
    measured = measure(settings, long_clips, tmp_path, GPUS["H200"], hours=1000)
    for hours in (100, 1000, 150_000):
        report = describe_run(measured, mfu=0.3, hours=hours)
        print(format_report(report))
        assert (report["ranks"], report["warnings"]) == (8, [])
        assert report["corpus_hours"] == pytest.approx(hours, rel=0.01)
        assert report["checkpoints"] > 1 and report["checkpoint_minutes"] < 30
        assert report["evaluations"] > 1
        assert 0 < report["warmup_steps"] <= report["steps"] / 5
        assert report["epochs"] >= 0.9
    assert report["parameters"] == pytest.approx(PARAMETERS[recipe], rel=0.02)
    # Weights, gradients and at least one moment, in fp32.
    assert 12 * report["trained_parameters"] / 1e9 < report["memory_gb"] < 0.85 * 141
    assert report["loader_gb"] < 10


@pytest.mark.cluster
def test_parakeets_small_preset_trains_and_saves_little_of_the_model(long_clips, tmp_path):
    settings = resolve_entry({"recipe": "parakeet", "preset": "small"}, None, "entry")
    measured = measure(settings, long_clips, tmp_path, GPUS["H200"], as_gpu=False)
    assert measured.parameters == pytest.approx(0.64e9, rel=0.02)  # 627M, and the adapters.
    assert measured.trained_parameters < 30e6 and measured.checkpoint_bytes < 0.36e9
    assert measured.peak_bytes < 6e9


@pytest.mark.cluster
def test_a_new_project_switched_to_full_is_rehearsed_offline_in_8_gb(run, tmp_path):
    root = tmp_path / "project"
    run("speechmill", "init", root)
    params = root / "params.yaml"
    params.write_text(params.read_text().replace("preset: tiny", "preset: full"))
    timed = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(f'used {used.ru_utime + used.ru_stime} s, {used.ru_maxrss} KB', file=sys.stderr)"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    command = ("speechmill", "rehearse", "cohere", "--json")
    done = run(sys.executable, "-c", timed, *command, cwd=root / "stages", env=offline)
    print(done.stderr, done.stdout)
    report = json.loads(done.stdout)
    assert report["parameters"] == pytest.approx(PARAMETERS["cohere"], rel=0.02)
    assert (report["ranks"], report["epochs"]) == (8, 2) and 40 < report["memory_gb"] < 141
    assert "too few to learn" in report["warnings"][0]  # The demo has minutes of speech.
    seconds, kilobytes = map(float, re.findall(r"used (.*) s, (.*) KB", done.stderr)[0])
    assert seconds < 120 and kilobytes < 8e6
    assert not run("git", "status", "--porcelain", "--", ":!params.yaml", cwd=root).stdout
