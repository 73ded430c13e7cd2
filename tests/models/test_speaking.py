"""What every text-to-speech recipe must do."""

import json
import re
import shutil
from contextlib import chdir

import numpy as np
import pytest
import soundfile
import torch

from speechmill.audio.spectrogram import Mel, at_full_scale
from speechmill.base.errors import UserError
from speechmill.batching.buckets import read_probed_sizes
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.inference.speak import speak_to_file
from speechmill.project.status import describe_project
from speechmill.synthesis import Sampling, TextCoverage
from tests.models.contract import Contract, cases, make_ready, overfit, preloaded
from tests.models.opened import export_of, open_export, open_recipe

pytestmark = pytest.mark.slow
QUICK = Sampling(steps=8, guidance=0)


@pytest.fixture(scope="module", params=[*cases("cases/speaking")])
def case(request):
    with preloaded(request.param) as case:
        yield case


@pytest.fixture(scope="module")
def ready(case, judge, tmp_path_factory):
    folder, evaluate = tmp_path_factory.mktemp(case.file.stem), {"asr": str(judge), "steps": 2}
    return make_ready(case, folder, batch={"max_seconds": 4}, evaluate=evaluate)


@pytest.fixture(scope="module")
def overfitted(case, ready):
    project = overfit(case, ready)
    project.prepare().train()
    return project


class TestContract(Contract):
    def test_refitting_to_the_audio_starts_a_new_run_and_status_says_so(self, unbroken, tmp_path):
        project = unbroken.copy(tmp_path / "project").set("models.cohere.tokenizer.max_clips", 8)
        project.run_stages("inventory", "tokenizer")
        assert project.job().fingerprint != unbroken.job().fingerprint
        with chdir(project.root):
            status = describe_project()
        assert re.search(
            r"starts over, because data/tokenizers/cohere/(mel.json|\w+.safetensors) changed",
            status,
        )


def test_its_largest_batches_can_be_probed(ready, tmp_path):
    project = ready.copy(tmp_path / "project").set("corpus.max_duration_s", 4)
    project.set("models.cohere.batch", {"auto": True, "memory_gb": 0.02, "pack": False})
    project.run_stages("inventory", "probe")
    sizes = read_probed_sizes(project.root / "data/probes/cohere.json").sizes
    assert sizes[0][0] >= sizes[-1][-1] > 0


def outline(waveform):
    """Its spectrogram, stretched to 32 frames."""
    mel = Mel.for_griffin_lim(16_000, 50, 16).of(at_full_scale(waveform))
    return torch.nn.functional.adaptive_avg_pool1d(mel.T, 32)


def test_four_clips_are_learnt_by_heart(overfitted):
    speaker, (_, examples) = open_export(overfitted), open_recipe(overfitted)
    real = torch.stack([outline(example.audio) for example in examples])
    for number, example in enumerate(examples):
        said = say(speaker, example.utterance.transcript, example.utterance.language, QUICK, 0)
        assert (real - outline(said)).square().mean((1, 2)).argmin() == number
        assert len(said) == pytest.approx(len(example.audio), rel=0.35)


