"""Against the `omnivoice` package's own loss, sequences and `generate`."""

import pickle
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch

from speechmill.base.errors import UserError
from speechmill.batching.shards import FeatureShards
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.inference.speak import speak_to_file
from speechmill.modeling.precompute import default_workers
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe
from speechmill.synthesis import Sampling, Voice
from speechmill.text.languages import Languages
from tests.models.opened import (
    export_in_process,
    export_of,
    open_export,
    open_recipe,
    use_speaking_case,
)

pytestmark = [pytest.mark.omnivoice, pytest.mark.slow]
STOCK = """
import pickle, sys, torch
from omnivoice import OmniVoice
model = OmniVoice.from_pretrained(sys.argv[1])
torch.manual_seed(0)
plain = dict(postprocess_output=False, pad_duration=0, fade_duration=0)
(audio,) = model.generate("one two", "en", duration=float(sys.argv[2]), num_step=4, **plain)
assert "speechmill" not in sys.modules
with open("audio.pickle", "wb") as out:
    pickle.dump(audio, out)
"""


def use(project, **keys):
    # Upstream's layout, to compare with its package.
    keys = {"model.voice_frames": 0, "model.spread_text": False} | keys
    return use_speaking_case(project, "omnivoice", "demo", **keys)  # No test here asks the judge.


def changed(recipe, section, **keys):
    values = getattr(recipe.settings, section)
    values = values | keys if section == "model" else values.model_copy(update=keys)
    return load_recipe(recipe.settings.model_copy(update={section: values}), recipe._folder)


def collate(recipe, examples):
    return recipe.collate(examples, np.random.default_rng(0))


def mean_loss(recipe, model, batch):
    sums, weights = model(**batch.tensors), recipe.loss_weights(0)
    return sum(weights[name] * sums[name] / batch.counts[name] for name in sums)


@pytest.fixture(scope="module")
def opened(prepared, tmp_path_factory):
    project = use(prepared.copy(tmp_path_factory.mktemp("omnivoice") / "project")).prepare()
    recipe, examples = open_recipe(project)
    torch.manual_seed(0)
    model = recipe.build().eval()
    for matrix in (p for p in model.parameters() if p.ndim == 2):
        torch.nn.init.normal_(matrix, std=0.3)  # So that what a token attends to matters.
    export_in_process(project, recipe, model)
    return project, recipe, examples[::5], model


@pytest.fixture(scope="module")
def higgs(tmp_path_factory):
    """The released codec's class and rates, with few and random weights."""
    from transformers import DacFeatureExtractor, HiggsAudioV2TokenizerConfig
    from transformers import HiggsAudioV2TokenizerModel as Higgs

    ratios = dict.fromkeys(("downsampling_ratios", "upsampling_ratios"), (8, 5, 4, 2, 3))
    acoustic = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "hidden_size": 8, **ratios}
    semantic = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    semantic |= {"intermediate_size": 8, "conv_dim": [4] * 7, "num_conv_pos_embedding_groups": 1}
    config = HiggsAudioV2TokenizerConfig(
        acoustic_model_config={"model_type": "dac", **acoustic},
        semantic_model_config={"model_type": "hubert", **semantic},
        target_bandwidths=[2],
        codebook_dim=4,
    )
    torch.manual_seed(0)
    model, folder = Higgs(config), tmp_path_factory.mktemp("higgs")
    for quantizer in model.quantizer.quantizers:
        quantizer.codebook.embed.normal_()
    model.save_pretrained(folder)
    DacFeatureExtractor(sampling_rate=24_000, hop_length=960).save_pretrained(folder)
    return folder


