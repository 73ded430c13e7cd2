"""What `convert` will not do, and how it judges a converted model."""

import json
import re
import sys

import numpy as np
import pytest

from speechmill.base.errors import UserError
from speechmill.conversion.check import Clips, Decoded, compare_decodings, describe_check, failure
from speechmill.conversion.forms import check_entry
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import open_model
from speechmill.params.entry import resolve_entry
from speechmill.runtimes.converted import Converted

HAVE = "These convert: whisper to ct2, ctc to onnx, parakeet to onnx, diffusion to onnx."
TEXT = "abcdefghij"


def export(folder, recipe, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    ExportInfo(recipe, "", "", 0, ["en"]).save(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "config", "to", "message"),
    [
        ("cohere", {}, "onnx", f"the cohere recipe has no converter to onnx. {HAVE}"),
        ("diffusion", {}, "onnx-int8", "a voice has no int8 form"),
        ("diffusion", {"options": {}}, "onnx", "was trained without model.aligned"),
        ("whisper", {}, "onnx", HAVE),
        ("ctc", {}, "ct2", HAVE),
        ("whisper", {"max_source_positions": 600}, "ct2", "has a model.window of 12 s"),
    ],
)
def test_a_model_that_cannot_convert_is_refused_with_the_reason(
    command, tmp_path, recipe, config, to, message
):
    model = export(tmp_path / "model", recipe, **config)
    with pytest.raises(UserError, match=re.escape(message)):
        command("convert", model, "--to", to, "--out", tmp_path / "out")
    assert [*tmp_path.iterdir()] == [model]


@pytest.mark.parametrize(("to", "message"), [("ct2", "needs --check"), ("onnx", "is for Whisper")])
def test_a_short_window_needs_whisper_and_the_users_own_speech(command, tmp_path, to, message):
    model = export(tmp_path / "model", "whisper")
    with pytest.raises(UserError, match=message):
        command("convert", model, "--to", to, "--short-window", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("recipe", "to", "package"), [("whisper", "ct2", "ctranslate2"), ("ctc", "onnx", "onnxruntime")]
)
def test_a_missing_runtime_names_its_extra(command, tmp_path, monkeypatch, recipe, to, package):
    monkeypatch.setitem(sys.modules, package, None)
    model, install = export(tmp_path / "model", recipe), re.escape(f'install ".[{to}]"')
    with pytest.raises(UserError, match=install):
        command("convert", model, "--to", to, "--int8", "--out", tmp_path / "out")
    Converted(f"{to}-int8", recipe, package, 30, None).save(model)
    with pytest.raises(UserError, match=install):
        open_model(model, recipe).network()
    with pytest.raises(UserError, match="is converted already"):
        command("convert", model, "--to", to, "--out", tmp_path / "out")


def test_nothing_of_the_users_is_replaced(command, tmp_path):
    model = export(tmp_path / "model", "whisper")
    for out in (model, model / "config.json"):
        with pytest.raises(UserError, match="is in the way"):
            command("convert", model, "--to", "ct2", "--out", out)
    assert (model / "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"recipe": "qwen", "convert": "onnx"}, HAVE),
        ({"recipe": "whisper", "convert": ["ct2"], "model": {"window": 10}}, "window is 10"),
        ({"recipe": "whisper", "convert": ["ct2"], "model": {"window": "longest"}}, "is longest"),
        ({"recipe": "whisper", "convert": ["gguf"]}, "ct2-int8"),
        ({"recipe": "ctc", "convert": {"forms": ["onnx"], "limit": 2}}, "write 2% as 0.02"),
    ],
)
def test_an_entry_is_refused_before_it_trains(entry, message):
    with pytest.raises(UserError, match=re.escape(message)):
        check_entry(resolve_entry(entry, None, "models.m"), "models.m.convert")


def check(form, before, after):
    """Each clip says `TEXT`. The last two are the shortest and the longest, with no reference."""
    clips = Clips([np.zeros(1)] * len(before), ["en"] * len(before), [TEXT] * (len(before) - 2))
    found = compare_decodings(clips, Decoded(before, 1.0), Decoded(after, 2.0), form)
    return found | {"bytes": [4e6, 1e6], "limit": 0.01, "synthetic": False}


@pytest.mark.parametrize(
    ("form", "after", "problem"),
    [
        ("ct2", [TEXT] * 99 + ["x" * 9 + "j"], None),
        ("ct2", ["x" * 10] * 2 + [TEXT] * 98, "2.0% of the characters changed"),
        ("ct2", [TEXT] * 98 + [""] * 2, "2.0% of the characters changed"),
        ("ct2", [TEXT.title()] * 100, "10.0% of the characters changed"),
        ("ct2-int8", [TEXT.title()] * 100, None),
        ("ct2-int8", ["x" * 10] + [TEXT] * 99, None),
        ("ct2-int8", [TEXT[1:]] * 49 + [TEXT] * 51, "the CER rose from 0.0% to 5.0%"),
        ("ct2-int8", [""] * 100, "100.0% of the characters changed"),
    ],
)
def test_float_must_write_the_same_and_int8_no_worse(form, after, problem):
    found = failure(check(form, [TEXT] * 100, after), form, 0.01)
    assert found is None if problem is None else problem in found


def test_a_check_that_proves_little_says_so():
    def told(form, before, after):
        return "\n".join(describe_check(check(form, before, after), form, "faster-whisper"))

    assert "wrote nothing" in told("ct2", [""] * 9, [""] * 9)
    assert "With so few clips" in told("ct2-int8", [TEXT] * 9, [""] + [TEXT] * 8)
    assert "of your own" not in told("ct2-int8", [TEXT] * 9, [TEXT] * 9)
    assert failure(check("ct2", [""] * 9, [TEXT] * 9), "ct2", 0.01)
