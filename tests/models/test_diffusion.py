import json
import shutil
from contextlib import chdir
from dataclasses import replace
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import yaml
from torch.nn.utils.rnn import pad_sequence

from speechmill.audio.features import length_mask
from speechmill.audio.reader import read_file
from speechmill.audio.spectrogram import Mel, at_full_scale
from speechmill.base.errors import UserError
from speechmill.base.paths import CACHE, CORPUS, ROOT
from speechmill.corpus.speakers import Speakers
from speechmill.corpus.store import Corpus
from speechmill.evaluation.synthesis.roundtrip import say
from speechmill.inference.speak import speak_to_file
from speechmill.modeling.pretrained import fetch_pretrained
from speechmill.params.entry import resolve_entry
from speechmill.params.recipes import import_from, recipe_folder
from speechmill.recipe import load_recipe
from speechmill.synthesis import Sampling
from speechmill.training.model import build_model, merge_lora
from tests.models.opened import export_in_process, open_export, open_recipe, use_speaking_case

T5 = "google-t5/t5-small"
VOCOS = {
    "feature_extractor": {
        "class_path": "vocos.feature_extractors.MelSpectrogramFeatures",
        "init_args": {"sample_rate": 24000, "n_fft": 1024, "hop_length": 256, "n_mels": 100},
    },
    "backbone": {
        "class_path": "vocos.models.VocosBackbone",
        "init_args": {"input_channels": 100, "dim": 16, "intermediate_dim": 24, "num_layers": 2},
    },
    "head": {
        "class_path": "vocos.heads.ISTFTHead",
        "init_args": {"dim": 16, "n_fft": 1024, "hop_length": 256},
    },
}


def use(project, **keys):
    return use_speaking_case(project, "diffusion", "demo", **keys)  # No test here asks the judge.


def part(name):
    return import_from(recipe_folder("diffusion", None, "recipe"), name)


@pytest.fixture(scope="module")
def opened(prepared, tmp_path_factory):
    """Its longest English clip is of "ann", and its other English ones of "bob". Hindi's name no
    speaker. One transcript has more sounds than its clip has room for."""
    project = use(prepared.copy(tmp_path_factory.mktemp("diffusion") / "project"))
    rows = pq.read_table(project.root / "demo/small.parquet").sort_by("duration_s").to_pylist()
    for row in rows:
        row["speaker"] = "bob" if row["language"] == "en" else None
    short, *_, long = (row for row in rows if (row["language"], row["split"]) == ("en", "train"))
    long["speaker"], short["sample_id"] = "ann", "hurried"
    short["transcript"] = "six " * int(short["duration_s"] * 13)
    pq.write_table(pa.Table.from_pylist(rows), project.root / "demo/small.parquet")
    project.run_stages("inventory", "clean", "index").prepare()
    return project, *open_recipe(project)


@pytest.fixture(scope="module")
def speaker(opened):
    """With no weight left at zero, so that every input shows."""
    torch.manual_seed(0)
    model = opened[1].build().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    return opened[1].speaker(model)


def test_the_alignment_is_the_best_of_all_monotonic_ones():
    torch.manual_seed(0)
    scores, lengths = torch.randn(40, 5, 9), torch.randint(1, 6, (40,))
    needed, frames = torch.rand(40, 5) < 0.6, lengths + torch.randint(0, 5, (40,))
    found = part("alignment").best_durations(scores, needed, lengths, frames)
    for row, (count, end) in enumerate(zip(lengths.tolist(), frames.tolist(), strict=True)):
        totals, score = {}, scores[row].tolist()
        for cuts in combinations_with_replacement(range(end + 1), count - 1):
            spans = [*enumerate(pairwise([0, *cuts, end]))]
            if all(b > a or not needed[row, n] for n, (a, b) in spans):
                durations = tuple(b - a for _, (a, b) in spans)
                totals[durations] = sum(sum(score[n][a:b]) for n, (a, b) in spans)
        assert found[row].tolist() == [*max(totals, key=totals.get)] + [0] * (5 - count)


def test_before_anything_is_learnt_sounds_share_the_loud_frames_alike():
    mel = torch.cat([torch.full((30, 4), -4.6), torch.zeros(40, 4), torch.full((10, 4), -4.6)])
    given = torch.zeros(1, 4, 4), torch.ones(1, 4).bool(), torch.tensor([4]), mel[None]
    progress = part("alignment").progress_of(mel)[None]
    durations = part("alignment").align(*given, torch.tensor([80]), progress)
    assert durations[0].tolist() == pytest.approx([40, 10, 10, 20], abs=2)


