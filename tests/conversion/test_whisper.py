"""A Whisper that was taught Odia, with added tokens, in `pipeline` and in faster-whisper."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from transformers import AutoProcessor, pipeline

import speechmill
from speechmill.audio.reader import AudioReader
from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.conversion.check import demo_utterances
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.opening import open_model
from speechmill.modeling.recogniser import Recogniser
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from tests.conversion.scripts import call_of, card_call
from tests.conversion.whispers import TINY, shrunken

pytestmark = pytest.mark.slow
TEXTS = ["ଏକ ଦୁଇ , ତିନି", "ସାତ ଆଠ"]


@pytest.fixture(scope="module", params=["shrunken", pytest.param(TINY, marks=pytest.mark.cluster)])
def taught(request, real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    pretrained = TINY if request.param == TINY else shrunken(folder / "pretrained")
    entry = {"recipe": "whisper", "pretrained": pretrained, "tokenizer": {"new_tokens": 300}}
    settings = resolve_entry(entry | {"model": {"window": None}}, None, "models.whisper")
    texts = {"or": (real_data / "text/common-voice/or.txt").read_text("utf-8").splitlines()}
    (folder / "tokenizer").mkdir()
    recipe_class("whisper").write_tokenizer(settings, texts, folder / "tokenizer")
    (folder / "tokenizer/report.json").write_text('{"languages": {"or": {}}}')
    recipe = load_recipe(settings, folder / "tokenizer")
    with demo_utterances(["or"]) as utterances:
        examples = [
            Example(replace(utterance, transcript=text), AudioReader(16_000).read(*utterance.clip))
            for utterance, text in zip(utterances, TEXTS, strict=False)
        ]
    tensors = recipe.collate(examples, np.random.default_rng()).tensors
    asr = teach(model := recipe.build().eval(), tensors, [30])
    recipe.export(SimpleNamespace(asr=asr), folder / "export")
    # As the first release's recipe wrote it.
    asr.save_pretrained(folder / "old")
    AutoProcessor.from_pretrained(folder / "tokenizer").save_pretrained(folder / "old")
    if request.param != TINY:
        short = {math.ceil(len(example.audio) / 16_000 + 0.5) for example in examples}
        teach(model, tensors, [30, *short])
        recipe.export(SimpleNamespace(asr=asr), folder / "any-window")
        ExportInfo("whisper", "", "", 0, ["or"]).save(folder / "any-window")
    for name in ("export", "old"):
        ExportInfo("whisper", "", "", 0, ["or"]).save(folder / name)
    for at, example in enumerate(examples):
        soundfile.write(folder / f"{at}.wav", example.audio, 16_000, "FLOAT")
    rows = "".join(f"{at}.wav\t{text}\tor\n" for at, text in enumerate(TEXTS))
    (folder / "clips.tsv").write_text(f"path\ttranscript\tlanguage\n{rows}")
    return SimpleNamespace(folder=folder, clips=[example.audio for example in examples])


def teach(model, tensors, windows_s):
    asr = model.asr.requires_grad_(False)
    decoder = asr.model.decoder
    windows = [model.encode(tensors["mel"][:, : 100 * s], tensors["frames"]) for s in windows_s]
    is_small = asr.config.d_model == 32
    weights = [*decoder.parameters()] if is_small else [decoder.embed_tokens.weight]
    optimizer = torch.optim.Adam([w.requires_grad_() for w in weights], 0.02, fused=True)
    for _ in range(300):
        loss = 0
        for heard in windows:
            hidden = decoder(tensors["inputs"], encoder_hidden_states=heard, use_cache=False)[0]
            logits = asr.proj_out(hidden.flatten(0, 1)[tensors["positions"]])
            loss += torch.nn.functional.cross_entropy(logits, tensors["labels"], reduction="sum")
        if loss < 0.3:
            return asr
        loss.backward()
        if is_small:  # Or rounding decides whether it stalls, which differs between CPUs.
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError(f"The loss stays at {loss}.")


def test_the_bare_pipeline_and_the_cards_call_write_the_added_tokens(taught):
    export = taught.folder / "export"
    asr = pipeline("automatic-speech-recognition", str(export))
    found = asr(taught.clips[0], generate_kwargs={"language": "<|or|>"})["text"]
    assert found == asr(taught.clips[0])["text"] == f" {TEXTS[0]}"
    tokens, end = asr.tokenizer.get_vocab(), asr.tokenizer.eos_token_id
    ids = asr.tokenizer.encode(found, add_special_tokens=False)
    assert 50_257 <= max(ids) < end < tokens["<|or|>"] < tokens["<|translate|>"]
    assert tokens["<|0.00|>"] == asr.tokenizer.all_special_ids[-1] + 1 == len(tokens) - 1501

    long = np.concatenate([np.pad(clip, (0, 17 * 16_000 - len(clip))) for clip in taught.clips])
    (ours,) = Recogniser(open_model(export).network(), keeps_silence=True).transcribe(
        [long], ["or"]
    )
    assert card_call(export)(long, "or") == ours.text != ""
    assert card_call(taught.folder / "old")(taught.clips[0], "or") == TEXTS[0]


def test_faster_whisper_writes_the_same_from_an_export_of_the_first_release(taught, command):
    folder, out = taught.folder, taught.folder / "ct2"
    check = ("--check", folder / "clips.tsv")
    output = command("convert", folder / "old", "--to", "ct2", "--out", out, *check)
    assert "on 2 clips: 0.00% of the characters changed" in output and '"su" for or' in output
    stock = call_of(out / "transcribe.py")
    assert [stock(clip, "or") for clip in taught.clips] == TEXTS
    assert stock(taught.clips[0], None) == TEXTS[0]

    model = speechmill.load(out)
    assert model.transcribe(taught.clips) == TEXTS
    with pytest.raises(UserError, match='not trained on the language "su"'):
        model.transcribe(taught.clips[0], "su")
    clips = open_model(out).network().encode(taught.clips)
    right, wrong = clips.likelihoods([TEXTS[0], "hello there"], ["or", "or"], timed=True)
    assert right.confidence > 0.7 > 0.1 > wrong.confidence
    times = [time for word in right.words for time in (word.start_s, word.end_s)]
    assert len(times) == 8 and times == sorted(times) and times[-1] < len(taught.clips[0]) / 15_000
    assert clips.likelihoods(["", "a " * 500], ["or", "hi"])[1].confidence == 0


@pytest.mark.parametrize("taught", ["shrunken"], indirect=True)
def test_a_short_window_is_checked_and_depends_on_each_clip_alone(taught, command):
    folder, out = taught.folder, taught.folder / "short"
    options = ("--to", "ct2", "--out", out, "--short-window", "--check", folder / "clips.tsv")
    with pytest.raises(UserError, match="fails its check with a short window"):
        command("convert", folder / "export", *options)  # It has only heard the whole window.
    assert not out.exists()
    output = command("convert", folder / "any-window", *options)
    assert "Speechmill runs it with a short window: CER 0.00%" in output
    assert call_of(out / "transcribe.py")(taught.clips[0], "or") == TEXTS[0]

    model = open_model(out).network()
    clips = [np.resize(taught.clips[0], int(s * 16_000)) for s in (2.2, 0.3, 30, 1.7, 2.6)]
    encoded, languages = model.encode(clips), ["or"] * len(clips)
    seconds = {at: states.shape[1] / 50 for places, states in encoded.parts for at in places}
    assert [seconds[at] for at in range(len(clips))] == [3, 1, 30, 3, 4]
    alone = [model.encode([clip]) for clip in clips]
    assert encoded.transcribe(languages) == [one.transcribe(["or"])[0] for one in alone]
    together = encoded.likelihoods([TEXTS[0]] * len(clips), languages, timed=True)
    for found, one, clip in zip(together, alone, clips, strict=True):
        (expected,) = one.likelihoods([TEXTS[0]], ["or"])
        assert found.confidence == pytest.approx(expected.confidence, rel=1e-3)
        assert found.words[-1].end_s <= len(clip) / 16_000 + 0.05
