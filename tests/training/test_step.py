"""One step, against plain PyTorch."""

import copy
from contextlib import chdir

import numpy as np
import pytest
import torch

from speechmill.recipe import load_recipe
from speechmill.training.data import Data
from speechmill.training.model import build_model, reseed
from speechmill.training.muon import Muon
from speechmill.training.state import State
from speechmill.training.step import train_step
from speechmill.training.world import World


class Trainer:
    def __init__(self, project):
        job = project.job()
        with chdir(project.root):
            self.recipe = load_recipe(job.settings, job.paths.tokenizer.absolute())
            self.data = Data(job, self.recipe, World())
            self.batches = self.data.training(0)
            model = build_model(self.recipe)
            self.plain = copy.deepcopy(model)
            self.state = State(self.recipe, model, World())

    def step(self):
        self.micro_batches = {slot: next(self.batches) for slot in self.data.slots}
        counts = {
            k: sum(m.counts[k] for m in self.micro_batches.values())
            for k in self.micro_batches[0].counts
        }
        rates = self.state.strategy.optimizer.set_rates(self.state.progress.step, 1.0)
        result = train_step(self.state, self.micro_batches, counts, self.data.batches.__getitem__)
        self.state.progress.step += 1
        return result, counts, rates

    def changed(self):
        before = dict(self.plain.named_parameters())
        return {n for n, p in self.state.model.named_parameters() if not p.equal(before[n])}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_equals_plain_pytorch_with_sums_over_the_whole_steps_counts(project, checkpointing):
    project.set_train(clip_norm=0.5, weight_decay=0.1, batch_norm="batch")
    trainer = Trainer(project.set_train(activation_checkpointing=checkpointing))
    result, counts, _ = trainer.step()
    assert (
        trainer.micro_batches[0].counts != trainer.micro_batches[1].counts
    )  # Else a mean of means would pass.

    model, loss = trainer.plain, 0
    for micro in trainer.micro_batches.values():
        reseed(micro.request.seed, torch.device("cpu"))
        sums = model(**micro.batch.tensors)
        loss = loss + sums["text"] / counts["text"] + 0.3 * sums["ctc"] / counts["ctc"]
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    torch.optim.AdamW(groups, lr=0.002, betas=(0.9, 0.98), eps=1e-4).step()

    assert result.losses["total"] == pytest.approx(loss.item(), rel=1e-5)
    assert result.gradient_norm == pytest.approx(norm.item(), rel=1e-5) and norm > 0.5
    # With BatchNorm's statistics, which two passes in slot order have moved twice.
    torch.testing.assert_close(trainer.state.model.state_dict(), model.state_dict())


@pytest.mark.parametrize(("batch_norm", "told"), [("batch", True), ("fixed", False)])
def test_with_fixed_batch_norm_a_clip_learns_nothing_of_its_batch(project, batch_norm, told):
    masks = {"frequency_masks": 0, "time_masks": 0}
    trainer = Trainer(project.set_train(batch_norm=batch_norm, dropout=0.0, spec_augment=masks))
    trainer.step()
    model = trainer.state.model.eval().train()  # As after an evaluation.
    for name, buffer in model.named_buffers():
        if "running" in name:
            assert buffer.equal(trainer.plain.get_buffer(name)) != told
    assert any(name.endswith("conv.norm.weight") for name in trainer.changed())

    audio, lengths = torch.randn(2, 16_000), torch.tensor([8000, 16_000])
    alone = model.encode(audio[:1, :8000], lengths[:1]).last_hidden_state[0]
    together = model.encode(audio, lengths).last_hidden_state[0, : len(alone)]
    assert torch.allclose(alone, together, atol=1e-4) != told


