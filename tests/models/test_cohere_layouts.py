"""Checkpoints as users' own scripts saved them, and what an export of one carries."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor, CohereAsrForConditionalGeneration

from speechmill.base.errors import UserError
from speechmill.modeling.exports import recipe_of
from speechmill.modeling.pretrained import fetch_pretrained, fingerprint_pretrained
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from tests.models.test_cohere import released  # noqa: F401

pytestmark = pytest.mark.slow
HEAD = "log_softmax.mlp.layer0.weight"
EMBEDDING = "transf_decoder._embedding.token_embedding.weight"
TEXTS = {"hi": ["एक दो तीन", "दो"]}


def edit(file, change):
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


@pytest.fixture
def saved(released, tmp_path, monkeypatch):  # noqa: F811
    """`model/` and `processor/` as the original's own code saves them, and the same stock model."""
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    processor = AutoProcessor.from_pretrained(released)
    processor.tokenizer.add_tokens(["<|fr|>", "<|ta|>"], special_tokens=True)
    stock = CohereAsrForConditionalGeneration.from_pretrained(released, dtype=torch.float32).eval()
    stock.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    stock.proj_out.weight.data.copy_(stock.get_input_embeddings().weight)
    folder = tmp_path / "checkpoint-5000"
    stock.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "processor")

    weights = load_file(file := folder / "model/model.safetensors")
    save_file({name.removeprefix("model."): t for name, t in weights.items()}, file)
    decoder = {"hidden_size": 16, "inner_size": 16, "num_layers": 1, "num_attention_heads": 2}
    encoder = {"d_model": 16, "n_layers": 1, "n_heads": 2, "ff_expansion_factor": 1}
    config = {
        "model_type": "cohere_asr",
        "auto_map": {"AutoModelForSpeechSeq2Seq": "modeling_cohere_asr.CohereAsr"},
        "encoder": encoder | {"feat_in": 24, "subsampling_conv_channels": 4},
        "transf_decoder": {"config_dict": decoder},
        "head": {"hidden_size": 16, "num_classes": stock.config.vocab_size},
        "supported_languages": ["en", "fr"],
    }
    (folder / "model/config.json").write_text(json.dumps(config))
    remote = {"auto_map": {"AutoFeatureExtractor": "processing_cohere_asr.Extractor"}}
    edit(
        folder / "processor/processor_config.json",
        lambda c: c | {"feature_extractor": c["feature_extractor"] | remote},
    )
    return folder, stock


def recipe_from(pretrained, tokenizer):
    settings = resolve_entry({"recipe": "cohere", "pretrained": str(pretrained)}, None, "m")
    tokenizer.mkdir()
    recipe_class("cohere").write_tokenizer(settings, TEXTS, tokenizer)
    (tokenizer / "report.json").write_text(json.dumps({"languages": dict.fromkeys(TEXTS)}))
    return load_recipe(settings, tokenizer)


def logits(asr):
    mel = torch.randn(1, 50, 24, generator=torch.Generator().manual_seed(0))
    return asr.eval()(mel, torch.ones(1, 50, dtype=torch.long), torch.arange(12)[None]).logits


@pytest.mark.parametrize("left_out", [None, HEAD, EMBEDDING])
def test_a_folder_with_model_and_processor_gives_the_same_logits(saved, tmp_path, left_out):
    folder, stock = saved
    weights = load_file(file := folder / "model/model.safetensors")
    assert {HEAD, EMBEDDING} <= weights.keys()
    save_file({name: t for name, t in weights.items() if name != left_out}, file)
    asr = recipe_from(folder, tmp_path / "tokenizer").build().asr
    torch.testing.assert_close(logits(asr)[..., : stock.config.vocab_size], logits(stock))
    assert asr.proj_out.weight.data_ptr() != asr.get_input_embeddings().weight.data_ptr()
    assert recipe_of(fetch_pretrained(str(folder)), None) == "cohere"


def test_a_checkpoint_with_neither_head_nor_embedding_is_refused(saved, tmp_path):
    weights = load_file(file := saved[0] / "model/model.safetensors")
    save_file({name: t for name, t in weights.items() if name not in (HEAD, EMBEDDING)}, file)
    with pytest.raises(UserError, match="checkpoint-5000 lacks 2 of the tensors"):
        recipe_from(saved[0], tmp_path / "tokenizer").build()


def test_either_part_changes_the_folders_fingerprint_and_its_place_does_not(saved, tmp_path):
    folder, seen = saved[0], [fingerprint_pretrained(str(saved[0]), "")]
    assert fingerprint_pretrained(str(shutil.copytree(folder, tmp_path / "moved")), "") == seen[0]
    for name in ("model/config.json", "processor/tokenizer_config.json"):
        edit(folder / name, lambda values: values | {"note": 1})
        seen.append(fingerprint_pretrained(str(folder), ""))
    assert len(set(seen)) == 3


@pytest.fixture
def exported(saved, tmp_path):
    recipe = recipe_from(saved[0], tmp_path / "tokenizer")
    model = recipe.build()
    model.asr.proj_out.weight.data.mul_(2)  # As training would, it parts head and embedding.
    recipe.export(model, tmp_path / "export")
    return tmp_path / "export", model.asr


def test_an_export_has_the_originals_names_and_sizes_and_names_no_code(saved, exported, tmp_path):
    (folder, _), (export, asr) = saved, exported
    weights, config = load_file(export / "model.safetensors"), (export / "config.json").read_text()
    assert weights.keys() == load_file(folder / "model/model.safetensors").keys()
    rows = json.loads(config)["head"]["num_classes"]
    assert len(weights[HEAD]) == len(weights[EMBEDDING]) == rows > saved[1].config.vocab_size
    assert json.loads(config)["encoder"]["d_model"] == 16
    assert not [file for file in export.glob("*.json") if "auto_map" in file.read_text()]

    assert len(AutoProcessor.from_pretrained(export, trust_remote_code=True).tokenizer) == rows
    stock, report = AutoModelForSpeechSeq2Seq.from_pretrained(
        export, trust_remote_code=True, output_loading_info=True
    )
    assert not any(report.values()), report
    for opened in (stock, recipe_from(export, tmp_path / "again").build().asr):
        torch.testing.assert_close(logits(opened)[..., :rows], logits(asr))


def test_an_export_lists_the_languages_it_was_trained_on_and_not_every_token(exported):
    config = json.loads((exported[0] / "config.json").read_text())
    assert config["supported_languages"] == ["en", "fr", "hi"]
    model = recipe_class("cohere").load(exported[0], torch.device("cpu"))
    assert model.languages == ["en", "fr", "hi"]
    with pytest.raises(UserError, match='not trained on the language "ta"'):
        model.transcribe([np.zeros(8000, np.float32)], ["ta"])
    torch.testing.assert_close(logits(model._asr), logits(exported[1]))


def test_a_scripts_folder_transcribes_as_it_is(saved):
    model = recipe_class("cohere").load(fetch_pretrained(str(saved[0])), torch.device("cpu"))
    torch.testing.assert_close(logits(model._asr), logits(saved[1]))
    assert len(model.transcribe([np.zeros(8000, np.float32)], ["en"])) == 1
