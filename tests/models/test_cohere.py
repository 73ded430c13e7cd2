"""The recipe against stock transformers."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoProcessor,
    CohereAsrConfig,
    CohereAsrFeatureExtractor,
    CohereAsrForConditionalGeneration,
    CohereAsrProcessor,
    PreTrainedTokenizerFast,
)

from speechmill.base.errors import UserError
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from tests.models.opened import open_export, open_recipe

PROMPT = (
    "▁ <|startofcontext|> <|startoftranscript|> <|emo:undefined|> <|{0}|> <|{0}|> <|pnc|> "
    "<|noitn|> <|notimestamp|> <|nodiarize|>"
)


@pytest.fixture
def released(tmp_path):
    """A small English model as stock transformers saves one, with no byte fallback."""
    controls = ["<unk>", "<|nospeech|>", "<pad>", "<|endoftext|>", *PROMPT.format("en").split()[1:]]
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=50, special_tokens=controls, show_progress=False)
    tokenizer.train_from_iterator(["zero one two three four five six seven eight nine"], trainer)
    stack = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    encoder = stack | {"num_mel_bins": 24, "subsampling_conv_channels": 4}
    config = CohereAsrConfig(encoder_config=encoder, vocab_size=tokenizer.get_vocab_size(), **stack)
    CohereAsrForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "released")
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", pad_token="<pad>"
    )
    CohereAsrProcessor(CohereAsrFeatureExtractor(24), wrapped).save_pretrained(
        tmp_path / "released"
    )
    return tmp_path / "released"


def test_the_loss_is_the_stock_models_with_smoothing_by_hand(prepared):
    recipe, examples = open_recipe(prepared)
    example, model = examples[-1], recipe.build().eval()
    processor = AutoProcessor.from_pretrained(prepared.root / "data/tokenizers/cohere")
    inputs = processor(example.audio, sampling_rate=16_000, language="en")
    prompt = inputs["decoder_input_ids"][0].tolist()
    text = processor.tokenizer.encode(example.utterance.transcript)
    stock = CohereAsrForConditionalGeneration(model.asr.config).eval()
    stock.load_state_dict(model.asr.state_dict())
    tokens = torch.tensor([prompt + text])
    logits = stock(inputs["input_features"], inputs["attention_mask"], tokens).logits
    targets = [*text, processor.tokenizer.eos_token_id]

    by_hand = 0.0
    for row, target in zip(logits[0, len(prompt) - 1 :].tolist(), targets, strict=True):
        normaliser = math.log(sum(map(math.exp, row)))
        by_hand += 0.9 * (normaliser - row[target]) + 0.1 * (normaliser - sum(row) / len(row))
    batch = recipe.collate([example], np.random.default_rng())
    assert batch.counts["text"] == len(targets)
    assert model(**batch.tensors)["text"].item() == pytest.approx(by_hand, rel=1e-5)


def test_features_in_a_padded_batch_are_the_stock_extractors(prepared):
    recipe, examples = open_recipe(prepared)
    # The demo's top band is empty, and normalising a constant would magnify its rounding.
    hiss = 1e-3 * np.random.default_rng(0).standard_normal(160_000, np.float32)
    examples = [replace(e, audio=e.audio + hiss[: len(e.audio)]) for e in examples]
    batch = recipe.collate(examples[:4], np.random.default_rng()).tensors
    mel, frames = recipe.build().mel(batch["audio"], batch["lengths"])
    extractor = AutoProcessor.from_pretrained(
        prepared.root / "data/tokenizers/cohere"
    ).feature_extractor
    stock = extractor(
        [example.audio for example in examples[:4]], sampling_rate=16_000, return_tensors="pt"
    )
    assert frames.tolist() == stock["attention_mask"].sum(1).tolist()
    torch.testing.assert_close(mel, stock["input_features"], atol=1e-4, rtol=0)


def test_only_the_transcript_and_the_end_token_carry_labels(prepared):
    recipe, examples = open_recipe(prepared)
    pair = [examples[0], examples[-1]]
    tensors = recipe.collate(pair, np.random.default_rng()).tensors
    tokenizer = Tokenizer.from_file(str(prepared.root / "data/tokenizers/cohere/tokenizer.json"))
    for row, language in zip(tensors["inputs"], ("hi", "en"), strict=True):
        assert " ".join(map(tokenizer.id_to_token, row[:10].tolist())) == PROMPT.format(language)
    labelled = tokenizer.decode(tensors["labels"].tolist(), skip_special_tokens=False)
    assert labelled == "".join(f" {e.utterance.transcript}<|endoftext|>" for e in pair)


def test_fine_tuning_adds_a_script_and_keeps_old_ids_tokens_and_embeddings(project, released):
    recipe, examples = open_recipe(project.set("models.cohere.pretrained", str(released)).prepare())
    old, new = (
        AutoProcessor.from_pretrained(f).tokenizer
        for f in (released, project.root / "data/tokenizers/cohere")
    )
    assert old.get_vocab().items() < new.get_vocab().items()
    assert new.encode("seven one nineteen") == old.encode("seven one nineteen")
    hindi = examples[0].utterance.transcript
    assert new.decode(new.encode(hindi)) == hindi and len(new.encode("<|hi|>")) == 1

    before, after = CohereAsrForConditionalGeneration.from_pretrained(released), recipe.build().asr
    assert after.dtype == torch.float32 and after.config.vocab_size == len(new)
    for name, weight in before.state_dict().items():
        assert (
            after.state_dict()[name]
            .reshape(-1)[: weight.numel()]
            .equal(weight.float().reshape(-1).to(after.state_dict()[name].dtype))
        ), name
    added = after.get_input_embeddings().weight[len(old) :]
    assert len(added.unique(dim=0)) == len(added)


def test_text_that_would_become_unknown_tokens_fails_the_tokenizer_stage(project, released, capsys):
    project.set("models.cohere.pretrained", str(released)).set(
        "models.cohere.tokenizer.new_tokens", 0
    )
    with pytest.raises(SystemExit):
        project.prepare()
    assert "of the tokens of hi are unknown" in capsys.readouterr().err


def test_a_missing_control_token_fails_at_once(project, released, capsys):
    file = released / "tokenizer.json"
    file.write_text(file.read_text().replace("<|noitn|>", "<|other|>"))
    with pytest.raises(SystemExit):
        project.set("models.cohere.pretrained", str(released)).prepare()
    assert "no single token for <|noitn|>" in capsys.readouterr().err


def test_pretrained_weights_that_lack_a_tensor_are_an_error(released):
    weights = load_file(released / "model.safetensors")
    weights.popitem()
    save_file(weights, released / "model.safetensors")
    with pytest.raises(UserError, match="lacks 1 of the tensors"):
        recipe_class("cohere").load(released, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.cluster
def test_a_model_from_the_hubs_cache_is_fine_tuned_and_exported_whole(project, released, tmp_path):
    repository = tmp_path / "hub/models--owner--small"
    shutil.copytree(released, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    project.set("models.cohere.pretrained", "owner/small")
    project.repro(
        "train@cohere", env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    )
    shutil.rmtree(tmp_path / "hub")
    assert len(open_export(project).transcribe([np.zeros(8000, np.float32)], ["hi"])) == 1


def test_the_full_preset_is_the_released_shape_with_its_recipes_settings(prepared):
    full = resolve_entry({"recipe": "cohere", "preset": "full"}, None, "models.cohere")
    assert full.pretrained == "CohereLabs/cohere-transcribe-03-2026"
    assert (full.model["label_smoothing"], full.model["ctc_weight"]) == (0.1, 0)
    assert full.batch.auto and full.batch.max_seconds == 400
    expected = {
        "epochs": 2,
        "learning_rate": 5e-5,
        "min_learning_rate": 1e-6,
        "schedule": "cosine",
        "warmup_ratio": 0.02,
        "betas": (0.9, 0.98),
        "eps": 1e-9,
        "weight_decay": 0.01,
        "clip_norm": 1,
        "micro_batches": 8,
        "dropout": 0.05,
        "ema_decay": 0.999,
        "activation_checkpointing": True,
        "checkpoint_minutes": 25,
        "keep_checkpoints": 5,
    }
    assert {key: getattr(full.train, key) for key in expected} == expected
    assert list(full.train.spec_augment.model_dump().values()) == [2, 27, 2, 40, 0.05]
    groups = full.train.groups
    assert groups["front_end"].frozen and groups["positions"].frozen
    assert groups["encoder"].layer_decay == 0.9

    recipe = load_recipe(
        full.model_copy(update={"pretrained": None}), prepared.root / "data/tokenizers/cohere"
    )
    with torch.device("meta"):
        assert sum(p.numel() for p in recipe.build().parameters()) == pytest.approx(2e9, rel=0.05)


@pytest.mark.accuracy
def test_the_tiny_preset_learns_real_speech(new_project, real_data):
    new_project.set("corpus.sources", [{"path": str(real_data / "digits/manifest.parquet")}])
    new_project.set("models.cohere", {"recipe": "cohere", "train": {"steps": 600}})
    new_project.repro("evaluate@cohere")
    scores = json.loads((new_project.root / "metrics/cohere.json").read_text())
    assert scores["words"] == 200 and scores["wer"] <= 0.1
