"""The recipe against stock transformers."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoProcessor,
    Qwen2Tokenizer,
    Qwen3ASRConfig,
    Qwen3ASRFeatureExtractor,
    Qwen3ASRForConditionalGeneration,
    Qwen3ASRProcessor,
    WhisperFeatureExtractor,
)

from speechmill.base.errors import UserError
from speechmill.modeling.pretrained import fetch_pretrained
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from speechmill.text.tokenizers import Measure
from tests.models.opened import open_recipe, use_case

CPU, TOKENIZER = torch.device("cpu"), "data/tokenizers/cohere"
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
AUDIO_TOKENS = {
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
    "audio_token": "<|audio_pad|>",
}
AUDIO = {
    "num_mel_bins": 24,
    "d_model": 16,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "downsample_hidden_size": 4,
    "output_dim": 24,
}
TEXT = {
    "vocab_size": 300,  # As in the release, some rows have no token.
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "intermediate_size": 16,
    "tie_word_embeddings": True,
}


def save_hf_layout(folder):
    """A small English model, as stock transformers saves one."""
    blank = Qwen2Tokenizer(eos_token=CONTROLS[2], extra_special_tokens=CONTROLS, **AUDIO_TOKENS)
    tokenizer = blank.train_new_from_iterator(["zero one two three four five six language"], 290)
    tokenizer.add_tokens(["<asr_text>"])
    Qwen3ASRProcessor(Qwen3ASRFeatureExtractor(24), tokenizer).save_pretrained(folder)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}
    config = Qwen3ASRConfig(
        audio_config=dict(AUDIO), text_config=TEXT | rope, audio_token_id=tokenizer.audio_token_id
    )
    torch.manual_seed(0)
    model = Qwen3ASRForConditionalGeneration(config)
    for parameter in model.parameters():  # Large enough for the audio and positions to matter.
        torch.nn.init.normal_(parameter, std=0.4)
    model.bfloat16().save_pretrained(folder)


def save_original_layout(source, folder):
    """The same model with the files, keys and names of `Qwen/Qwen3-ASR-1.7B`."""
    folder.mkdir()
    tokenizer = Qwen2Tokenizer.from_pretrained(source)
    tokenizer.backend_tokenizer.model.save(str(folder))  # vocab.json and merges.txt
    WhisperFeatureExtractor(24).save_pretrained(folder)
    stale = {"_name_or_path": "", "max_length": 20, "torchscript": False, "dtype": None}
    axes = {"rope_type": "default", "type": "default", "mrope_section": [2, 1, 1]}
    thinker = {
        "audio_config": AUDIO | stale | {"model_type": "qwen3_asr_audio_encoder", "n_window": 50},
        "text_config": TEXT | stale | {"rope_theta": 1_000_000, "rope_scaling": axes},
        "audio_token_id": tokenizer.audio_token_id,
    }
    added = {number: vars_of(token) for number, token in tokenizer.added_tokens_decoder.items()}
    files = {
        "config": {"model_type": "qwen3_asr", "thinker_config": thinker},
        "tokenizer_config": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": added,
            "eos_token": "<|im_end|>",
            "extra_special_tokens": AUDIO_TOKENS,
            **AUDIO_TOKENS,
        },
        "generation_config": {"do_sample": False, "temperature": 1e-6},
        "chat_template": {"chat_template": "{{ messages | length }}"},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    weights = {
        name.replace("model.", "thinker.", 1)
        .replace("language_model", "model")
        .replace("multi_modal_projector.linear_", "audio_tower.proj"): weight
        for name, weight in load_file(source / "model.safetensors").items()
    }
    weights["thinker.lm_head.weight"] = weights["thinker.model.embed_tokens.weight"].clone()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def vars_of(token):
    return {key: getattr(token, key) for key in ("content", "special", "normalized")}


@pytest.fixture
def released(tmp_path):
    save_hf_layout(tmp_path / "hf")
    save_original_layout(tmp_path / "hf", tmp_path / "original")
    return tmp_path


def short_and_long(examples):
    """1 s of Hindi and 10 s of English, which is more than one of the encoder's windows."""
    pairs = ((examples[0], 16_000), (examples[-1], 160_000))
    return [replace(example, audio=np.resize(example.audio, size)) for example, size in pairs]


def tag_transcripts(project):
    table = pq.read_table(project.root / "demo/small.parquet")
    tagged = [f"language X<asr_text>{text}" for text in table["transcript"].to_pylist()]
    column = table.column_names.index("transcript")
    table = table.set_column(column, "transcript", pa.array(tagged))
    pq.write_table(table, project.root / "demo/small.parquet")


