"""Real audio seconds trained on per second, beside Seq2SeqTrainer, Lhotse and a bare loop.

By default a small Cohere model on one CPU core, in CPU time. With --gpu the released 2B
architecture with random weights, by the clock, with MFU and the time spent waiting for data.
All sides of a run draw the same kind of batches: sorted by length or, with --random, not.
"""

import argparse
import gc
import json
import multiprocessing
import os
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from importlib.util import find_spec

import torch

from benchmarks import train_sides as sides
from benchmarks.measure import print_table
from benchmarks.train_project import open_corpus, write_project
from speechmill.base.errors import UserError, exit_on_user_error
from speechmill.params.entry import ModelSettings, resolve_entry

# Name: what it is, how it trains, and the package that it needs.
SIDES = {
    "speechmill": ("Speechmill", sides.speechmill, "speechmill"),
    "trainer": ("Seq2SeqTrainer", sides.trainer, "accelerate"),
    "lhotse": ("Plain loop on Lhotse's sampler", sides.lhotse, "lhotse"),
    "bare": ("Bare forward, backward and step", sides.bare, "speechmill"),
}
WARM_UP_STEPS = 2
# Nothing that the peers lack, and no end, evaluation or checkpoint within reach.
_NEVER = 10**6
COMMON = {
    "recipe": "cohere",
    "pretrained": None,
    "model": {"ctc_weight": 0},
    "features": {"precompute": False},
    "batch": {"mix_lengths": False},
    "train": {
        "batch_norm": "batch",
        "steps": _NEVER,
        "schedule": "constant",
        "warmup_steps": 0,
        "learning_rate": 5e-5,
        "ema_decay": None,
        "spec_augment": {"frequency_masks": 0, "time_masks": 0},
        "processes": 1,
        "log_every": 1,
        **dict.fromkeys(("checkpoint_every", "evaluate_every", "milestone_every"), _NEVER),
    },
}
CPU = {
    "preset": "tiny",
    "model": {
        "mel_bins": 128,
        "subsampling_channels": 16,
        "encoder": {"layers": 4, "width": 192, "heads": 4, "feed_forward": 768},
        "decoder": {"layers": 2, "width": 128, "heads": 4, "feed_forward": 512},
    },
    "tokenizer": {"vocab_size": 4096},
    "batch": {"max_seconds": 66, "looseness": 0.03},
    "train": {"device": "cpu", "micro_batches": 2},
}
GPU = {
    "preset": "full",
    "tokenizer": {"vocab_size": 16_384 + 8192},  # The released one, extended.
    "train": {"micro_batches": 4},  # One GPU's share of the preset's 32.
}
RANDOM = {"batch": {"looseness": 1, "size": sides.TRAINER_BATCH, "max_seconds": None}}


class _Finished(Exception):
    pass


class Stopwatch:
    """Times a side from its warm-up's end until it has had `audio_s` seconds: one epoch.

    After each step it reports to `pipe`, and waits there for its next turn.
    """

    def __init__(self, pipe, audio_s: float, by_the_clock: bool) -> None:
        self._pipe, self._audio_s, self._by_the_clock = pipe, audio_s, by_the_clock
        self._totals, self._steps, self._started = Counter(), 0, 0.0

    def __call__(self, real_s: float, padded_s: float, metrics: dict | None = None) -> None:
        self._steps += 1
        taken_s, totals, metrics = self._now() - self._started, self._totals, metrics or {}
        if self._steps > WARM_UP_STEPS:
            totals.update(steps=1, real_s=real_s, padded_s=padded_s, taken_s=taken_s)
            totals["waited_s"] += taken_s * metrics.get("speed/data_wait", 0)
        if "speed/mfu" in metrics:
            totals["mfu_per_speed"] = metrics["speed/mfu"] / metrics["speed/audio_s_per_s"]
        finished = totals["real_s"] >= self._audio_s
        self._pipe.send((totals, finished))
        if finished:
            raise _Finished
        self._pipe.recv()
        self._started = self._now()

    def _now(self) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() if self._by_the_clock else time.process_time()


def _train(name: str, settings: ModelSettings, stopwatch: Stopwatch) -> None:
    multiprocessing.set_start_method("fork", force=True)  # For loaders, as in any script on Linux.
    with exit_on_user_error(), suppress(_Finished):
        SIDES[name][1](settings, stopwatch)
    gc.collect()  # Ends the loader's workers.