def test_the_means_learn_where_sounds_and_pauses_lie():
    """Each of four sounds has a spectrum of its own. Symbol 0 is a pause, which is often absent."""
    alignment, rng = part("alignment"), np.random.default_rng(0)
    spectra = rng.normal(size=(5, 16)) - 6 * (np.arange(5) == 0)[:, None]
    symbols = np.array([[0, *np.insert(rng.permutation(4) + 1, 2, 0), 0] for _ in range(32)])
    true = np.where(symbols, rng.integers(3, 12, (32, 7)), rng.choice([0, 6], (32, 7)))
    clips = [spectra[row.repeat(spans)] for row, spans in zip(symbols, true, strict=True)]
    mels = [torch.tensor(clip + rng.normal(0, 0.3, clip.shape)).float() for clip in clips]
    cues, progress = (
        pad_sequence([*map(of, mels)], True) for of in (alignment.cues_of, alignment.progress_of)
    )
    ids, model, frames = torch.tensor(symbols), alignment.Means(5), torch.tensor(true.sum(1))
    optimizer, needed = (
        torch.optim.Adam(model.parameters(), 0.02),
        (ids > 0).repeat_interleave(2, 1),
    )
    for _ in range(40):
        means = model(ids, ids > 0)
        found = alignment.align(means, needed, torch.full((32,), 14), cues, frames, progress)
        spread = means.flatten(0, 1).repeat_interleave(found.flatten(), 0)
        (spread - cues[length_mask(frames, cues.shape[1])]).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
    misses = abs(found.cumsum(1)[:, 1::2].numpy() - true.cumsum(1))
    assert (misses <= 1).mean() > 0.95


@pytest.mark.parametrize("hz", [70, 120, 230, 440])
def test_the_pitch_of_a_gliding_voice_is_found_and_noise_has_none(hz):
    mel, glide = Mel.for_griffin_lim(24_000, 60, 80), np.linspace(hz, 1.2 * hz, 24_000)
    voice = sum(np.sin(2 * np.pi * n * glide.cumsum() / 24_000) / n for n in range(2, 12))
    noise = 0.1 * np.random.default_rng(0).standard_normal(36_000)
    waveform = (np.pad(voice, (0, 12_000)) + noise).astype(np.float32)
    pitch, voiced = part("pitch").track_pitch(waveform, mel).T
    assert 180 * np.exp(pitch[3:57] / 4) == pytest.approx(glide[::400][3:57], rel=0.015)
    assert voiced[3:57].all() and not voiced[64:].any()
    assert not part("pitch").track_pitch(np.zeros(10, np.float32), mel).any()


@pytest.mark.parametrize(("n_fft", "hop"), [(1200, 400), (1024, 256), (960, 255)])
def test_the_matrix_transform_is_pytorchs_and_its_inverse_undoes_it(n_fft, hop):
    stft, samples = part("stft").Stft(n_fft, hop), torch.randn(7, hop)
    window = torch.hann_window(n_fft)
    theirs = torch.stft(
        samples.flatten(), n_fft, hop, window=window, pad_mode="constant", return_complex=True
    )
    assert torch.complex(*stft(samples)).allclose(theirs.T[:7], atol=1e-3)
    assert stft.inverse(stft(samples)).allclose(samples, atol=1e-3)


def test_the_vocoder_gives_real_speech_its_spectrogram_and_its_pitch_back(real_data):
    mel, track = Mel.for_griffin_lim(24_000, 60, 80), part("pitch").track_pitch
    audio = read_file(min(real_data.rglob("librispeech/**/*.flac")), 24_000)[:72_000]
    wanted, pitch = mel.of(at_full_scale(audio)), torch.from_numpy(track(audio, mel))
    torch.manual_seed(0)
    vocoder = part("source_filter").SourceFilter(mel)
    said = vocoder(wanted, pitch, torch.randn(len(wanted), 400)).numpy()[: len(audio)]
    assert (mel.of(said).exp() - wanted.exp()).norm() < 0.25 * wanted.exp().norm()
    misses = (torch.from_numpy(track(said, mel)) - pitch)[pitch[:, 1] == 1].abs()
    assert misses[:, 0].median() < 0.04 and misses[:, 1].mean() < 0.1  # 0.04 is 1% of the pitch.


def test_the_flow_carries_noise_to_a_gaussian_around_its_estimate(opened):
    """Untrained, its estimate is the outline, and the exact flow has a spread of 0.3."""
    flow, zero = opened[1].build().requires_grad_(False), torch.zeros(1, dtype=torch.long)
    outline, noise = torch.randn(2, 1, 9, 16)
    given = part("model").Frames(torch.zeros(1, 9, 32), outline, torch.zeros(1, 9, 2))
    mel = noise
    for time in torch.arange(200)[:, None] / 200:
        mel = mel + flow.velocity(mel, time, given, zero + 9, zero, zero.bool()) / 200
    assert mel.allclose(outline + 0.3 * noise, atol=0.02)