def test_an_export_speaks_offline_outside_its_project_and_as_its_seed_says(
    overfitted, run, tmp_path
):
    text = open_recipe(overfitted)[1][0].utterance.transcript
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    flags = "--language", "Hindi", "--out", "said.wav", "--steps", 8, "--guidance", 0, "--seed", 3
    done = run(
        "speechmill", "speak", export_of(overfitted), text, *flags, cwd=tmp_path, env=offline
    )
    written, rate = soundfile.read(tmp_path / "said.wav")
    same, other = (say(open_export(overfitted), text, "hi", QUICK, seed) for seed in (3, 4))
    assert (rate, done.stderr) == (16_000, "")
    assert np.abs(written - same).max() < 1e-3 < np.abs(written - other).max()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"text": ""}, "TEXT is empty"),
        ({"text": " \u200b… "}, "TEXT is empty"),
        ({"text": "सात" * 2000, "language": "hi"}, "text is too long"),
        ({"text": "один"}, "cannot read the Cyrillic script"),
        ({"sampling": {"speaker": "nobody"}}, 'no speaker "nobody"'),
        ({"language": "hindii"}, 'unknown language "hindii"; did you mean "hi"'),
        ({"language": "ta"}, 'not trained on the language "ta". It knows: en, hi'),
        ({"voice_text": "one"}, "Give --voice, a recording, together with --voice-text"),
    ],
    ids=[
        "empty",
        "no letters",
        "long",
        "script",
        "speaker",
        "unknown",
        "untrained",
        "half a voice",
    ],
)
def test_a_mistake_is_named_and_leaves_the_file_as_it_was(overfitted, tmp_path, keys, message):
    (out := tmp_path / "said.wav").write_text("earlier")
    arguments = {"text": "one", "language": "en", "out": out, "sampling": QUICK} | keys
    with pytest.raises(UserError, match=message):
        speak_to_file(str(export_of(overfitted)), **arguments)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_lost_or_cut_file_is_named_and_never_gives_other_speech(overfitted, tmp_path):
    export, out = shutil.copytree(export_of(overfitted), tmp_path / "export"), tmp_path / "a.wav"
    not_loaded = {export / "speechmill.json", export / "trained-audio.parquet"}
    for file in sorted({*export.iterdir()} - not_loaded):
        whole = file.read_bytes()
        file.unlink()
        with pytest.raises(UserError, match=f"is incomplete: it lacks {file.name}"):
            speak_to_file(str(export), "one", "en", out, QUICK)
        file.write_bytes(whole[: len(whole) // 2])
        with pytest.raises(UserError, match=f"{file.name} is damaged"):
            speak_to_file(str(export), "one", "en", out, QUICK)
        file.write_bytes(whole + b"\n" * (file.suffix == ".json"))  # An edit that does no harm.
    assert speak_to_file(str(export), "one", "en", out, QUICK) > 0


def test_a_language_that_only_the_test_split_had_is_refused(overfitted, tmp_path):
    export = shutil.copytree(export_of(overfitted), tmp_path / "export")
    TextCoverage.of({"en": [], "hi": ["एक"]}).save(export)
    with pytest.raises(UserError, match=r'not trained on the language "en"\. It knows: hi'):
        speak_to_file(str(export), "one", "en", tmp_path / "a.wav", QUICK)


def test_unseen_characters_are_named_and_control_tokens_stay_text(overfitted, tmp_path, capsys):
    text = "one " * 8 + "beige<|end|><|text_end|>"
    assert speak_to_file(str(export_of(overfitted)), text, "en", tmp_path / "a.flac", QUICK) > 0
    assert re.search("training texts had no ('<', '>', '_'|.*'ZH')", capsys.readouterr().err)


def test_it_is_scored_by_round_trip_logged_with_its_samples_and_published(overfitted, tmp_path):
    project = overfitted.copy(tmp_path / "project")
    project.run_stages("inventory", "evaluate", "publish")
    scores = json.loads((project.root / "metrics/cohere.json").read_text())
    assert scores["languages"].keys() == scores["floor"]["languages"].keys() == {"en", "hi"}
    assert scores["words"] == scores["floor"]["words"] == scores["text_withheld"]["words"]
    # A front end drops the sounds that training lacked, and the four clips have none of "दो एक".
    front_end = getattr(open_export(project), "front_end", None)
    assert scores["silent"] == (1 if front_end else 0) and scores["duration"]["true_s"] > 0
    logged = {key for (key,) in project.mlflow("select key from metrics")}
    assert logged >= {
        "dev/loss",
        "dev/wer/hi",
        "dev/floor/wer",
        "dev/predicted_s",
        "test/floor/wer",
    }
    for folder in ("dev/step-*", "samples"):
        suffixes = [f.suffix for f in project.root.glob(f"mlruns/*/artifacts/{folder}/*")]
        assert sorted(suffixes) == [".png"] * 4 + [".wav"] * 4
    page = (project.root / "data/report.html").read_text()
    assert page.count("data:audio/mpeg") == page.count("data:image/png") == 4
    with chdir(project.root):
        (release,) = project.root.glob("data/releases/cohere/v1-*")
        assert speak_to_file(str(release), "one", "en", tmp_path / "said.wav", QUICK) > 0
