"""What one rank reads: its slots of each training step, and its share of the dev set."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import numpy as np

from speechmill.base.paths import CACHE, CORPUS, ROOT
from speechmill.batching.buckets import dev_batches, open_plan
from speechmill.batching.loader import Batches, Example, MicroBatch, Request, load
from speechmill.batching.rewritten import Rewritten
from speechmill.batching.shards import FeatureShards
from speechmill.corpus.relabelled import with_transcripts
from speechmill.corpus.store import Corpus
from speechmill.evaluation.dev import DevSet
from speechmill.modeling.recipe import Recipe
from speechmill.training.augmentation import Augmenter
from speechmill.training.job import Job
from speechmill.training.model import seed_of
from speechmill.training.world import World


class Data:
    def __init__(self, job: Job, recipe: Recipe, world: World) -> None:
        self._train, self._world = job.settings.train, world
        buckets, batch = job.paths.buckets, job.settings.batch
        corpus = with_transcripts(Corpus.open(CORPUS, root=ROOT, cache=CACHE), buckets / "train")
        features = None
        if job.settings.features.precompute:
            features = FeatureShards(job.paths.features, replace_audio=job.settings.stores_frozen)
        self.plan = open_plan(
            buckets,
            batch,
            seed=self._train.seed,
            micro_batches=self._train.micro_batches,
        )
        augment, rate = self._train.augment, recipe.sample_rate
        augmenter = Augmenter(augment, rate, self.plan.inputs) if augment.is_on else None
        self.batches = Batches(corpus, recipe.collate_for_training, rate, features, augmenter)
        self._as_recorded = Batches(corpus, recipe.collate, rate, features)
        self.slots = range(world.rank, self._train.micro_batches, world.size)
        self._dev = dev_batches(buckets, batch, self._train.dev_samples)

    def rewrite(self, rewritten: Rewritten | None) -> None:
        """For the losses. Error rates are still of the corpus's own transcripts."""
        self.batches.rewrite = self._as_recorded.rewrite = rewritten

    def examples(self, rows: np.ndarray) -> list[Example]:
        """As recorded, without those that cannot be read."""
        return self._as_recorded.examples(self._as_recorded.start(Request(rows, 0)))[0]

    def training(self, start: int) -> Iterator[MicroBatch]:
        """This rank's slots of step `start`, then of the next, without end."""
        return load(
            self.batches,
            self._requests(start),
            workers=self._train.workers,
            pin=self._world.device.type == "cuda",
            ahead=2 * len(self.slots),
        )

    def _requests(self, start: int) -> Iterator[Request]:
        for step in count(start):
            rows = self.plan.step(step)
            for slot in self.slots:
                yield Request(rows[slot], seed_of(self._train.seed, 1, step, slot))

    def dev(self) -> DevSet:
        corpus, world = self.batches.corpus, self._world
        requests = [Request(rows, seed_of(0, 2, number)) for number, rows in enumerate(self._dev)]
        utterances = corpus.utterances(sorted(row for rows in self._dev for row in rows))
        # Read in this process: decoding the hypotheses costs far more than the audio.
        share = requests[world.rank :: world.size]
        rank_batches = partial(map, self._as_recorded.__getitem__, share)
        return DevSet(
            utterances, rank_batches, corpus.languages, world.rank, world.size, world.device
        )

    def samples(self, how_many: int) -> list[MicroBatch]:
        """Typical micro-batches, the same on every rank."""
        if self.plan.settings.pack:  # One by one, since utterances do not attend to each other.
            return [self.batches[Request(row, 0)] for row in self.plan.step(0)[0][:, None]]
        steps = np.linspace(0, self.plan.steps_per_epoch - 1, how_many).astype(int)
        return [self.batches[Request(self.plan.step(int(step))[0], 0)] for step in steps]

    def padded_s(self, durations: Sequence[float]) -> float:
        packed = self.plan.settings.pack
        return sum(durations) if packed else len(durations) * max(durations, default=0)

    def sample_ids(self, step: int, slots: list[int]) -> list[str]:
        rows = np.concatenate([self.plan.step(step)[slot] for slot in slots])
        return [utterance.sample_id for utterance in self.batches.corpus.utterances(rows)]