def test_without_its_text_the_flow_is_told_only_the_pitch_and_the_speaker(speaker):
    rng = np.random.default_rng(0)
    shared = {"mel": rng.random((9, 16), "f"), "pitch": rng.random((9, 2), "f")}
    shared |= {"time": np.float32([0.5]), "speaker": np.array([1])}
    texts = [
        {"states": rng.random((9, 32), "f"), "outline": rng.random((9, 16), "f")} for _ in "ab"
    ]
    (told, free), (other, also_free) = (speaker.run("flow", shared | text) for text in texts)
    assert free == pytest.approx(also_free, abs=1e-6) and told != pytest.approx(other, abs=1e-2)
    assert say(speaker, "", "en", Sampling(2), 0).any()


def test_a_clip_too_short_for_its_text_is_counted_and_named_and_teaches_nothing(opened):
    project, recipe, examples = opened
    report = json.loads((project.root / "data/tokenizers/cohere/report.json").read_text())
    ((heading, found),) = report["findings"].items()
    assert "too short for their text" in heading
    assert found == {"count": 1, "sample_ids": ["hurried"]}
    (short,) = (example for example in examples if example.utterance.sample_id == "hurried")
    one_frame = replace(short, audio=short.audio[:9])
    batch = recipe.collate([short, one_frame], np.random.default_rng(0))
    assert not any(batch.counts.values()) and not any(recipe.build()(**batch.tensors).values())


def test_each_speaker_has_a_voice_and_each_language_its_default(opened, speaker):
    _, recipe, examples = opened
    assert sorted(speaker.speakers[:2]) == ["bob", "unnamed"] and speaker.speakers[2:] == ["ann"]
    numbers = recipe.collate(examples, np.random.default_rng(0)).tensors["speakers"]
    names = [example.utterance.speaker or "unnamed" for example in examples]
    assert [speaker.speakers[number - 1] for number in numbers] == names

    def said(text, language, name):
        return say(speaker, text, language, Sampling(1, speaker=name), 0).tolist()

    assert said("six", "en", None) == said("six", "en", "bob") != said("six", "en", "ann")
    assert said("एक", "hi", None) == said("एक", "hi", "unnamed") != said("एक", "hi", "bob")


def test_a_warm_start_keeps_its_speakers_numbers_and_adds_new_ones(opened):
    with chdir(opened[0].root):
        corpus = Corpus.open(CORPUS, root=ROOT, cache=CACHE)
    known = Speakers(["eve", "ann"], {"en": "eve"}).with_those_of(corpus, 4)
    assert known.names[:2] == ["eve", "ann"] and {*known.names[2:]} == {"bob", "unnamed"}
    assert known.defaults == {"en": "eve", "hi": "unnamed"}
    assert "ann" not in Speakers().with_those_of(corpus, 2).names


def test_an_unknown_speaker_is_named_and_gives_no_audio(opened, tmp_path):
    project, recipe, _ = opened
    export = str(export_in_process(project, recipe, recipe.build()))
    with pytest.raises(UserError, match=r'no speaker "anne"; did you mean "ann"\?'):
        speak_to_file(export, "one", "en", tmp_path / "a.wav", Sampling(speaker="anne"))
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("speed", [0.5, 1.5, 3])
def test_speed_sets_the_length(speaker, speed):
    plain, other = (say(speaker, "six two " * 5, "en", Sampling(1, speed=x), 0) for x in (1, speed))
    assert len(other) * speed == pytest.approx(len(plain), rel=0.02)


def test_the_full_preset_builds_and_trains_with_muon(opened):
    entry = {"recipe": "diffusion", "preset": "full", "evaluate": {"asr": "judge"}}
    full = resolve_entry(entry, None, "models.diffusion")
    assert (full.model["vocoder"], full.train.optimizer) == ("charactr/vocos-mel-24khz", "muon")
    recipe = load_recipe(full, opened[1]._folder)
    with torch.device("meta"):
        assert sum(p.numel() for p in recipe.build().parameters()) == pytest.approx(410e6, rel=0.02)


