"""The recipe against stock transformers and KenLM, and on transcripts that CTC cannot learn."""

import csv
import json
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCTC, AutoProcessor, WhisperModel

import speechmill
from speechmill.audio.reader import read_file
from speechmill.base.errors import UserError
from speechmill.params.entry import resolve_entry
from speechmill.params.recipes import import_from, recipe_folder
from speechmill.recipe import load_recipe, recipe_class
from speechmill.runtimes import ctc_decoding as decoding
from speechmill.text.tokenizers import load_tokenizer
from speechmill.training.model import build_model, merge_lora
from tests.models.opened import open_recipe, use_case

CPU, RELEASED = torch.device("cpu"), "facebook/wav2vec2-base-960h"
CASE = runpy.run_path(str(Path(__file__).parent / "cases/ctc.py"))
TEXTS = {"en": ["All good, Anna!", "it’s all too good", "<pad> a|b <s>", "<pad> 1,000 <s>"]}
TOKENS = ["<pad>", "<unk>", "|", "a", "b", "c"]


def module(name):
    return import_from(recipe_folder("ctc", None, "recipe"), name)


def make_recipe(pretrained, folder, texts=TEXTS, **keys):
    keys = {"recipe": "ctc", "pretrained": str(pretrained), **keys}
    settings = resolve_entry(keys, None, "models.ctc")
    folder.mkdir()
    recipe_class("ctc").write_tokenizer(settings, texts, folder)
    recipe_class("ctc").write_language_model(settings, texts, (), folder)
    return load_recipe(settings, folder)


def write_arpa(file, *texts, order, most=10**6, first_share=0.4, chunk=1000):
    """Each text is a list of sentences, as ids of `TOKENS`."""
    chunked = [[text[at : at + chunk] for at in range(0, len(text), chunk)] for text in texts]
    options = {"order": order, "most": most, "first_share": first_share}
    return module("ngram").write_arpa(chunked, TOKENS, file, **options)


def with_random_head(model):
    """A new head's output does not depend on the audio."""
    torch.manual_seed(0)
    model.asr.lm_head.reset_parameters()
    return model


def saying(example, transcript, samples=None):
    utterance = replace(example.utterance, language="en", transcript=transcript)
    return replace(example, utterance=utterance, audio=example.audio[:samples])


@pytest.fixture(scope="module")
def examples(prepared):
    ordered = sorted(open_recipe(prepared)[1], key=lambda example: len(example.audio))
    return [saying(example, "all good") for example in ordered[::11]]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Path(CASE["entry"](tmp_path_factory.mktemp("whisper"))["pretrained"])