def race(names: list[str], settings: ModelSettings, context, by_the_clock: bool) -> dict:
    """Each side has a process, and they take turns by the step: a busy machine slows all alike."""
    audio_s = sum(
        block["duration_s"].to_numpy().sum() for block in open_corpus().scan(["duration_s"])
    )
    pipes, processes, results = {}, [], {}

    def listen(name: str) -> None:
        try:
            results[name], finished = pipes[name].recv()
        except EOFError:
            results[name], finished = "failed", True
        if finished:
            del pipes[name]

    for name in names:
        pipes[name], theirs = context.Pipe()
        stopwatch = Stopwatch(theirs, audio_s, by_the_clock)
        processes.append(context.Process(target=_train, args=(name, settings, stopwatch)))
        processes[-1].start()
        theirs.close()
        listen(name)
    while pipes:
        behind = min(pipes, key=lambda name: results[name]["real_s"])
        pipes[behind].send(None)
        listen(behind)
    for process in processes:
        process.join()
    return results


def _prepare(settings: ModelSettings, utterances: int) -> None:
    with exit_on_user_error():
        write_project(settings, utterances)


def report(results: dict, by_the_clock: bool) -> None:
    ours = results.get("speechmill")
    ours = ours if isinstance(ours, Counter) else Counter()
    rows = []
    for name in filter(results.__contains__, SIDES):
        own = results[name]
        if isinstance(own, str):
            rows.append([SIDES[name][0], own, "", "", ""])
            continue
        speed = own["real_s"] / own["taken_s"]
        ratio = f"{ours['real_s'] / ours['taken_s'] / speed:.2f}x" if ours else ""
        padding, step_s = 1 - own["real_s"] / own["padded_s"], own["real_s"] / own["steps"]
        rows.append([SIDES[name][0], f"{speed:,.0f}", ratio, f"{padding:.1%}", f"{step_s:,.0f}"])
    unit = "second" if by_the_clock else "CPU-second"
    print_table(["", f"Audio s a {unit}", "Speechmill is", "Padding", "Audio s a step"], rows)
    if ours and by_the_clock:
        mfu = ours["mfu_per_speed"] * ours["real_s"] / ours["taken_s"]
        shown = f"{mfu:.1%}" if mfu else "unknown (set train.peak_tflops in --entry)"
        print(f"\nMFU: {shown}. Waiting for data: {ours['waited_s'] / ours['taken_s']:.1%}.")


def merged(base: dict, over: dict) -> dict:
    inner = {k: merged(base[k], v) for k, v in over.items() if k in base and isinstance(v, dict)}
    return base | over | inner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--random", action="store_true", help="random batches of a fixed size")
    parser.add_argument("--utterances", type=int, help="default: 1,000, or 40,000 with --gpu")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=[*SIDES])
    parser.add_argument("--entry", type=json.loads, default={}, help="JSON: a model's keys to set")
    options = parser.parse_args()
    entry = merged(COMMON, GPU if options.gpu else CPU)
    entry = merged(merged(entry, RANDOM if options.random else {}), options.entry)
    settings = resolve_entry(entry, None, "--entry")
    if settings.train.device == "cuda" and not torch.cuda.device_count():
        raise UserError("--gpu: this machine has no GPU that PyTorch can use.")
    # Or Seq2SeqTrainer would spread its batches over all the GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not options.gpu:
        torch.set_num_threads(1)

    names = [name for name in options.sides if find_spec(SIDES[name][2])]
    results = {n: f"skipped: no {SIDES[n][2]}" for n in options.sides if n not in names}
    context = multiprocessing.get_context("spawn" if options.gpu else "fork")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        utterances = options.utterances or (40_000 if options.gpu else 1000)
        preparing = context.Process(target=_prepare, args=(settings, utterances))
        preparing.start()
        preparing.join()
        if preparing.exitcode:
            raise SystemExit(1)
        # A GPU holds one side at a time.
        for together in [[name] for name in names] if options.gpu else [names]:
            results |= race(together, settings, context, options.gpu)
    report(results, options.gpu)
    if "failed" in results.values():
        raise SystemExit(1)


if __name__ == "__main__":
    with exit_on_user_error():
        main()