def test_packed_and_padded_batches_give_the_packages_own_loss_and_gradient(opened):
    from omnivoice import OmniVoice

    project, recipe, examples, model = opened
    packed, padded = (collate(changed(recipe, "batch", pack=p), examples) for p in (True, False))
    assert (len(packed.tensors["tokens"]), len(padded.tensors["tokens"])) == (1, 5)
    stock = OmniVoice.from_pretrained(str(project.root / "data/models/cohere"), train=True)
    tokens, labels, is_audio, _, documents = padded.tensors.values()
    mask = (documents >= 0)[:, None, None].expand(-1, 1, documents.shape[1], -1)
    expected = stock(tokens.mT, is_audio, labels.mT, mask).loss
    (wanted,) = torch.autograd.grad(expected, stock.audio_embeddings.weight)
    for batch in (packed, padded):
        loss = mean_loss(recipe, model, batch)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        (gradient,) = torch.autograd.grad(loss, model.voice.audio_embeddings.weight)
        assert gradient.allclose(wanted, atol=1e-6)
    leaky = replace(packed, tensors=packed.tensors | {"documents": packed.tensors["documents"] * 0})
    loss = mean_loss(recipe, model, leaky)  # Its errors can cancel, unlike its gradient's.
    (gradient,) = torch.autograd.grad(loss, model.voice.audio_embeddings.weight)
    assert (gradient - wanted).norm() > 0.1 * wanted.norm()


def test_flex_attention_gives_the_dense_masks_loss(opened, monkeypatch):
    """Forward only: on a CPU it has no backward pass."""
    _, recipe, examples, model = opened
    batch = collate(changed(recipe, "train", attention="auto"), examples[:3])
    assert batch.tensors["documents"].shape[1] % 128 == 0 and batch.tensors["documents"].min() < 0
    with torch.no_grad():
        expected = mean_loss(recipe, model, collate(recipe, examples[:3])).item()
        monkeypatch.setattr(model, "uses_flex", lambda tokens: True)
        assert mean_loss(recipe, model, batch).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("bf16", [False, True])
def test_on_a_gpu_flex_attention_gives_the_dense_masks_gradient(opened, bf16):
    _, recipe, examples, model = opened
    batch = collate(changed(recipe, "train", attention="auto"), examples)
    batch, model = replace(batch, tensors=batch.to(torch.device("cuda"))), deepcopy(model).cuda()
    gradients = []
    for model.may_flex in (False, True):
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            loss = mean_loss(recipe, model.train(), batch)
        gradients += torch.autograd.grad(loss, model.voice.audio_embeddings.weight)
    dense, flex = gradients
    assert (flex - dense).norm() < (0.1 if bf16 else 0.01) * dense.norm()


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_a_sequence_is_the_one_that_the_packages_processor_makes(opened, dropout):
    from omnivoice.data.processor import OmniVoiceSampleProcessor

    project, recipe, examples, _ = opened
    keys = {"prompt_ratio": (0.3, 0.3), "mask_ratio": (1, 1), "condition_dropout": dropout}
    ours = changed(recipe, "model", **keys, language_shown=1, unprompted=0)
    tokenizer = open_export(project).model.text_tokenizer
    theirs = OmniVoiceSampleProcessor(tokenizer, 8, 16, *keys.values(), 1, 0, 0, 0)
    for example in examples:
        label = {"text": example.utterance.transcript, "language_id": example.utterance.language}
        audio = torch.from_numpy(recipe.features(example.audio)).T
        wanted, tensors = (
            theirs({"label": label, "audio_tokens": audio}),
            collate(ours, [example]).tensors,
        )
        assert tensors["tokens"][0].T.equal(wanted["input_ids"])
        assert tensors["labels"][0].T.equal(wanted["labels"])
        assert tensors["is_audio"][0].equal(wanted["audio_mask"])


def test_an_export_that_records_no_language_ids_keeps_the_codes_it_learnt(opened, tmp_path):
    from models.omnivoice.inference import LIMITS
    from models.omnivoice.inference import open_export as open_folder

    folder = shutil.copytree(export_of(opened[0]), tmp_path / "export")
    assert open_folder(folder, torch.device("cpu")).language_ids["ne"] == "npi"
    (folder / LIMITS).write_text('{"format_version": 1, "max_seconds": 10}')
    assert open_folder(folder, torch.device("cpu")).language_ids == {"or": "ory", "ar": "arb"}


