"""The rehearsed peak beside what PyTorch's allocator gives to real steps on real audio."""

from collections import Counter

import pytest

from speechmill.base.files import write_json
from speechmill.batching.loader import Batches, Request
from speechmill.modeling.no_weights import NO_WEIGHTS
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe
from speechmill.training.memory import cpu_peak
from speechmill.training.meter import GPUS
from speechmill.training.model import build_model
from speechmill.training.rehearsal.measure import measure, open_plan
from speechmill.training.state import State
from speechmill.training.step import train_step
from speechmill.training.world import World

JUDGE = {"evaluate": {"asr": "owner/judge"}}
WHISPER = {"mel_bins": 32, "layers": 2, "width": 128, "heads": 4, "feed_forward": 256, "window": 4}
WAV2VEC2 = {"model_type": "wav2vec2", "num_hidden_layers": 2, "hidden_size": 128}
WAV2VEC2 |= {"num_attention_heads": 4, "intermediate_size": 512, "conv_dim": [16] * 7}
WAV2VEC2 |= {"feat_extract_norm": "layer", "num_conv_pos_embeddings": 16}
ENTRIES = [
    pytest.param({"recipe": "cohere", "batch": {"max_seconds": 12}}, id="cohere"),
    pytest.param({"recipe": "qwen"}, id="qwen"),
    pytest.param({"recipe": "whisper", "pretrained": None, "model": WHISPER}, id="whisper"),
    pytest.param({"recipe": "ctc", "model": {"decoder": "greedy"}}, id="ctc"),
    pytest.param({"recipe": "diffusion", **JUDGE}, id="diffusion"),
    pytest.param({"recipe": "parakeet"}, id="parakeet"),
    pytest.param({"recipe": "omnivoice", **JUDGE}, id="omnivoice", marks=pytest.mark.omnivoice),
]


def real_peak(settings, measured, corpus, tokenizer):
    """Of the model's making, and of enough epochs to reach a long run's peak: that comes when the
    largest batch follows another in its step, and each epoch shuffles their order."""
    recipe = load_recipe(settings, tokenizer)
    plan = open_plan(settings, measured.sample.inputs, None)
    batches = Batches(corpus, recipe.collate, recipe.sample_rate)

    def train():
        state = State(recipe, build_model(recipe), World())
        state.progress.step = 100  # No group is frozen any more.
        for step in range(8 * plan.steps_per_epoch):
            micros = {slot: batches[Request(rows, 0)] for slot, rows in enumerate(plan.step(step))}
            counts = Counter()
            for micro in micros.values():
                counts.update(micro.counts)
            train_step(state, micros, counts, None)

    return cpu_peak(train)


@pytest.mark.cluster
@pytest.mark.parametrize("entry", ENTRIES)
def test_the_rehearsed_peak_is_within_15_percent_of_a_real_steps(entry, corpus, tmp_path):
    if entry["recipe"] == "ctc":
        write_json(tmp_path / "encoder/config.json", WAV2VEC2)
        (tmp_path / "encoder" / NO_WEIGHTS).touch()
        entry = entry | {"pretrained": str(tmp_path / "encoder")}
    settings = resolve_entry(
        entry | {"train": {"precision": "fp32", "augment": False}}, None, "entry"
    )
    measured = measure(settings, corpus, tmp_path, GPUS["H200"], as_gpu=False)
    real = real_peak(settings, measured, corpus, tmp_path / "tokenizer")
    print(f"{settings.recipe}: {measured.peak_bytes / 1e6:.1f} MB, really {real / 1e6:.1f} MB")
    assert measured.peak_bytes == pytest.approx(real, rel=0.15)
    assert measured.idle_bytes < 0.9 * real  # Or the passes would hardly count.
