"""Turns the plan's rows into tensors, in worker processes that run ahead of training.

Clips in a bucket are requested further ahead still, since each takes long to arrive.
"""

import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from speechmill.audio.reader import AudioError, AudioReader, AudioUnreachable
from speechmill.base.s3.paths import in_bucket
from speechmill.base.s3.settings import BucketError
from speechmill.base.s3.threads import in_background
from speechmill.batching.shards import FeatureShards
from speechmill.corpus.store import Corpus, Utterance

_AHEAD_CLIPS = 256  # For a rank. At 7 s and 16 kHz they take 115 MB.

# Where a long clip's later segments start: at which word, and after what share of its duration.
Breaks = tuple[tuple[int, float], ...]


@dataclass(frozen=True)
class Example:
    utterance: Utterance
    audio: np.ndarray  # [samples], or [frames, width] where features were precomputed.
    breaks: Breaks = ()

    def saying(self, transcript: str) -> "Example":
        return replace(self, utterance=replace(self.utterance, transcript=transcript))


@dataclass(frozen=True)
class Batch:
    tensors: dict[str, torch.Tensor]
    # What each named loss is a sum over, such as target tokens. The loop needs these before the
    # forward pass, to divide by the whole step's count.
    counts: dict[str, int]

    def to(self, device: torch.device) -> dict[str, torch.Tensor]:
        return {name: value.to(device, non_blocking=True) for name, value in self.tensors.items()}


Collate = Callable[[Sequence[Example], np.random.Generator], Batch]
Augment = Callable[[Example, np.random.Generator], Example]


@dataclass(frozen=True)
class Request:
    rows: np.ndarray
    seed: int


@dataclass(frozen=True)
class MicroBatch:
    """With no `utterances`, `batch` is a stand-in: a rank must run the model to keep in step."""

    request: Request
    batch: Batch
    utterances: list[Utterance]
    unreadable: dict[str, str]  # Sample id: what is wrong.
    fault: BucketError | None = None  # From `load`: it is a stand-in, and training must stop.

    @property
    def counts(self) -> dict[str, int]:
        return self.batch.counts if self.utterances else dict.fromkeys(self.batch.counts, 0)

    def pin_memory(self) -> "MicroBatch":
        pinned = {name: value.pin_memory() for name, value in self.batch.tensors.items()}
        return replace(self, batch=replace(self.batch, tensors=pinned))


_Reads = list[tuple[Utterance, Callable[[], np.ndarray]]]


class Batches(Dataset[MicroBatch]):
    """`batches[request]` depends on the request alone, whichever process asks."""

    def __init__(
        self,
        corpus: Corpus,
        collate: Collate,
        sample_rate: int,
        features: FeatureShards | None = None,
        augment: Augment | None = None,
    ) -> None:
        self.corpus = corpus
        self._collate, self._features, self._augment = collate, features, augment
        self._reader = AudioReader(sample_rate)
        self.rewrite: Callable[[Example], Example] | None = None  # For `collate` only.

    def __getitem__(self, request: Request) -> MicroBatch:
        return self.finish(request, self.start(request))

    def start(self, request: Request) -> _Reads:
        """Begins to fetch the clips that are in a bucket."""
        reads = ((u, partial(self._read, u)) for u in self.corpus.utterances(request.rows))
        return [(u, in_background(read) if in_bucket(u.audio_path) else read) for u, read in reads]

    def examples(self, reads: _Reads) -> tuple[list[Example], dict[str, str]]:
        """As recorded; and by sample id, what is wrong with the others."""
        examples, unreadable = [], {}
        for utterance, read in reads:
            try:
                examples.append(Example(utterance, read()))
            except AudioError as error:
                if isinstance(error, AudioUnreachable) and in_bucket(utterance.audio_path):
                    raise BucketError(str(error)) from None
                unreadable[utterance.sample_id] = str(error)
        return examples, unreadable

    def finish(self, request: Request, reads: _Reads) -> MicroBatch:
        examples, unreadable = self.examples(reads)
        if self._augment:  # With streams of its own, so that `collate` draws what it would without.
            streams = np.random.default_rng(request.seed).spawn(len(examples))
            examples = list(map(self._augment, examples, streams))
        learnt = [*map(self.rewrite, examples)] if self.rewrite else examples
        with torch.autocast("cpu", enabled=False):  # As in a worker, wherever the caller is.
            batch = self._collate(learnt or [self._silence()], np.random.default_rng(request.seed))
        return MicroBatch(request, batch, [e.utterance for e in examples], unreadable)

    def _read(self, utterance: Utterance) -> np.ndarray:
        if self._features and (stored := self._features.read(utterance.row)) is not None:
            return stored
        waveform = self._reader.read(*utterance.clip)
        if self._features and self._features.replace_audio:
            raise AudioError("it could not be read when the `features` stage ran.")
        return waveform

    def _silence(self) -> Example:
        (model,) = self.corpus.utterances(np.zeros(1, np.int64))
        stored = self._features.first() if self._features and self._features.replace_audio else None
        silence = np.zeros(self._reader.sample_rate, np.float32) if stored is None else stored
        return Example(replace(model, transcript=model.transcript[:1], duration_s=1.0), silence)


class _Turn(NamedTuple):
    number: int
    coming: list[tuple[int, Request]]  # For the same worker to start, with their numbers.


class _Worker(Dataset[MicroBatch]):
    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self._started: dict[int, tuple[Request, _Reads]] = {}

    def __getitem__(self, turn: _Turn) -> MicroBatch:
        for number, request in turn.coming:
            self._started[number] = request, self._batches.start(request)
        request, reads = self._started.pop(turn.number)
        try:
            return self._batches.finish(request, reads)
        except BucketError as fault:  # The ranks must agree to stop, so this one keeps in step.
            return replace(self._batches.finish(request, []), fault=fault)


def _turns(requests: Iterable[Request], workers: int) -> Iterator[_Turn]:
    """A `DataLoader` deals its tasks to the workers in rotation."""
    window: deque[tuple[int, int]] = deque()  # Each request's number and size.
    untold: list[list[tuple[int, Request]]] = [[] for _ in range(workers)]
    clips = 0

    def turn() -> _Turn:
        nonlocal clips
        number, size = window.popleft()
        clips -= size
        coming, untold[number % workers] = untold[number % workers], []
        return _Turn(number, coming)

    for number, request in enumerate(requests):
        window.append((number, len(request.rows)))
        untold[number % workers].append((number, request))
        clips += len(request.rows)
        while len(window) > workers and clips - window[0][1] >= _AHEAD_CLIPS:
            yield turn()
    while window:
        yield turn()


def load(
    batches: Batches, requests: Iterable[Request], *, workers: int, pin: bool, ahead: int = 2
) -> Iterator[MicroBatch]:
    """Yields in order, with at least `ahead` micro-batches in preparation if there are workers."""
    worker, turns = _Worker(batches), _turns(requests, workers or 1)
    if not workers:
        loaded = map(worker.__getitem__, turns)
        return map(MicroBatch.pin_memory, loaded) if pin else loaded
    loader = DataLoader(
        worker,
        batch_size=None,
        sampler=turns,
        num_workers=workers,
        prefetch_factor=max(2, -(-ahead // workers)),
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_the_trainer,
        multiprocessing_context="fork",  # A project's recipe cannot be imported by name.
    )
    return iter(loader)


def _leave_signals_to_the_trainer(_: int) -> None:
    # torchrun and Slurm signal the whole group, and the trainer needs its workers until it saves.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
