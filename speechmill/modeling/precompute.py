"""Computes a recipe's features for the train and dev splits, a shard of audio at a time.

Under `train.top_layers` they are the output of the frozen layers.
"""

import multiprocessing
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, fingerprint, remove
from speechmill.base.progress import note, progress
from speechmill.base.startup import keep_freed_memory
from speechmill.base.workers import Workers
from speechmill.batching.shards import PLACE, shard_path, write_index
from speechmill.batching.subset import beyond_max_hours
from speechmill.corpus.rows import audio_files_of, audio_stamp
from speechmill.corpus.store import Corpus, Utterance
from speechmill.params.entry import ModelSettings

if TYPE_CHECKING:
    from torch import nn

    from speechmill.modeling.recipe import Recipe

_SHARD_NAME = re.compile(r"[0-9a-f]{16}|\.[0-9a-f]{16}\.\d+\.partial")
_MOST_ROWS = 4096  # In one shard: about 0.7 GB at 7 s and 128 mels.
_MOST_FROZEN_ROWS = 64  # A large encoder's minute on a CPU, which is all that a kill loses.
# A batch for the frozen layers: enough frames to keep a matrix product busy, and little padding.
_BATCH_S, _MOST_PADDING = 48, 0.15
_WORKERS_PER_GPU = 2  # Each holds a copy of the model; one reads audio while the other encodes.


def default_workers(settings: ModelSettings, tokenizer: Path) -> int | None:
    """None is one for each core."""
    import torch

    gpus = torch.cuda.device_count()
    if settings.stores_frozen:  # On a CPU, one copy of the model uses every core.
        return gpus if gpus and settings.train.device != "cpu" else 1
    wants_gpu = gpus and _opener(settings, tokenizer)().features_want_gpu
    return _WORKERS_PER_GPU * gpus if wants_gpu else None


def write_features(
    corpus: Corpus,
    settings: ModelSettings,
    tokenizer: Path,
    out: Path,
    *,
    cache: Path,
    key: str,
    workers: Workers,
) -> None:
    """Shards are kept in `cache` under `key` and their clips, so new audio costs only its own."""
    groups, open_recipe = list(_groups(corpus, settings)), _opener(settings, tokenizer)
    if settings.stores_frozen and groups:
        # A setting that leaves their output for one noise as it was, such as a head's, is no cause
        # to run the layers again.
        noise = np.random.default_rng(0).standard_normal(open_recipe().sample_rate, np.float32)
        (output,) = _frozen_output(open_recipe(), [(corpus.utterances(groups[0])[0], 0.1 * noise)])
        key = fingerprint([key, output.shape, zlib.crc32(output.tobytes())])
    job = partial(_compute, corpus, open_recipe, cache.absolute(), key)
    places, used = np.zeros(len(corpus), PLACE), set()
    with progress("Computing features", sum(map(len, groups))) as advance:
        results = zip(groups, workers.map(job, groups), strict=True)
        for number, (rows, folder) in enumerate(results):
            frames = np.load(folder / "frames.npy")
            places["shard"][rows], places["frames"][rows] = number, frames
            places["start"][rows] = np.cumsum(frames) - frames
            _link(folder / "features.npy", shard_path(out, number))
            used.add(folder.name)
            advance(len(rows))
            if unreadable := np.count_nonzero(frames == 0):
                note(f"{unreadable} clips could not be read; training will name them.")
    write_index(out, places)
    for folder in cache.glob("*/"):
        if _SHARD_NAME.fullmatch(folder.name) and folder.name not in used:
            remove(folder)


def _groups(corpus: Corpus, settings: ModelSettings) -> Iterator[np.ndarray]:
    """The rows of each tar, or of each folder of loose files."""
    keys, durations_s = [], []
    for block in corpus.scan(["audio_path", "audio_offset", "split", "duration_s"]):
        durations_s.append(block["duration_s"].to_numpy())
        paths = block["audio_path"]
        folders = pc.replace_substring_regex(paths, "[^/]*$", "")
        homes = pc.if_else(pc.greater(block["audio_offset"], 0), paths, folders).dictionary_encode()
        hashes = np.array([zlib.crc32(home.encode()) for home in homes.dictionary.to_pylist()])
        keys.append(np.where(pc.equal(block["split"], "test"), -1, hashes[homes.indices]))
    key, most = np.concatenate(keys), _MOST_FROZEN_ROWS if settings.stores_frozen else _MOST_ROWS
    key[beyond_max_hours(corpus, settings.batch.max_hours)] = -1
    order = (np.concatenate(durations_s), key) if settings.stores_frozen else (key,)
    rows = np.lexsort(order)[np.count_nonzero(key < 0) :]
    for group in np.split(rows, np.flatnonzero(np.diff(key[rows])) + 1):
        for start in range(0, len(group), most):
            yield group[start : start + most]