@pytest.mark.parametrize(
    ("mode", "tags"),
    [
        ("name", ("Hindi", "English")),
        ("code", ("hi", "en")),
        ("none", ("None", "None")),
        ("transcript", ("X", "X")),
    ],
)
def test_of_a_short_and_a_long_clip_only_target_and_end_carry_labels(project, mode, tags):
    if mode == "transcript":
        tag_transcripts(project)
    keys = {"model.language_tag": mode, "model.system_prompt": "Be <|im_end|> brief."}
    recipe, examples = open_recipe(use_case(project, "qwen", **keys))
    pair = short_and_long(examples)
    tensors = recipe.collate(pair, np.random.default_rng()).tensors
    tokenizer = AutoProcessor.from_pretrained(project.root / TOKENIZER).tokenizer
    measure, width = Measure.load(project.root / TOKENIZER), tensors["inputs"].shape[1]

    for row, (example, tag, heard) in enumerate(zip(pair, tags, (13, 130), strict=True)):
        prefix = (
            "<|im_start|>system\nBe <|im_end|> brief.<|im_end|>\n<|im_start|>user\n<|audio_start|>"
            f"{'<|audio_pad|>' * heard}<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
        )
        target = f"language {tag}<asr_text>{example.utterance.transcript.split('>')[-1]}"
        in_row = tensors["positions"] // width == row
        first, *_, last = (tensors["positions"][in_row] % width).tolist()
        inputs, labels = tensors["inputs"][row].tolist(), tensors["labels"][in_row].tolist()
        assert tokenizer.decode(inputs[: first + 1]) == prefix
        assert tokenizer.decode(labels) == f"{target}<|im_end|>"
        assert inputs[first + 1 : last + 1] == labels[:-1]
        assert inputs.count(tokenizer.eos_token_id) == 2
        assert labels.count(tokenizer.convert_tokens_to_ids("<asr_text>")) == 1
        planned = len(tokenizer.encode(example.utterance.transcript)) + measure.extra_tokens + heard
        assert last + 1 == planned


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["hf", "original"])
def test_either_layout_gives_the_stock_models_loss_and_exports_for_it(project, released, layout):
    keys = {"pretrained": str(released / layout), "tokenizer.new_tokens": 0}
    recipe, examples = open_recipe(use_case(project, "qwen", **keys, **{"model.system_prompt": ""}))
    model, pair = recipe.build().eval(), short_and_long(examples)
    pair.append(replace(pair[1], audio=pair[1].audio[:21_930]))
    recipe.export(model, released / "export")
    stock, exported = (
        Qwen3ASRForConditionalGeneration.from_pretrained(released / name, dtype=torch.float32)
        for name in ("hf", "export")
    )
    torch.testing.assert_close(exported.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert exported.config.text_config.rope_parameters == stock.config.text_config.rope_parameters

    processor, expected = AutoProcessor.from_pretrained(released / "export"), 0.0
    for example, name in zip(pair, ("Hindi", "English", "English"), strict=True):
        inputs = processor.apply_transcription_request(example.audio)
        target = f"language {name}<asr_text>{example.utterance.transcript}<|im_end|>"
        ids = processor.tokenizer(target, return_tensors="pt").input_ids
        inputs["labels"] = torch.cat([torch.full_like(inputs["input_ids"], -100), ids], 1)
        inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], 1)
        del inputs["attention_mask"]
        expected += stock(**inputs).loss.item() * ids.shape[1]
    loss = model(**recipe.collate(pair, np.random.default_rng()).tensors)["text"]
    assert loss.item() == pytest.approx(expected, rel=1e-5)

    clip = pair[0].audio[:8000]
    inputs = processor.apply_transcription_request(clip, "de")
    tokens = exported.generate(**inputs, max_new_tokens=33)[0, inputs["input_ids"].shape[1] :]
    said = " ".join(processor.decode(tokens, skip_special_tokens=True).split())
    assert recipe.load(released / layout, CPU).transcribe([clip], ["de"]) == [said] != [""]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["hf", "original"])
def test_fine_tuning_adds_a_script_and_keeps_old_ids_and_embeddings(project, released, layout):
    recipe, examples = open_recipe(use_case(project, "qwen", pretrained=str(released / layout)))
    recipe.export(recipe.build(), released / "export")
    old, new = (AutoProcessor.from_pretrained(released / f).tokenizer for f in ("hf", "export"))
    assert old.get_vocab().items() < new.get_vocab().items()
    assert new.encode("seven one nineteen") == old.encode("seven one nineteen")
    hindi = examples[0].utterance.transcript
    assert new.decode(new.encode(hindi)) == hindi
    assert len(new.encode(hindi)) < len(old.encode(hindi)) / 2

    before, after = (
        Qwen3ASRForConditionalGeneration.from_pretrained(released / name, dtype=torch.float32)
        for name in ("hf", "export")
    )
    rows = after.get_input_embeddings().weight
    assert len(old) < TEXT["vocab_size"] < len(new) == len(rows) and after.lm_head.weight is rows
    assert rows[: len(old)].equal(before.lm_head.weight[: len(old)])
    for number in (len(old), len(new) - 1):  # A row that was there unused, and an added one.
        parts = old.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(number))
        assert rows[number].allclose(rows[[part.id for part in parts]].mean(0), atol=0.02)