def save_wav2vec2(folder, kind="wav2vec2", norm="layer"):
    """As XLS-R is on the hub: without a head, and older than safetensors."""
    config = AutoConfig.for_model(
        kind,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm=norm,
        do_stable_layer_norm=norm == "layer",
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    config.save_pretrained(folder)
    torch.save(AutoModel.from_config(config).state_dict(), folder / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize(
    ("kind", "norm"), [("wav2vec2", "layer"), ("wav2vec2", "group"), ("hubert", "group")]
)
def test_a_padded_batch_gives_what_the_stock_model_gives_each_clip(examples, tmp_path, kind, norm):
    pretrained, export = save_wav2vec2(tmp_path / "base", kind, norm), tmp_path / "export"
    keys = {"model": {"decoder": "greedy", "units": "subwords"}, "train": {"groups": None}}
    recipe = make_recipe(pretrained, tmp_path / "tokenizer", **keys)
    model = with_random_head(recipe.build())
    tensors = recipe.collate(examples, np.random.default_rng()).tensors
    model.train()(**tensors)["ctc"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    recipe.export(model.eval(), export)

    stock, report = AutoModelForCTC.from_pretrained(export, output_loading_info=True)
    assert not any(report.values())
    processor, ours = AutoProcessor.from_pretrained(export), recipe.load(export, CPU)
    clips, loss = [example.audio for example in examples], 0.0
    labels = torch.tensor([load_tokenizer(tmp_path / "tokenizer").encode("all good").ids])
    assert labels.shape == (1, 3)
    found = zip(ours.log_probabilities(clips), ours.transcribe(clips, ["en"] * 3), strict=True)
    for clip, (frames, text) in zip(clips, found, strict=True):
        made = stock(**processor(clip, sampling_rate=16_000, return_tensors="pt"), labels=labels)
        np.testing.assert_allclose(frames, made.logits[0].log_softmax(-1).detach(), atol=1e-4)
        expected = processor.tokenizer.decode(made.logits[0].argmax(-1)).replace("<unk>", "")
        assert text.split() == expected.split()
        assert len(frames) == pytest.approx(len(clip) / 16_000 * ours.frames_per_second, abs=1.5)
        loss += made.loss.item()
    assert model(**tensors)["ctc"].item() == pytest.approx(loss, rel=1e-4)


def test_at_the_whole_window_the_encoder_is_whispers_own(whisper, tmp_path):
    recipe = make_recipe(whisper, tmp_path / "tokenizer", model={"pool_after": None})
    asr = with_random_head(recipe.build()).eval().asr
    mel = torch.randn(1, 16, 3000, generator=torch.Generator().manual_seed(0))
    hidden = WhisperModel.from_pretrained(whisper).encoder(mel).last_hidden_state
    torch.testing.assert_close(asr(mel).logits, asr.lm_head(hidden), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pool_after", [None, 0])
def test_padding_changes_no_frame_and_pooling_loses_none(whisper, examples, tmp_path, pool_after):
    recipe = make_recipe(whisper, tmp_path / "tokenizer", model={"pool_after": pool_after})
    model = with_random_head(recipe.build())
    if pool_after is not None:
        assert not model.asr.unpool.weight.any()
        model.asr.unpool.reset_parameters()
    recipe.export(model, tmp_path / "export")
    loaded = recipe.load(tmp_path / "export", CPU)
    clips = [examples[-1].audio[: 160 * frames] for frames in range(20, 25)]
    for clip, frames in zip(clips, loaded.log_probabilities(clips), strict=True):
        np.testing.assert_allclose(frames, loaded.log_probabilities([clip])[0], atol=1e-4)
        assert len(frames) == -(-len(clip) // 320)
        assert np.abs(frames[0] - frames[1]).max() > 1e-3


def test_a_new_head_expects_mostly_blanks_and_favours_no_token(whisper, examples, tmp_path):
    recipe = make_recipe(whisper, tmp_path / "tokenizer")
    recipe.export(recipe.build(), tmp_path / "export")
    model = recipe.load(tmp_path / "export", CPU)
    chances = np.exp(model.log_probabilities([examples[0].audio])[0])
    np.testing.assert_allclose(chances[:, model.blank], 7 / 9, rtol=1e-5)
    np.testing.assert_allclose(chances[:, 1:], 2 / 9 / (len(model.vocabulary) - 1), rtol=1e-5)


@pytest.mark.slow
def test_a_released_model_is_transcribed_by_name_and_keeps_its_head(real_data, tmp_path):
    with (real_data / "librispeech/transcripts.tsv").open() as file:
        paths = [
            real_data / "librispeech" / r["path"] for r in csv.DictReader(file, delimiter="\t")
        ]
    path = min(paths, key=lambda path: path.stat().st_size)
    stock, processor = (k.from_pretrained(RELEASED) for k in (AutoModelForCTC, AutoProcessor))
    inputs = processor(read_file(path, 16_000), sampling_rate=16_000, return_tensors="pt")
    expected = processor.decode(stock(**inputs).logits[0].argmax(-1))
    assert expected and speechmill.load(RELEASED).transcribe(path, "en") == expected

    texts = {"en": [expected, "é"]}
    recipe = make_recipe(RELEASED, tmp_path / "tokenizer", texts, model={"decoder": "greedy"})
    tensors = {"inputs": inputs["input_values"]}
    tensors["lengths"] = torch.tensor([tensors["inputs"].shape[1]])
    with torch.no_grad():
        assert recipe.predict(recipe.build().eval(), tensors) == [expected.lower()]


@pytest.mark.parametrize(
    ("options", "spelt"),
    [
        ({}, "a l l | g o o d | a n n a | i t ' s | a | b | 1 0 0 0"),
        ({"verbatim": True}, "A l l | g o o d , | A n n a ! | i t ’ s | a | b | 1 , 0 0 0"),
    ],
)
def test_case_and_punctuation_are_kept_only_if_asked(whisper, tmp_path, options, spelt):
    make_recipe(whisper, tmp_path / "tokenizer", model=options)
    tokenizer = load_tokenizer(tmp_path / "tokenizer")
    assert tokenizer.encode(" All  good, Anna! it’s a|b 1,000").tokens == spelt.split()


def test_no_subword_spells_a_control_token(whisper, tmp_path):
    make_recipe(whisper, tmp_path / "tokenizer", model={"units": "subwords"})
    tokens = load_tokenizer(tmp_path / "tokenizer").encode("<pad> good <s>").tokens
    assert tokens == ["<", "pad>", "|", "good", "|", "<", "s>"]


def test_a_transcript_that_cannot_be_learnt_has_no_loss_and_no_count(whisper, examples, tmp_path):
    recipe = make_recipe(whisper, tmp_path / "tokenizer")
    model, rng = with_random_head(recipe.build()).eval(), np.random.default_rng()
    # 10 frames: "all good" needs just that many, with blanks in "ll" and "oo".
    fits, crowded = (saying(examples[0], text, 3200) for text in ("all good", "all goods"))
    alone = recipe.collate([fits], rng)
    batch = recipe.collate([saying(fits, "all gooжd"), crowded, saying(fits, "all", 0)], rng)
    assert batch.counts == alone.counts == {"ctc": 8}
    loss = model(**batch.tensors)["ctc"]
    assert 0 < loss.item() == pytest.approx(model(**alone.tensors)["ctc"].item())
    loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


def test_the_stage_counts_and_names_such_transcripts_and_the_sentences_left_out(project, capsys):
    manifest = project.root / "demo/small.parquet"
    rows = pq.read_table(manifest).to_pylist()
    train, _, (foreign, leaked) = (
        [row for row in rows if (row["split"], row["language"]) == (split, "en")]
        for split in ("train", "dev", "test")
    )
    train[0]["transcript"] = "e" * int(train[0]["duration_s"] * 28)
    foreign["transcript"], leaked["transcript"] = "oné", "Three, ten?"
    pq.write_table(pa.Table.from_pylist(rows), manifest)
    text = project.root / "extra.txt"
    text.write_text("THREE TEN\n\none жук one\n", "utf-8-sig")
    project.set("corpus.max_chars_per_second", 100)
    use_case(project, "ctc", **{"model.language_model.text": "extra.txt"})

    findings = json.loads((project.root / "data/tokenizers/cohere/report.json").read_text())
    named = {heading: found["sample_ids"] for heading, found in findings["findings"].items()}
    assert named["Transcripts too long for their frames"] == [train[0]["sample_id"]]
    assert foreign["sample_id"] in named["Transcripts with characters outside the vocabulary"]
    read = named["Sentences of test left out of the language model"]
    assert leaked["sample_id"] in read and foreign["sample_id"] not in read
    printed = capsys.readouterr()
    assert f"too long for their frames: 1, such as {train[0]['sample_id']}" in printed.out
    assert "extra.txt: 1 lines. The language model skips 27.3% of their tokens" in printed.err

    inputs = project.root / "data/inventory/cohere/tokenizer.json"
    before = inputs.read_text()
    text.write_bytes("oné".encode("latin-1"))
    assert project.run_stages("inventory") and inputs.read_text() != before
    text.unlink()
    with pytest.raises((UserError, SystemExit)) as refused:
        project.run_stages("inventory")
    assert "language_model.text: extra.txt is not a file" in f"{refused.value}{capsys.readouterr()}"


@pytest.mark.slow
def test_the_language_model_is_that_of_a_text_without_dev_and_test_sentences(project):
    rows = pq.read_table(project.root / "demo/small.parquet").to_pylist()
    dev, test = (
        next(row for row in rows if (row["split"], row["language"]) == (split, "en"))
        for split in ("dev", "test")
    )
    extra = test | {"transcript": "Nine, nine, eight, eight."}
    pq.write_table(pa.Table.from_pylist([extra]), project.root / "demo/extra.parquet")
    project.set("corpus.max_chars_per_second", 100)
    project.set("corpus.test_sets.other", {"path": "demo/extra.parquet"})
    text, folder = project.root / "extra.txt", project.root / "data/tokenizers/cohere"
    text.write_text("one or none\n")
    use_case(project, "ctc", **{"model.language_model.text": "extra.txt"})
    clean = (folder / decoding.ARPA).read_bytes()

    leaks = [dev["transcript"], test["transcript"].upper() + "!", "nine nine eight eight"]
    text.write_text("\n".join(["one or none", *leaks]))
    project.run_stages("inventory", "tokenizer")
    assert (folder / decoding.ARPA).read_bytes() == clean
    findings = json.loads((folder / "report.json").read_text())["findings"]
    for name, row in (("dev", dev), ("test", test), ("corpus.test_sets.other", extra)):
        named = findings[f"Sentences of {name} left out of the language model"]["sample_ids"]
        assert row["sample_id"] in named


def test_the_search_mends_a_doubtful_letter_and_tuning_finds_the_weight(examples, tmp_path):
    tuning = module("tuning")
    write_arpa(tmp_path / decoding.ARPA, [[3, 3, 4, 2, 3]] * 3 + [[5]], order=3)
    frames = np.full((7, 6), 1e-4)
    frames[range(7), [3, 0, 3, 5, 2, 3, 3]] = 1
    frames[3, 4:] = 0.4, 0.6
    decode, frames = decoding.TextDecoder(tmp_path, TOKENS), np.log(frames)
    greedy, untuned = decoding.Search(8), tuning.untuned(8)
    assert (decode(frames, greedy), decode(frames, untuned)) == ("aac a", "aab a")
    assert isinstance(decode(frames * np.nan, untuned), str)
    for said, best in (("aab a", untuned), ("aac a", greedy)):
        dev = [(saying(examples[0], said).utterance, frames)]
        assert next(iter(tuning.tune(decode, untuned, dev))) == best


def test_tuning_writes_the_best_weights_into_the_export(whisper, examples, tmp_path):
    recipe, export = make_recipe(whisper, tmp_path / "tokenizer"), tmp_path / "export"
    recipe.export(with_random_head(build_model(recipe)).eval(), export)
    untuned, clip = recipe.load(export, CPU), examples[-1].audio
    heard = untuned.decode(*untuned.log_probabilities([clip]), decoding.Search())
    assert untuned.transcribe([clip], ["en"]) != [heard]
    recipe.tune_export(export, lambda: iter(()))
    assert recipe.load(export, CPU).search == untuned.search
    recipe.tune_export(export, lambda: iter([saying(examples[-1], heard)]))
    assert recipe.load(export, CPU).transcribe([clip], ["en"]) == [heard]


def test_stored_features_bf16_and_merged_lora_give_the_same_loss(whisper, examples, tmp_path):
    train = {"lora": {"rank": 2}, "attention": "eager"}
    recipe, rng = make_recipe(whisper, tmp_path / "tokenizer", train=train), np.random.default_rng()
    model = with_random_head(build_model(recipe)).eval()
    tensors = recipe.collate(examples, rng).tensors
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    assert sorted("lora_" in name for name in trained) == [False] * 3 + [True] * 12
    expected = model(**tensors)["ctc"].item()
    stored = [replace(example, audio=recipe.features(example.audio)) for example in examples]
    assert model(**recipe.collate(stored, rng).tensors)["ctc"].item() == pytest.approx(
        expected, 1e-3
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert model(**tensors)["ctc"].item() == pytest.approx(expected, 0.02)
    merge_lora(model)
    assert model(**tensors)["ctc"].item() == pytest.approx(expected, 1e-5)
    assert model.train()(**tensors)["ctc"].item() != pytest.approx(expected, 1e-5)  # SpecAugment.


def test_a_model_that_cannot_serve_is_refused(whisper, tmp_path):
    for headless in (whisper, save_wav2vec2(tmp_path / "base")):
        with pytest.raises(UserError, match="has no CTC head"):
            recipe_class("ctc").load(headless, CPU)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_asr"}')
    with pytest.raises(UserError, match='is not a "whisper", "wav2vec2" or "hubert" model'):
        make_recipe(tmp_path, tmp_path / "tokenizer")
    full = resolve_entry({"recipe": "ctc", "preset": "full"}, None, "models.ctc")
    with pytest.raises(UserError, match="needs an encoder"):
        load_recipe(full.model_copy(update={"pretrained": None}), tmp_path)