def test_the_package_knows_every_built_in_language_by_the_code_it_is_given():
    from omnivoice.utils.lang_map import LANG_IDS

    from models.omnivoice.sequences import language_id

    assert {language_id(language.code) for language in Languages()} <= LANG_IDS


def test_with_higgs_the_stock_package_says_the_same_offline(project, higgs, run, tmp_path):
    recipe, examples = open_recipe(use(project, **{"model.codec": str(higgs)}).prepare())
    stored = FeatureShards(project.root / "data/features/cohere").read(examples[0].utterance.row)
    assert stored.shape == (len(examples[0].audio) // 960, 8) and stored.dtype == np.int16
    export = export_in_process(project, recipe, recipe.build())
    ours = say(open_export(project), "one two", "en", Sampling(4), 0)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    run("python", "-c", STOCK, export, (len(ours) + 1) / 24_000, cwd=tmp_path, env=offline)
    theirs = pickle.loads((tmp_path / "audio.pickle").read_bytes())
    assert theirs == pytest.approx(0.5 * ours / np.abs(ours).max(), abs=1e-5)

    for file in ("speechmill.json", "limits.json", "pace.json", "repertoire.json"):
        (export / file).unlink()  # What is left is laid out as the released model is.
    assert speak_to_file(str(export), "ନମସ୍କାର", "or", tmp_path / "said.wav", Sampling(2)) > 0


def test_a_checkpoint_keeps_its_weights_and_codec_and_gains_a_script(opened, project):
    source, recipe, examples, model = opened
    table = pq.read_table(project.root / "demo/small.parquet")
    texts = [[f"{text} வணக்கம்" for text in table["transcript"].to_pylist()]]
    table = table.drop_columns("transcript").append_column("transcript", texts)
    pq.write_table(table.slice(3), project.root / "demo/small.parquet")
    project.set("corpus.wrong_script", "keep")
    use(project, pretrained=str(source.root / "data/models/cohere")).prepare()
    tuned, _ = open_recipe(project)
    assert len(tuned._tokenizer.encode("வணக்கம்")) < len(recipe._tokenizer.encode("வணக்கம்")) / 3
    loss = mean_loss(tuned, tuned.build().eval(), collate(tuned, examples))
    assert loss.item() == pytest.approx(mean_loss(recipe, model, collate(recipe, examples)).item())


def test_a_language_model_becomes_the_backbone_and_gains_the_control_tokens(project, tmp_path):
    from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

    from speechmill.text.byte_bpe import train_byte_bpe

    tokenizer = Qwen2Tokenizer(**train_byte_bpe(Qwen2Tokenizer().backend_tokenizer, ["a"], 1))
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    stock = Qwen3ForCausalLM(Qwen3Config(vocab_size=len(tokenizer), **shape, **heads))
    stock.save_pretrained(folder := tmp_path / "qwen3"), tokenizer.save_pretrained(folder)
    recipe, _ = open_recipe(use(project, **{"model.backbone": str(folder)}).prepare())
    export_in_process(project, recipe, recipe.build())
    shutil.rmtree(folder)
    speaker = open_export(project)
    for name, tensor in stock.model.state_dict().items():
        assert speaker.model.llm.state_dict()[name][: len(tensor)].equal(tensor), name
    assert say(speaker, "एक", "hi", Sampling(2), 0).any()


def test_a_voice_leads_the_sequence_and_sets_the_pace(opened, tmp_path):
    project, recipe, (example, *_), _ = opened
    speaker, seen = open_export(project), []

    def look(_, __, given):
        seen.append(given["input_ids"][0].T[given["audio_mask"][0]])

    speaker.model.register_forward_pre_hook(look, with_kwargs=True)
    text, audio = example.utterance.transcript, example.audio
    said = say(speaker, text, "hi", Sampling(1), 0, Voice(audio, text))
    tokens, voice = seen[0], recipe.features(audio)
    assert tokens[: len(voice)].tolist() == voice.tolist() and (tokens[len(voice) :] == 16).all()
    assert len(said) == pytest.approx(len(audio), abs=320)
    soundfile.write(long := tmp_path / "long.wav", np.resize(audio, 21 * 16_000), 16_000)
    arguments = str(project.root / "data/models/cohere"), text, "hi", tmp_path / "a.wav", Sampling()
    with pytest.raises(UserError, match="--voice is too long: 21"):
        speak_to_file(*arguments, voice=long, voice_text=text)


def test_the_tiny_preset_speaks_after_a_voice_as_it_trains(opened, project):
    """With upstream's layout, a voice puts the text's words and frames where training had none."""
    tiny = resolve_entry({"recipe": "omnivoice", "evaluate": {"asr": "a"}}, None, "models.a").model
    recipe, examples = open_recipe(
        use(project, **{"model.voice_frames": tiny["voice_frames"]}).prepare()
    )
    export_in_process(project, recipe, recipe.build())
    speaker, seen, (example, other) = open_export(project), [], examples[:2]
    speaker.model.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["input_ids"][0].T.clone()), with_kwargs=True
    )
    text, language = example.utterance.transcript, example.utterance.language
    voices = [Voice(np.tile(other.audio, times), "one two " * times) for times in (1, 5)]
    for voice in (None, *voices):
        say(speaker, text, language, Sampling(1), 0, voice)
    masked = changed(recipe, "model", mask_ratio=(1, 1), condition_dropout=0)
    trained = collate(masked, [example]).tensors
    start = int((~trained["is_audio"][0]).sum())
    prompt = slice(start, start + tiny["voice_frames"])
    for tokens in (*seen, trained["tokens"][0]):
        assert tokens[:start].equal(trained["tokens"][0, :start])
        assert (tokens[prompt.stop :] == 16).all()
    assert len({len(tokens) for tokens in seen}) == 1
    assert all((tokens[prompt] < 16).all() for tokens in seen)
    assert {*map(tuple, seen[1][prompt].tolist())} <= {*map(tuple, recipe.features(other.audio))}
    assert (trained["labels"][0, : prompt.stop] == -100).all()
    slow, fast = (say(speaker, text, language, Sampling(1, speed=n), 0) for n in (1, 2))
    assert len(fast) == pytest.approx(len(slow) / 2, abs=640)