def test_groups_have_their_rates_and_freeze_for_good_or_until_a_step(project):
    groups = {
        "front_end": {"frozen": True},
        "encoder": {"learning_rate": 0.01, "layer_decay": 0.5, "frozen_until": 1},
    }
    trainer = Trainer(project.set_train(groups=groups))
    assert trainer.step()[2]["encoder"] == 0
    assert trainer.changed() and not any(".encoder." in name for name in trainer.changed())
    assert trainer.step()[2] | {"other": 0} == {
        "encoder": 0.01,
        "positions": 0.002,
        "vocabulary": 0.002,
        "decoder": 0.002,
        "other": 0,
    }
    assert not any("subsampling" in name for name in trainer.changed())
    # Adam's first update moves a weight with a clear gradient by nearly its rate.
    moved = [
        (ours.norm_out.bias - theirs.norm_out.bias).abs().max().item()
        for ours, theirs in zip(
            *(m.asr.model.encoder.layers for m in (trainer.state.model, trainer.plain)), strict=True
        )
    ]
    assert moved == pytest.approx([0.005, 0.01], rel=0.1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_keeps_fp32_weights_and_average_so_small_updates_count(project, precision):
    trainer = Trainer(project.set_train(precision=precision, learning_rate=1e-5, ema_decay=0.999))
    trainer.state.progress.step = 10**6  # Past the average's warm-up.
    trainer.state.progress.loss_scaled_at = 10**6
    name = "asr.model.decoder.norm.weight"  # Ones: bf16 would round a change of 1e-5 away.
    for _ in range(30):
        result, *_ = trainer.step()
        assert not result.faulty_slots
        if trainer.state.ema.tensors[name].ne(1).any():
            break
    assert trainer.state.ema.tensors[name].dtype == torch.float32
    assert trainer.state.ema.tensors[name].ne(1).any() and name in trainer.changed()


def test_fp16_halves_its_scale_on_overflow_without_counting_a_fault(project):
    trainer = Trainer(project.set_train(precision="fp16"))
    trainer.state.progress.loss_scale = 2.0**40
    assert trainer.step()[0].faulty_slots == []
    assert trainer.state.progress.loss_scale == 2.0**39 and not trainer.changed()


def test_the_average_follows_its_formula(project):
    trainer = Trainer(project.set_train(ema_decay=0.15))
    name = "asr.proj_out.weight"
    expected = trainer.plain.get_parameter(name).detach()
    for decay in (1 / 10, 0.15):
        trainer.step()
        expected = decay * expected + (1 - decay) * trainer.state.model.get_parameter(name)
    torch.testing.assert_close(trainer.state.ema.tensors[name], expected)


def test_muon_takes_the_blocks_matrices_and_adamw_the_rest(project):
    trainer = Trainer(project.set_train(optimizer="muon"))
    trainer.step()
    keys = trainer.state.tensors().keys()
    assert "optimizer/asr.model.decoder.layers.0.mlp.fc1.weight/momentum_buffer" in keys
    assert "optimizer/asr.model.decoder.layers.0.mlp.fc1.bias/exp_avg" in keys
    assert "optimizer/asr.model.decoder.embed_tokens.weight/exp_avg" in keys


def test_muon_in_fp32_takes_the_steps_of_pytorchs_own():
    random = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=random) for shape in ((24, 8), (8, 24))]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    stock = torch.optim.Muon(theirs, 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon([{"params": ours, "lr": 0.1, "weight_decay": 0.1}]), stock
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn(one.shape, generator=random)
        for optimizer in optimizers:
            optimizer.step()
    for first, one, other in zip(start, ours, theirs, strict=True):
        assert (one - other).norm() < 0.05 * (first - other).norm()


def test_ranks_of_any_node_share_out_an_epoch_with_each_utterance_once(project):
    job, seen = project.set_train(micro_batches=4).job(), []
    with chdir(project.root):
        recipe = load_recipe(job.settings, job.paths.tokenizer)
        for rank in range(4):
            data = Data(job, recipe, World(rank=rank, size=4))
            batches = data.training(0)
            for _ in range(data.plan.steps_per_epoch):
                seen += [utterance.row for utterance in next(batches).utterances]
    assert sorted(seen) == data.batches.corpus.rows("train").tolist()


def test_precomputed_features_train_to_the_same_loss(project):
    on_the_fly = Trainer(project)
    project.set("models.cohere.features.precompute", True).run_stages("inventory", "features")
    stored = Trainer(project)
    losses = [[t.step()[0].losses["total"] for _ in range(8)] for t in (on_the_fly, stored)]
    assert stored.micro_batches[0].batch.tensors["audio"].ndim == 3
    np.testing.assert_allclose(*losses, rtol=1e-3)
