"""Settings that the loop offers every recipe, in `qwen` and `whisper`."""

import numpy as np
import pytest
import torch

from speechmill.base.errors import UserError
from speechmill.recipe import load_recipe
from speechmill.training.model import build_model, merge_lora
from tests.models.opened import open_recipe, use_case

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["qwen", "whisper"])
def opened(request, prepared, tmp_path_factory):
    """Gives the recipe with other `train` keys, and three examples."""
    project = use_case(prepared.copy(tmp_path_factory.mktemp("case") / "project"), request.param)
    recipe, examples = open_recipe(project)
    settings, tokenizer = recipe.settings, project.root / "data/tokenizers/cohere"

    def with_train(**keys):
        train = type(settings.train).model_validate(settings.train.model_dump() | keys)
        return load_recipe(settings.model_copy(update={"train": train}), tokenizer)

    return with_train, sorted(examples, key=lambda example: len(example.audio))[::11]


def loss_of(recipe, examples, model=None):
    tensors = recipe.collate(examples, np.random.default_rng(0)).tensors
    return sum((model or build_model(recipe).eval())(**tensors).values())


def test_lora_adapts_encoder_and_decoder_and_merges_into_the_stock_model(opened):
    with_train, examples = opened
    recipe = with_train(lora={"rank": 2})
    model = build_model(recipe).eval()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for block in recipe.blocks(model):
        layers = [m for m in block.modules() if type(m) is torch.nn.Linear]
        assert sum(layer.weight.requires_grad for layer in layers) == len(layers) * 2 // 3 > 0
    assert all("lora_" in name or "embed_tokens" in name or "ctc" in name for name in trained)
    loss_of(recipe, examples, model).backward()
    with torch.no_grad():
        for parameter in trained.values():
            parameter -= 0.01 * parameter.grad
    adapted = loss_of(recipe, examples, model)
    merge_lora(model)
    assert model.state_dict().keys() == with_train().build().state_dict().keys()
    assert loss_of(recipe, examples, model).item() == pytest.approx(adapted.item(), rel=1e-5)


def test_eager_attention_stored_features_and_bf16_give_the_same_loss(opened):
    with_train, examples = opened
    recipe = with_train()
    expected = loss_of(recipe, examples).item()
    assert loss_of(with_train(attention="eager"), examples).item() == pytest.approx(expected)
    stored = [type(e)(e.utterance, recipe.features(e.audio)) for e in examples]
    assert loss_of(recipe, stored).item() == pytest.approx(expected, rel=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(recipe, examples)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.02)
    with pytest.raises(UserError, match=r'train\.attention: .* has no "paged"'):
        with_train(attention="paged").build()


@pytest.mark.parametrize(
    "noise", [{"dropout": 0.3}, {"spec_augment": {"frequency_masks": 4, "frequency_bins": 8}}]
)
def test_dropout_and_masks_act_only_in_training(opened, noise):
    with_train, examples = opened
    plain, noisy = (with_train(**{"spec_augment": {}} | keys) for keys in ({}, noise))
    expected = loss_of(plain, examples, build_model(plain))
    assert loss_of(noisy, examples) == expected
    assert loss_of(noisy, examples, build_model(noisy)) != expected


@pytest.mark.parametrize("beams", [1, 3])
def test_a_model_that_never_stops_is_stopped_by_each_clips_own_duration(opened, tmp_path, beams):
    with_train, examples = opened
    recipe = with_train()
    model = build_model(recipe).eval()
    vocabulary = recipe._tokenizer.get_vocab()
    letters = {vocabulary[letter] for letter in "abc"}
    model.asr.generation_config.suppress_tokens = [*{*vocabulary.values()} - letters]
    recipe.export(model, tmp_path)
    transcriber = recipe.load(tmp_path, torch.device("cpu"))
    transcriber._asr.generation_config.suppress_tokens = model.asr.generation_config.suppress_tokens
    clips = [np.resize(examples[0].audio, samples) for samples in (8000, 16_000)]
    texts = transcriber.transcribe(clips, ["hi", "en"], beams)
    assert [len(text) for text in texts] == pytest.approx([25 + 8, 50 + 8], abs=2)
    assert transcriber.transcribe(clips[:1], ["hi"], beams) == texts[:1]