def test_lora_and_bf16_train_it_and_it_refuses_a_voice(project, tmp_path):
    recipe, examples = open_recipe(use(project, **{"train.lora": {"rank": 2}}).prepare())
    model, tensors = (
        build_model(recipe),
        recipe.collate(examples[:3], np.random.default_rng(0)).tensors,
    )
    with torch.autocast("cpu", torch.bfloat16):
        halved = model(**tensors)["flow"]
    halved.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    merge_lora(model)
    assert model(**tensors)["flow"].item() == pytest.approx(halved.item(), rel=0.02)
    soundfile.write(voice := tmp_path / "voice.wav", examples[0].audio, 16_000)
    export, out = str(export_in_process(project, recipe, model)), tmp_path / "said.wav"
    with pytest.raises(UserError, match="a diffusion model cannot copy a voice"):
        speak_to_file(export, "one", "en", out, Sampling(), voice=voice, voice_text="two")


@pytest.mark.slow
def test_t5_reads_the_text_as_it_does_in_transformers_and_goes_into_the_export(
    project, judge, run, tmp_path, capsys
):
    from transformers import AutoTokenizer, T5EncoderModel

    use_speaking_case(project, "diffusion", judge, **{"model.text_encoder": T5})
    with pytest.raises(SystemExit):
        project.prepare()
    assert "of the tokens of hi are unknown" in capsys.readouterr().err

    project.set("models.cohere.tokenizer.max_unknown_rate", 1).prepare()
    project.set_train(groups={"text_encoder": {"frozen": True}}, steps=1).train()
    speaker, stock = open_export(project), T5EncoderModel.from_pretrained(fetch_pretrained(T5))
    ids = AutoTokenizer.from_pretrained(fetch_pretrained(T5))(
        "nine four", return_tensors="pt"
    ).input_ids
    assert speaker.tokenizer.encode("nine four").ids == ids[0].tolist()
    ours = speaker.run.modules["text"].flow.encoder(ids, torch.tensor([ids.shape[1]]))
    assert ours.allclose(stock(ids).last_hidden_state, atol=1e-6)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    flags = "--language", "en", "--out", "said.wav", "--steps", 2
    run("speechmill", "speak", "data/models/cohere", "nine", *flags, cwd=project.root, env=offline)
    assert soundfile.info(project.root / "said.wav").frames > 0


def test_griffin_lim_gives_real_speech_its_spectrogram_back(real_data):
    mel = Mel.for_griffin_lim(16_000, 100, 80)
    wanted = mel.of(read_file(min(real_data.rglob("librispeech/**/*.flac")), 16_000)[:48_000]).exp()
    torch.manual_seed(0)
    assert (mel.of(mel.griffin_lim(wanted.log())).exp() - wanted).norm() < 0.12 * wanted.norm()


@pytest.mark.omnivoice
def test_vocos_gives_what_its_own_package_does_and_goes_into_the_export(project):
    from vocos import Vocos

    (folder := project.root / "vocos").mkdir()
    config = yaml.safe_load(yaml.safe_dump(VOCOS))
    for part in ("feature_extractor", "head"):
        config[part]["init_args"]["padding"] = "center"
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    stock = Vocos.from_hparams(folder / "config.yaml")
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    torch.save(stock.state_dict(), folder / "pytorch_model.bin")
    recipe, examples = open_recipe(use(project, **{"model.vocoder": str(folder)}).prepare())
    export_in_process(project, recipe, recipe.build())
    shutil.rmtree(folder)

    speaker, audio = open_export(project), examples[0].audio
    vocos = speaker.run.modules["vocoder"].vocoder
    theirs = stock.feature_extractor(torch.from_numpy(audio)[None])
    assert vocos.mel.of(audio).exp().allclose(theirs[0].T.exp(), atol=2e-3, rtol=1e-3)
    with torch.no_grad():
        assert vocos(theirs[0].T) == pytest.approx(stock.decode(theirs)[0].numpy(), abs=1e-5)
    assert speaker.sample_rate == 24_000 and say(speaker, "one", "en", Sampling(2), 0).any()


@pytest.mark.parametrize(
    ("key", "message"),
    [("vocoder", "is not a Vocos model"), ("text_encoder", "is not a text encoder")],
)
def test_a_folder_of_another_kind_is_named_before_training(project, capsys, key, message):
    with pytest.raises(SystemExit):
        use(project, **{f"model.{key}": "demo"}).prepare()
    assert f"model.{key}: demo {message}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "key"),
    [("diffusion", "vocoder"), pytest.param("omnivoice", "codec", marks=pytest.mark.omnivoice)],
)
def test_an_unreachable_vocoder_or_codec_is_named_by_the_first_stage(
    project, tmp_path, recipe, key
):
    use_speaking_case(project, recipe, "demo", **{f"model.{key}": "owner/absent"})
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    output = project.command("python", "stages/inventory.py", fails=True, env=offline)
    assert f"models.cohere.model.{key}: owner/absent could not be fetched" in output
