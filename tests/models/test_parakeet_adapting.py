"""Fine-tuning a Parakeet in transformers' layout, against stock transformers and stock NeMo."""

import json
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from speechmill.base.errors import UserError
from speechmill.batching.loader import Example
from speechmill.corpus.store import Utterance
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe, recipe_class
from speechmill.training.export import export_checkpoint
from speechmill.training.log import Log
from speechmill.training.loop import Run
from speechmill.training.model import build_model, merge_lora
from speechmill.training.stopping import Stop
from speechmill.training.world import World
from tests.models.small_parakeet import save_parakeet, sounds
from tests.projects import assert_identical, assert_same_to_rounding

pytestmark = pytest.mark.slow  # NeMo's import alone is.
HEADS = ("tdt", "rnnt", "ctc")
CLIPS, TEXTS = sounds(1.3, 0.7), ["one two three", "The fox, doesn't it?"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return {head: save_parakeet(tmp_path_factory.mktemp(head), head) for head in HEADS}


def small(pretrained, folder, texts=None, **entry):
    entry = {"recipe": "parakeet", "preset": "small", "pretrained": str(pretrained), **entry}
    settings = resolve_entry({"train": {"top_layers": 1}} | entry, None, "m")
    (folder := folder / "tokenizer").mkdir(exist_ok=True)
    recipe_class("parakeet").write_tokenizer(settings, texts or {"en": TEXTS}, folder)
    return load_recipe(settings, folder)


def tensors_of(recipe, clips=CLIPS, language="en"):
    utterances = [Utterance(0, "u", language, t, 1.0, None, Path(), 0, 0, None) for t in TEXTS]
    return recipe.collate([*map(Example, utterances, clips)], np.random.default_rng(0)).tensors


def stock(folder, **options):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = getattr(transformers, name)
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model, transformers.AutoProcessor.from_pretrained(folder)


def by_transformers(folder, **options):
    model, processor = stock(folder, **options)
    written = model.generate(**processor(CLIPS, sampling_rate=16_000))
    return processor.batch_decode(getattr(written, "sequences", written), skip_special_tokens=True)


def by_nemo(file):
    from nemo.collections.asr.models import ASRModel

    model = ASRModel.restore_from(str(file))
    config = model.get_transcribe_config()
    config.pad_min_duration, config.verbose = 0, False
    return [model.transcribe([clip], override_config=config)[0].text for clip in CLIPS]


def letters(texts):
    """Random weights put spaces before punctuation, which NeMo takes out."""
    assert all(texts)
    return ["".join(text.split()) for text in texts]


@pytest.mark.parametrize("head", HEADS)
def test_it_starts_with_the_tokens_and_the_loss_of_stock_transformers(released, tmp_path, head):
    folder = shutil.copytree(released[head], tmp_path / "model")
    if head != "ctc":  # As after a fine-tune by transformers, which trains the blank's row too.
        weights = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
        weights["decoder.embedding.weight"][-1] = 0.5
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    recipe, (model, processor) = small(folder, tmp_path, model={"sigma": 0}), stock(folder)
    tensors, expected = tensors_of(recipe), 0
    for row, (clip, text) in enumerate(zip(CLIPS, TEXTS, strict=True)):
        given = processor([clip], [text], sampling_rate=16_000)
        labels = given.pop("labels")
        assert labels[0].equal(tensors["text"][row, : tensors["text_lengths"][row]])
        if head == "ctc":
            del given["decoder_input_ids"]
        logits = model(**given).logits[0, : -(-(len(clip) // 160) // 8)]
        expected += LOSSES[head](logits, labels[0], model.config.vocab_size - 1)
    losses = build_model(recipe).eval()(**tensors)
    torch.testing.assert_close(losses, {head: expected}, rtol=1e-4, atol=0)


def rnnt_loss(logits, labels, blank):
    """Graves (2012), equation 16."""
    scores, reached = logits.log_softmax(-1), {(0, 0): torch.zeros(())}
    for t, u in [*np.ndindex(*logits.shape[:2])][1:]:
        ways = [reached[t - 1, u] + scores[t - 1, u, blank]] if t else []
        ways += [reached[t, u - 1] + scores[t, u - 1, labels[u - 1]]] if u else []
        reached[t, u] = torch.stack(ways).logsumexp(0)
    return -reached[t, u] - scores[t, u, blank]


def tdt_loss(logits, labels, blank):
    from transformers.loss.loss_tdt import tdt_loss

    lengths = torch.tensor([len(logits)]), torch.tensor([len(labels)])
    heads = logits[None].tensor_split([blank + 1], -1)
    return tdt_loss(*heads, labels[None], *lengths, blank, range(5), 0.0, "sum")


def ctc_loss(logits, labels, blank):
    lengths = [len(logits)], [len(labels)]
    return torch.nn.functional.ctc_loss(
        logits.log_softmax(-1), labels, *lengths, blank, "sum", True
    )


LOSSES = {"tdt": tdt_loss, "rnnt": rnnt_loss, "ctc": ctc_loss}


@pytest.mark.parametrize("head", HEADS)
def test_an_export_with_a_new_script_writes_the_same_in_both_libraries(released, tmp_path, head):
    recipe = small(released[head], tmp_path, {"en": TEXTS, "hi": ["एक दो तीन"]})
    model = build_model(recipe)
    sum(model(**tensors_of(recipe)).values()).backward()
    for name, parameter in model.named_parameters():
        is_adapter = "layers.2." in name and "lora_" in name
        assert (parameter.grad is not None) == (is_adapter or ".encoder." not in name), name
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3).step()
    with torch.no_grad():
        validated = letters(recipe.predict(model.eval(), tensors_of(recipe)))
    merge_lora(model)
    (export := tmp_path / "export").mkdir()
    recipe.export(model, export)
    assert letters(by_transformers(export)) == letters(by_nemo(export / "model.nemo")) == validated
    old, new = (stock(folder)[1].tokenizer for folder in (released[head], export))
    assert new.encode(TEXTS[1]) == old.encode(TEXTS[1])
    assert new.decode(new.encode("एक दो")) == "एक दो"
    assert new.decode([old.unk_token_id, new.pad_token_id], skip_special_tokens=True) == ""


def test_under_new_heads_each_language_is_a_variant_for_transformers(released, tmp_path):
    heads = {"reuse_heads": False, "language_vector": True, "ctc_weight": 0.3, "joint_width": 12}
    heads["predictor"] = {"layers": 2, "width": 8}
    recipe = small(released["ctc"], tmp_path, {"en": TEXTS, "hi": ["दो"]}, model=heads)
    model = recipe.build().eval()
    with torch.no_grad():
        torch.nn.init.normal_(model.languages.weight, std=3)
        model.asr.joint.joint_net[-1].bias[:257] -= 20  # The unknown token, and bytes.
        model.asr.joint.joint_net[-1].bias[model.blank + 1] -= 20  # No token repeats on a frame.
        validated = {c: recipe.predict(model, tensors_of(recipe, language=c)) for c in ("en", "hi")}
    (export := tmp_path / "export").mkdir()
    recipe.export(model, export)
    assert validated["en"] != validated["hi"]
    for code, texts in validated.items():
        assert letters(by_transformers(export, variant=code)) == letters(texts)


def test_the_preset_resumes_exactly_and_gives_the_weights_of_a_run_that_stores_nothing(
    released, project, tmp_path
):
    def train(project, steps):  # In this process, which has imported NeMo already.
        job = project.set_train(steps=steps).run_stages("inventory", "features", "bucket").job()
        with chdir(project.root):
            job.save(job.folder)
            assert Run(job, World(), Stop(job.folder, None), Log(job.log)).train()
        return project.checkpoint(steps)

    entry = {"recipe": "parakeet", "preset": "small", "pretrained": str(released["tdt"])}
    project.set("models.cohere", entry | {"batch": {"max_seconds": 4}})
    project.set_train(top_layers=1, steps=4, schedule_steps=4, eps=1e-4, dev_samples=1)
    project.set_train(evaluate_every="100%", checkpoint_every="100%").prepare()
    resumed, heard = (project.copy(tmp_path / name) for name in ("resumed", "heard"))
    weights = train(project, 4)
    train(resumed, 2)
    assert_identical(train(resumed, 4), weights)
    assert [event["step"] for event in resumed.events("resumed")] == [2]
    assert_same_to_rounding(
        train(heard.set("models.cohere.features.precompute", False), 4), weights
    )
    with chdir(project.root):
        export_checkpoint(project.run_folder / "step-4", Path("data/models/cohere"), project.root)
    base, export = load_file(released["tdt"] / "model.safetensors"), project.exported()
    in_layers = [name for name in base if name.startswith("encoder.layers.") and base[name].ndim]
    assert {name.split(".")[2] for name in in_layers if not base[name].equal(export[name])} == {"2"}


def test_a_missing_tensor_a_cut_download_and_too_little_memory_are_named(released, tmp_path):
    folder = shutil.copytree(released["tdt"], tmp_path / "model")
    recipe, file = small(folder, tmp_path), folder / "model.safetensors"

    def refuses(message):
        with pytest.raises(UserError, match=message):
            recipe.build()

    with mock.patch("speechmill.base.memory.free_bytes", return_value=10**5):
        refuses(r"needs 0\.00\d+ GB of memory, and 0\.0001 GB is free\. Close other")
    whole = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({n: t for n, t in whole.items() if n != "joint.head.bias"}, file, {"format": "pt"})
    refuses(r"lacks 1 of the tensors of ParakeetForTDT, such as joint\.head\.bias")
    file.write_bytes(file.read_bytes()[:-1000])
    refuses(r"model\.safetensors: the weights are damaged .* Download or copy the model again")
    file.unlink()
    refuses(r"is incomplete: it lacks model\.safetensors\. Download")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"it lacks tokenizer\.json"):
        small(folder, tmp_path)