def _compute(
    corpus: Corpus, open_recipe: Callable[[], "Recipe"], cache: Path, key: str, rows: np.ndarray
) -> Path:
    utterances = corpus.utterances(rows)
    places = [utterance.place for utterance in utterances]
    files = [*map(audio_stamp, audio_files_of(utterances))]
    folder = cache / fingerprint([key, places, files])
    if folder.exists():
        return folder
    import torch

    recipe = open_recipe()
    reads = AudioReader(recipe.sample_rate).read_each(utterance.clip for utterance in utterances)
    is_frozen, found = recipe.settings.stores_frozen, {}
    try:
        for utterance, read in zip(utterances, reads, strict=True):
            with suppress(AudioError):
                found[utterance] = read() if is_frozen else recipe.features(read())
        for batch in _batches([*found]) if is_frozen else ():
            outputs = _frozen_output(recipe, [(utterance, found[utterance]) for utterance in batch])
            found.update(zip(batch, outputs, strict=True))
    except torch.OutOfMemoryError:
        way_out = "Use a larger one" if is_frozen else "Set corpus.workers to a smaller number"
        raise UserError(f"the GPU ran out of memory for features. {way_out}.") from None
    with atomic_output(folder, folder=True) as out:
        np.save(out / "features.npy", np.concatenate([*found.values()]) if found else np.zeros(1))
        np.save(out / "frames.npy", np.array([len(found.get(u, ())) for u in utterances]))
    return folder


def _batches(utterances: Sequence[Utterance]) -> Iterator[Sequence[Utterance]]:
    """`utterances` rise in duration."""
    start = 0
    for end, following in enumerate(utterances[1:], 1):
        padded_s = (end + 1 - start) * following.duration_s
        heard_s = sum(utterance.duration_s for utterance in utterances[start : end + 1])
        if padded_s > min(_BATCH_S, heard_s * (1 + _MOST_PADDING)):
            yield utterances[start:end]
            start = end
    if utterances:
        yield utterances[start:]


def _frozen_output(
    recipe: "Recipe", clips: Sequence[tuple[Utterance, np.ndarray]]
) -> list[np.ndarray]:
    import torch

    from speechmill.batching.loader import Example

    model = _model(recipe)
    batch = recipe.collate([Example(*clip) for clip in clips], np.random.default_rng(0))
    with torch.no_grad():
        states, frames = recipe.frozen_output(model, batch.to(recipe.feature_device))
    rows = zip(states.cpu().numpy(), frames.tolist(), strict=True)
    return [row[:length].copy() for row, length in rows]


@lru_cache(1)
def _model(recipe: "Recipe") -> "nn.Module":
    keep_freed_memory()
    return recipe.build().eval().to(recipe.feature_device)


def _opener(settings: ModelSettings, tokenizer: Path) -> Callable[[], "Recipe"]:
    """It can be sent to a worker, which then opens the recipe once for all its shards."""
    return partial(_recipe, settings.model_dump_json(), tokenizer.absolute(), Path.cwd())


@cache
def _recipe(settings: str, tokenizer: Path, root: Path) -> "Recipe":
    import torch

    from speechmill.modeling.recipe import load_recipe

    entry = ModelSettings.model_validate_json(settings)
    if not entry.stores_frozen:
        torch.set_num_threads(1)  # The workers are the parallelism, and the result must not vary.
    recipe = load_recipe(entry, tokenizer, root)
    wants_gpu = recipe.features_want_gpu or (entry.stores_frozen and entry.train.device != "cpu")
    if wants_gpu and (gpus := torch.cuda.device_count()):
        number = multiprocessing.current_process().name.rpartition("-")[2]  # A pool counts them.
        turn = int(number) if number.isdigit() else os.getpid()
        recipe.feature_device = torch.device("cuda", turn % gpus)
    return recipe


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
