"""The recipe against stock transformers, with the released `openai/whisper-tiny`."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoProcessor, WhisperForConditionalGeneration

import speechmill
from speechmill.audio.reader import read_file
from speechmill.base.errors import UserError
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from speechmill.training.model import build_model
from tests.models.opened import open_recipe, use_case

TINY, CPU = "openai/whisper-tiny", torch.device("cpu")


def entry(**keys):
    return resolve_entry({"recipe": "whisper", **keys}, None, "models.whisper")


@pytest.fixture(scope="module")
def stock(real_data):
    """Like the real data, the hub is needed only where that is set up."""
    return WhisperForConditionalGeneration.from_pretrained(TINY), AutoProcessor.from_pretrained(
        TINY
    )


@pytest.mark.slow
def test_the_released_model_is_transcribed_by_name_as_stock_transformers_does(stock, real_data):
    model, processor = stock
    with (real_data / "librispeech/transcripts.tsv").open() as file:
        rows = [*csv.DictReader(file, delimiter="\t")][3::16]
    paths = [real_data / "librispeech" / row["path"] for row in rows]
    clips = [read_file(path, 16_000) for path in paths]
    inputs = processor(clips, sampling_rate=16_000, return_tensors="pt")
    expected = processor.decode(model.generate(**inputs, language="en"), skip_special_tokens=True)
    ours = speechmill.load(TINY)
    assert ours.transcribe(paths, "en") == [*map(str.strip, expected)]
    with pytest.raises(UserError, match=r'not trained on the language "or"\. It knows: .* fil, '):
        ours.transcribe(paths, "Odia")


@pytest.mark.slow
def test_odia_is_added_to_the_released_model_in_a_short_window(
    stock, prepared, real_data, tmp_path
):
    before, old = stock[0], stock[1].tokenizer
    texts = {"or": (real_data / "text/common-voice/or.txt").read_text("utf-8").splitlines()}
    settings, folder = entry(model={"window": 1.5}), tmp_path / "tokenizer"
    folder.mkdir()
    assert recipe_class("whisper").write_tokenizer(settings, texts, folder).max_duration_s == 2
    recipe = load_recipe(settings, folder)
    model, new = recipe.build(), AutoProcessor.from_pretrained(folder).tokenizer

    assert old.get_vocab().items() < new.get_vocab().items()
    assert new.tokenize(" Straße, naïve 你好") == old.tokenize(" Straße, naïve 你好")
    assert sum(len(new.tokenize(t)) for t in texts["or"]) < sum(map(len, texts["or"])) * 0.8
    for name, weight in before.state_dict().items():
        ours = model.asr.state_dict()[name]
        assert ours[: len(weight)].equal(weight[: len(ours)]), name
    rows, languages = model.asr.proj_out.weight, [*before.generation_config.lang_to_id.values()]
    assert len(rows) == len(new) and rows.requires_grad
    assert rows[new.convert_tokens_to_ids("<|or|>")].allclose(rows[languages].mean(0), atol=0.005)

    sentence, example = "ଏକ ଦୁଇ ତିନି", open_recipe(prepared)[1][0]
    odia = replace(example.utterance, language="or", transcript=sentence)
    tensors = recipe.collate([replace(example, utterance=odia)], np.random.default_rng()).tensors
    assert (tensors["labels"] >= len(old)).sum() > 3
    optimizer = torch.optim.Adam([rows], 0.01, fused=True)
    model.requires_grad_(False).asr.proj_out.requires_grad_(True)
    while (loss := model(**tensors)["text"]) > 0.5:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.state[rows]["step"] < 40
    recipe.export(model, tmp_path / "export")

    processor = AutoProcessor.from_pretrained(tmp_path / "export")
    inputs = processor(example.audio, sampling_rate=16_000, return_tensors="pt")
    assert inputs["input_features"].shape == (1, 80, 200)
    after = WhisperForConditionalGeneration.from_pretrained(tmp_path / "export")
    tokens = after.generate(**inputs, language="<|or|>")
    assert processor.decode(tokens, skip_special_tokens=True) == [f" {sentence}"]
    assert recipe.load(tmp_path / "export", CPU).transcribe([example.audio], ["or"]) == [sentence]


@pytest.mark.slow
def test_a_vocabulary_that_gains_no_token_is_kept(stock, tmp_path):
    recipe_class("whisper").write_tokenizer(entry(), {"en": ["one two three"]}, tmp_path)

    def is_trained(**keys):
        return build_model(load_recipe(entry(**keys), tmp_path)).asr.proj_out.weight.requires_grad

    assert not is_trained() and not is_trained(train={"lora": {"rank": 2}})
    assert is_trained(model={"keep_vocabulary": False})


def test_features_and_loss_are_the_stock_models(project):
    recipe, examples = open_recipe(use_case(project, "whisper", **{"model.window": 3}))
    full = replace(examples[1], audio=np.resize(examples[1].audio, 47_990))
    examples, model = [examples[0], examples[-1], full], recipe.build().eval()
    processor = AutoProcessor.from_pretrained(project.root / "data/tokenizers/cohere")
    expected = 0.0
    for example in examples:
        mel = processor(example.audio, sampling_rate=16_000, return_tensors="pt")["input_features"]
        ours = recipe.collate([example], np.random.default_rng()).tensors["mel"]
        torch.testing.assert_close(ours.transpose(1, 2), mel)
        language, text = example.utterance.language, example.utterance.transcript
        prompt = f"<|startoftranscript|><|{language}|><|transcribe|><|notimestamps|>"
        ids = processor.tokenizer.encode(f"{prompt} {text}<|endoftext|>", add_special_tokens=False)
        inputs, labels = torch.tensor([ids[:-1]]), torch.tensor([[-100] * 3 + ids[4:]])
        loss = model.asr(mel, decoder_input_ids=inputs, labels=labels).loss
        expected += loss.item() * len(ids[4:])
    loss = model(**recipe.collate(examples, np.random.default_rng()).tensors)["text"]
    assert loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("window", "seconds"), [("longest", 2), (1, 1), (None, 30), ("batch", 30)])
def test_the_window_is_as_asked_and_longer_clips_are_left_out(project, window, seconds):
    recipe, examples = open_recipe(use_case(project, "whisper", **{"model.window": window}))
    assert recipe.build().asr.model.encoder.embed_positions.weight.shape[0] == 50 * seconds
    longer = sum(example.utterance.duration_s > seconds for example in examples)
    left_out = json.loads((project.root / "data/buckets/cohere/report.json").read_text())[
        "left_out"
    ]
    assert left_out.get("max_duration_s", {"count": 0})["count"] == longer
    assert bool(longer) == (window == 1)


def test_a_batchs_window_fits_its_clips_and_dev_is_decoded_at_the_whole_one(project):
    keys = {"model.window": "batch", "model.full_window_share": 0.25}
    recipe, examples = open_recipe(use_case(project, "whisper", **keys))
    batches = [recipe.collate(examples[:2], np.random.default_rng(n)).tensors for n in range(60)]
    short = [tensors for tensors in batches if tensors["mel"].shape[1] < 3000]
    whole = next(tensors for tensors in batches if tensors["mel"].shape[1] == 3000)
    spare = {tensors["mel"].shape[1] - int(tensors["frames"].max()) for tensors in short}
    assert 35 <= len(short) <= 55 and len(spare) > 10 and 20 <= min(spare) <= max(spare) <= 150

    model, size, heard = recipe.build().eval(), short[0]["mel"].shape[1], []
    encoder = model.asr.model.encoder
    encoder.conv1.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    recipe.predict(model, short[0])
    assert heard[0].equal(whole["mel"].transpose(1, 2))

    loss = model(**short[0])["text"].item()
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[: size // 2]
    )
    model.asr.config.max_source_positions = size // 2
    logits = model.asr(short[0]["mel"].transpose(1, 2), decoder_input_ids=short[0]["inputs"]).logits
    expected = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1)[short[0]["positions"]], short[0]["labels"], reduction="sum"
    )
    assert loss == pytest.approx(expected.item(), rel=1e-5)

    auto = recipe.settings.model_copy(update={"batch": entry(batch="auto").batch})
    with pytest.raises(UserError, match="auto cannot measure a window that changes"):
        load_recipe(auto, project.root / "data/tokenizers/cohere").build()


def test_a_window_that_cannot_be_is_refused(tmp_path):
    with pytest.raises(UserError, match=r'window: should be a number of seconds or "longest"'):
        entry(model={"window": "long"})
    settings = entry(model={"window": 31}, pretrained=None)
    with pytest.raises(UserError, match="hears at most 30 s, not 31"):
        recipe_class("whisper").write_tokenizer(settings, {"en": ["one"]}, tmp_path)


def test_an_english_only_model_keeps_its_short_prompt_and_takes_no_other_language(
    project, tmp_path
):
    recipe, examples = open_recipe(use_case(project, "whisper"))
    model, folder = recipe.build(), tmp_path / "english"
    del model.asr.generation_config.lang_to_id, model.asr.generation_config.task_to_id
    recipe.export(model, folder)
    settings = entry(pretrained=str(folder))
    with pytest.raises(UserError, match="knows only English, and the corpus has hi"):
        recipe.write_tokenizer(settings, {"en": ["one"], "hi": ["एक"]}, tmp_path)
    assert recipe.write_tokenizer(settings, {"en": ["one"]}, tmp_path).extra_tokens == 2
    english = load_recipe(settings, tmp_path)
    tensors = english.collate(examples[-1:], np.random.default_rng()).tensors
    said = AutoProcessor.from_pretrained(tmp_path).tokenizer.decode(tensors["inputs"][0])
    assert said == f"<|startoftranscript|><|notimestamps|> {examples[-1].utterance.transcript}"
    assert english.build()(**tensors)["text"].isfinite()


def test_a_model_of_another_recipe_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_asr"}')
    with pytest.raises(UserError, match='is not a "whisper" model'):
        recipe_class("whisper").write_tokenizer(entry(pretrained=str(tmp_path)), {}, tmp_path)


def test_the_full_preset_is_large_v3_in_batches_of_256(tmp_path):
    assert entry().pretrained == TINY
    full = entry(preset="full")
    assert (full.pretrained, full.model["window"]) == ("openai/whisper-large-v3", None)
    assert full.model["join_share"] and full.model["timestamp_share"] and full.train.base_share
    assert full.batch.size * full.train.micro_batches == 256 and full.train.processes == 8
    blank = full.model_copy(update={"pretrained": None})
    recipe_class("whisper").write_tokenizer(blank, {"en": ["one"]}, tmp_path)
    with torch.device("meta"):
        asr = load_recipe(blank, tmp_path).build().asr
        asr.resize_token_embeddings(51_866, mean_resizing=False)
    assert asr.num_parameters() == pytest.approx(1.55e9, rel=0.01)