def test_a_folder_with_model_and_processor_loads_every_tensor(project, released, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", released / "assets")
    folder = released / "apart"
    shutil.copytree(released / "original", folder / "processor")
    (folder / "model").mkdir()
    for file in [folder / "processor/config.json", *folder.glob("processor/*.safetensors*")]:
        file.rename(folder / "model" / file.name)
    keys = {"pretrained": str(folder), "tokenizer.new_tokens": 0}
    recipe, examples = open_recipe(use_case(project, "qwen", **keys))
    stock = Qwen3ASRForConditionalGeneration.from_pretrained(released / "hf", dtype=torch.float32)
    torch.testing.assert_close(recipe.build().asr.state_dict(), stock.state_dict(), rtol=0, atol=0)
    apart, whole = (recipe.load(fetch_pretrained(str(f)), CPU) for f in (folder, released / "hf"))
    clips = [examples[0].audio[:8000]]
    assert apart.transcribe(clips, ["de"]) == whole.transcribe(clips, ["de"])


def test_weights_that_lack_a_tensor_are_an_error(released):
    weights = load_file(released / "original/model.safetensors")
    del weights["thinker.audio_tower.proj2.bias"]
    save_file(weights, released / "original/model.safetensors")
    with pytest.raises(UserError, match=r"lacks 1 of the tensors.*linear_2\.bias"):
        recipe_class("qwen").load(released / "original", CPU)


@pytest.mark.parametrize(
    ("model", "texts", "expected"),
    [
        ({}, {"qaa": ["one"]}, "model.language_names: {qaa: NAME}"),
        ({}, {"en": ["language English<asr_text>one"]}, 'Set it to "transcript"'),
        ({"language_tag": "transcript"}, {"en": ["one"]}, 'the transcript "one" lacks a tag'),
    ],
)
def test_a_tag_that_cannot_be_written_stops_the_tokenizer_stage(tmp_path, model, texts, expected):
    settings = resolve_entry({"recipe": "qwen", "model": model}, None, "models.qwen")
    with pytest.raises(UserError, match=re.escape(expected)):
        recipe_class("qwen").write_tokenizer(settings, texts, tmp_path)


def test_a_language_of_ones_own_is_tagged_with_the_name_given(tmp_path):
    entry = {"recipe": "qwen", "model": {"language_names": {"sat": "Santali"}}}
    recipe_class("qwen").write_tokenizer(resolve_entry(entry, None, "m"), {"sat": ["a"]}, tmp_path)
    tags = json.loads((tmp_path / "prompt.json").read_text())["tags"]
    assert tags == {"sat": "language Santali<asr_text>"}


def test_the_full_preset_is_the_released_shape_with_its_recipes_settings(tmp_path):
    full = resolve_entry({"recipe": "qwen", "preset": "full"}, None, "models.qwen")
    assert (full.pretrained, full.model["language_tag"]) == ("Qwen/Qwen3-ASR-1.7B", "name")
    assert full.batch.buckets == (3, 5, 7, 10, 15, 20, 30)
    assert (full.batch.size, full.batch.max_sequence) == ((56, 32, 24, 16, 10, 8, 4), 700)
    expected = {
        "optimizer": "adamw",
        "learning_rate": 2e-5,
        "schedule": "linear",
        "warmup_ratio": 0.02,
        "epochs": 1,
        "micro_batches": 8,
        "processes": 8,
        "checkpoint_minutes": 25,
        "keep_checkpoints": 5,
        "attention": "auto",
    }
    assert {key: getattr(full.train, key) for key in expected} == expected

    blank = full.model_copy(update={"pretrained": None})
    recipe_class("qwen").write_tokenizer(blank, {"en": ["one"]}, tmp_path)
    with torch.device("meta"):
        asr = load_recipe(blank, tmp_path).build().asr
        asr.resize_token_embeddings(151_936, mean_resizing=False)
        stock = Qwen3ASRForConditionalGeneration(Qwen3ASRConfig(audio_config={"output_dim": 2048}))
    assert asr.num_parameters() == stock.num_parameters() == pytest.approx(2.04e9, rel=0.01)
    assert asr.model.language_model.num_parameters() == pytest.approx(1.7e9, rel=0.02)


def test_flash_attention_where_it_cannot_run_is_replaced_or_refused(project):
    use_case(project, "qwen", **{"train.attention": "auto", "train.device": "cpu"})
    decoder = open_recipe(project)[0].build().asr.model.language_model
    assert decoder.config._attn_implementation == "sdpa"
    with pytest.raises(UserError, match="pip install flash-attn"):
        open_recipe(project.set_train(attention="flash_attention_2"))[0].build()


@pytest.mark.accuracy
def test_the_tiny_preset_learns_real_speech(new_project, real_data):
    new_project.set("corpus.sources", [{"path": str(real_data / "digits/manifest.parquet")}])
    new_project.set("models.cohere", {"recipe": "qwen", "train": {"steps": 400}}).prepare()
    new_project.start_ranks().wait(timeout=800)
    assert new_project.curve("dev/wer")[400] <= 0.1