@pytest.mark.parametrize("voice_frames", [0, 8])
def test_spread_text_lies_over_its_frames_in_training_and_in_the_export(project, voice_frames):
    keys = {"model.voice_frames": voice_frames, "model.spread_text": True}
    recipe, (example, *_) = open_recipe(use(project, **keys).prepare())
    export_in_process(project, recipe, recipe.build())
    speaker, seen, utterance = open_export(project), [], example.utterance
    speaker.model.llm.register_forward_pre_hook(
        lambda _, __, given: seen.append(given["position_ids"]), with_kwargs=True
    )
    said = say(speaker, utterance.transcript, utterance.language, Sampling(1), 0)
    frames, ((spoken, without_text),) = len(said) // recipe._codec.shape.hop, seen
    as_long = replace(example, audio=np.zeros((frames, 2), np.int64))
    trained = collate(changed(recipe, "model", condition_dropout=0), [as_long]).tensors
    assert trained["positions"][0].equal(spoken)
    assert without_text.tolist() == [*range(len(spoken))]
    text = spoken[spoken != without_text].tolist()
    assert len(text) == len(recipe._tokenizer.encode(utterance.transcript).ids) + 2
    assert text == sorted(text) and [text[0], text[-1]] == spoken[[-frames, -1]].tolist()


def test_a_training_prompt_is_from_another_clip_of_the_same_speaker(opened):
    from models.omnivoice.voices import Voices

    voices = Voices(2, {"ann": {"a": [[1]] * 6, "b": [[2]] * 6}, "bob": {"c": [[3]] * 6}})
    utterance, rng = opened[2][0].utterance, np.random.default_rng(0)
    ann, bob = (replace(utterance, speaker=n, sample_id=i) for n, i in (("ann", "a"), ("bob", "c")))
    assert all(voices.draw(ann, rng).tolist() == [[2], [2]] for _ in range(10))
    assert voices.draw(bob, rng) is None


