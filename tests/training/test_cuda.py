"""What matters only on a GPU. The tests that need one are skipped without it."""

import copy
import json
import math
import re
import sys
from contextlib import chdir
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.train import merged
from benchmarks.train_project import PATHS, write_project
from speechmill.batching.buckets import read_probed_sizes
from speechmill.params.entry import resolve_entry
from speechmill.recipe import load_recipe
from speechmill.training import step
from speechmill.training.data import Data
from speechmill.training.job import Job
from speechmill.training.model import build_model
from speechmill.training.state import State
from speechmill.training.world import join

pytestmark = pytest.mark.slow
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

STACK = {"layers": 2, "width": 32, "heads": 2, "feed_forward": 64}
SHRUNK = {
    "model": {"mel_bins": 16, "subsampling_channels": 4, "encoder": STACK, "decoder": STACK},
    "tokenizer": {"vocab_size": 256},
    "batch": {"auto": False, "max_seconds": 30},
    "train": {"processes": 1, "micro_batches": 2, "workers": 0},
}


def full_preset(**entry):
    """Every switch of the `full` preset, on a small model with random weights."""
    base = {"recipe": "cohere", "preset": "full", "pretrained": None, **SHRUNK}
    return resolve_entry(merged(base, entry), None, "test")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The benchmark's project, since a GPU node may lack the pipeline's dependencies."""
    with chdir(path := tmp_path_factory.mktemp("project")):
        write_project(full_preset(), 16)
    return path


@pytest.fixture
def start(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda **train: Training(full_preset(train=train))


class Training:
    def __init__(self, settings):
        world, recipe = join(settings.train), load_recipe(settings, PATHS.tokenizer)
        self.state = State(recipe, build_model(recipe), world)
        self.batches = Data(Job(PATHS.name, settings, "", ""), recipe, world).training(0)
        self.next_batches()

    def next_batches(self):
        self.micro_batches = dict(enumerate(islice(self.batches, 2)))

    def step(self):
        """On the same batches each time, and at the full rate."""
        counts = {"text": sum(micro.counts["text"] for micro in self.micro_batches.values())}
        self.state.strategy.optimizer.set_rates(self.state.progress.step, 1.0)
        result = step.train_step(self.state, self.micro_batches, counts, reload=None)
        self.state.progress.step += 1
        return result

    def accumulate(self):
        """All that a step does before its one wait for the device."""
        self.state.statistics.begin()
        return step._accumulate(
            self.state, list(self.micro_batches.items()), self.micro_batches, {"text": 1.0}
        )


class HostReads(TorchDispatchMode):
    """Names the operators for which the host would have to wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found, self.seen = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(name := operator.overloadpacket.__name__)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if name.startswith("index") and isinstance(args[1], list | tuple):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        if waits:
            self.found.add(name)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("read", [bool, torch.nonzero, lambda x: x[x > 0], torch.unique])
def test_the_check_for_host_reads_finds_them(read):
    with HostReads() as reads:
        read(torch.ones(1))
    assert reads.found


def test_the_full_presets_micro_batches_never_read_a_value_on_the_host(start, monkeypatch):
    training = start(device="cpu")
    for method in ("tolist", "numpy", "cpu"):  # On a CPU these reach no operator.
        monkeypatch.setattr(torch.Tensor, method, lambda *_, m=method: pytest.fail(f"called {m}"))
    with HostReads() as reads:
        training.accumulate()
    assert {"_fft_r2c", "rand", "convolution_backward"} <= reads.seen
    assert not reads.found


def test_sharing_the_relative_positions_keeps_the_stock_models_gradients(start):
    training = start(device="cpu", dropout=0, activation_checkpointing=False)
    fullest = max(training.micro_batches.values(), key=lambda micro: len(micro.utterances))
    ours, tensors = training.state.model.eval(), fullest.batch.tensors
    stock = copy.deepcopy(ours)
    stock.asr = type(ours.asr)(ours.asr.config).eval()
    stock.asr.load_state_dict(ours.asr.state_dict())
    assert len(tensors["audio"]) > 1
    for model in (ours, stock):
        model(**tensors)["text"].backward()
    for name, parameter in ours.named_parameters():
        if parameter.requires_grad:
            expected = stock.get_parameter(name).grad
            torch.testing.assert_close(parameter.grad, expected, rtol=1e-3, atol=1e-4, msg=name)


@needs_gpu
def test_a_micro_batch_never_waits_for_the_gpu(start):
    training = start()
    training.step()  # The first pass sets up cuFFT and cuDNN.
    training.next_batches()
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = training.accumulate()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_has_the_cpus_loss_and_learns_in_fp32_weights(start, precision):
    plain = {"dropout": 0, "spec_augment": {"frequency_masks": 0, "time_masks": 0}}
    expected = start(device="cpu", precision="fp32", **plain).step().losses["total"]
    training = start(precision=precision, learning_rate=3e-3, **plain)
    results = [training.step() for _ in range(40)]  # fp16 spends some on finding its scale.
    assert results[0].losses["total"] == pytest.approx(expected, rel=0.02)
    assert results[-1].losses["total"] < 0.9 * expected
    assert math.isfinite(results[-1].gradient_norm)
    kept = [*training.state.model.parameters(), *training.state.ema.tensors.values()]
    assert {(tensor.dtype, tensor.device.type) for tensor in kept} == {(torch.float32, "cuda")}


@needs_gpu
def test_adamw_is_fused_and_keeps_its_state_on_the_gpu(start):
    training = start()
    training.step()
    (adamw,) = training.state.strategy.optimizer.parts
    assert all(group["fused"] for group in adamw.param_groups)
    assert {t.device.type for moments in adamw.state.values() for t in moments.values()} == {"cuda"}


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_arrive_pinned(start, workers):
    for micro in start(workers=workers).micro_batches.values():
        assert all(tensor.is_pinned() for tensor in micro.batch.tensors.values())


@needs_gpu
def test_steps_at_the_probed_sizes_fill_the_gpus_budget_and_stay_within_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = full_preset(batch={"auto": True, "max_seconds": None, "memory_gb": 0.4})
    write_project(settings, 4000)
    assert read_probed_sizes(PATHS.buckets / "fit.json").sizes[-1][-1] > 0
    training = Training(settings)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(10):
        training.step()
        training.next_batches()
    assert 0.1e9 < torch.cuda.max_memory_allocated() <= 0.4e9


@pytest.mark.cluster
def test_the_gpu_benchmark_runs_without_the_pipelines_dependencies(run, tmp_path):
    absent = "dvc prefect mlflow polars numba lhotse accelerate librosa boto3 dask peft"
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({absent.split()}))"
    )
    entry = merged(
        SHRUNK,
        {
            "batch": {"auto": True, "max_sequence": 400},
            "train": {"device": "auto", "workers": 1, "peak_tflops": 0.01},
        },
    )
    done = run(
        *(sys.executable, "-m", "benchmarks.train", "--gpu", "--utterances", 12),
        *("--sides", "speechmill", "trainer", "lhotse", "--entry", json.dumps(entry)),
        cwd=Path(__file__).parents[2],
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert "skipped: no accelerate" in done.stdout
    assert "skipped: no lhotse" in done.stdout
    mfu, waiting = map(float, re.findall(r"(?:MFU|for data): ([\d.]+)%", done.stdout))
    assert mfu > 0
    assert 0 <= waiting < 100
