"""A `diffusion` model in stock ONNX Runtime."""

import runpy
import shutil

import numpy as np
import pytest
import soundfile
import torch

from speechmill.base.errors import UserError
from speechmill.conversion import voice
from speechmill.conversion.convert import convert_model
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.inference.speak import speak_to_file
from speechmill.modeling.opening import open_model
from speechmill.runtimes.converted import Converted
from speechmill.synthesis import Sampling
from tests.models.opened import export_in_process, open_recipe, use_speaking_case

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def converted(prepared, tmp_path_factory):
    """The export and its converted folder. It has attention, and no weight left at zero."""
    project = prepared.copy(tmp_path_factory.mktemp("voice") / "project")
    keys = {"model.attention": True, "model.frame_layers": 1, "model.pronunciations": {"x": "six"}}
    recipe, examples = open_recipe(
        use_speaking_case(project, "diffusion", "demo", **keys).prepare()
    )
    torch.manual_seed(0)
    model = recipe.build().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    stored, out = open_model(export_in_process(project, recipe, model)), project.root / "onnx"
    convert_model(stored, "onnx", out, [example.utterance for example in examples[::6]], 0.01)
    return stored, out


def test_it_passes_its_check_and_says_what_its_export_says(converted, tmp_path):
    stored, out = converted
    check = Converted.load(out).check
    assert check["clips"] == 4 + 2 and check["changed"] < 1e-3
    export, onnx = stored.speaker("cpu"), open_model(out).speaker()
    assert (onnx.speakers, onnx.sampling) == (export.speakers, export.sampling)
    sampling = Sampling(3, 1.0, speaker=export.speakers[-1], speed=0.8)
    before, after = (say(model, "एक दो", "hi", sampling, 5) for model in (export, onnx))
    assert np.linalg.norm(after - before) < 0.01 * np.linalg.norm(before)
    assert speak_to_file(str(out), "6", "en", tmp_path / "a.wav", Sampling(2)) > 0


def test_its_script_reads_words_as_the_front_end_does(converted):
    stored, out = converted
    script, front_end = runpy.run_path(out / "speak.py"), stored.speaker("cpu").front_end
    for text, language in (('Two, "x" one!', "en"), ("एक दो।", "hi")):
        assert script["spell"](text, language) == front_end.encode(text, language)
    with pytest.raises(ValueError, match='"66" is not in lexicon'):
        script["speak"]("66", "en")
    with pytest.raises(ValueError, match='Unknown speaker "nobody"'):
        script["speak"]("six", "en", "nobody")


def test_its_script_needs_neither_speechmill_nor_pytorch(converted, run, tmp_path):
    for name in ("speechmill", "torch"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    words = converted[1] / "speak.py", "said.wav", "six two", "en"
    run("python", *words, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert soundfile.read(tmp_path / "said.wav")[0].any()


def test_graphs_that_say_something_else_are_not_written(converted, tmp_path, monkeypatch):
    stored, good = converted

    def write_with_another_temperature(model, folder, out, scratch):
        shutil.copytree(good, out, dirs_exist_ok=True)
        about = Converted.load(out)
        about.settings["temperature"] *= 2
        return about

    monkeypatch.setattr(voice, "write_voice", write_with_another_temperature)
    with pytest.raises(
        UserError, match=r"on 14 texts: the spectrogram changed by .* raise --limit"
    ):
        convert_model(stored, "onnx", tmp_path / "onnx", None, 0.01)
    assert not [*tmp_path.iterdir()]