def test_a_voice_loses_the_quiet_around_it_and_a_useless_one_is_named(opened, tmp_path, capsys):
    project, _, (example, *_), _ = opened
    text, audio = example.utterance.transcript, example.audio
    hiss = 1e-4 * np.random.default_rng(0).standard_normal(32_000)

    def speak(waveform, voice_text=text):
        soundfile.write(voice := tmp_path / "voice.wav", waveform, 16_000)
        export, out = str(project.root / "data/models/cohere"), tmp_path / "a.wav"
        return speak_to_file(export, text, "hi", out, Sampling(1), 0, voice, voice_text)

    assert speak(np.concatenate([hiss, audio, hiss])) == pytest.approx(speak(audio), abs=0.25)
    assert "times as long" not in capsys.readouterr().err
    speak(np.tile(audio, 4), "ß")
    warnings = capsys.readouterr().err
    assert "times as long as --voice-text usually" in warnings and "had no 'ß'" in warnings
    for waveform, message in ((hiss, "is silent"), (np.sin(np.arange(50)), "is too short")):
        with pytest.raises(UserError, match=message):
            speak(waveform)


def test_higgs_gets_two_workers_a_gpu_and_a_fitted_codec_none(opened, higgs, monkeypatch):
    project, recipe, *_ = opened
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.chdir(project.root)
    neural = changed(recipe, "model", codec=str(higgs))
    assert [default_workers(r.settings, recipe._folder) for r in (recipe, neural)] == [None, 6]


def test_stored_tokens_follow_the_codec_when_a_new_corpus_refits_it(opened, tmp_path):
    project = opened[0].copy(tmp_path / "project")
    rows = pq.read_table(project.root / "demo/small.parquet")
    pq.write_table(rows.slice(3), project.root / "demo/small.parquet")  # English stays as it was.
    recipe, examples = open_recipe(project.prepare())
    shards = FeatureShards(project.root / "data/features/cohere")
    assert not recipe._codec.centres.equal(opened[1]._codec.centres)
    assert all((shards.read(e.utterance.row) == recipe.features(e.audio)).all() for e in examples)


def test_a_codec_of_another_kind_or_size_is_named(project, higgs, capsys):
    for keys, message in (
        ({"model.codec": "demo"}, "model.codec: demo is not a Higgs audio tokenizer"),
        ({"model.codec": str(higgs), "model.codebook_weights": [1]}, "and the codec 8 codebooks"),
    ):
        with pytest.raises(SystemExit):
            use(project, **keys).prepare()
        assert message in capsys.readouterr().err


def test_the_full_preset_is_the_released_shape_with_its_recipes_settings(opened, higgs):
    entry = {"recipe": "omnivoice", "preset": "full", "evaluate": {"asr": "judge"}}
    full = resolve_entry(entry, None, "models.omnivoice")
    assert (full.batch.pack, full.batch.max_tokens, full.features.precompute) == (True, 8192, True)
    assert full.model["codec"] == "eustlb/higgs-audio-v2-tokenizer"
    assert [*full.model["codebook_weights"]] == [8, 8, 6, 6, 4, 4, 2, 2]
    expected = {
        "steps": 300_000,
        "optimizer": "adamw",
        "learning_rate": 1e-4,
        "schedule": "cosine",
        "warmup_ratio": 0.03,
        "weight_decay": 0.01,
        "clip_norm": 1,
        "checkpoint_minutes": 25,
    }
    assert {key: getattr(full.train, key) for key in expected} == expected

    blank = full.model_copy(update={"model": full.model | {"backbone": None, "codec": str(higgs)}})
    recipe = load_recipe(blank, opened[1]._folder)
    with torch.device("meta"):
        voice = recipe.build().voice
        voice.llm.resize_token_embeddings(151_936, mean_resizing=False)
    assert voice.llm.num_parameters() == pytest.approx(0.6e9, rel=0.01)
    assert (voice.config.num_audio_codebook, voice.config.audio_vocab_size) == (8, 1025)
