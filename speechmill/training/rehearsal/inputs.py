"""What the stages before `train` would make, for a model that stands in for the entry's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from speechmill.batching.buckets import write_buckets
from speechmill.batching.lengths import read_lengths, write_lengths
from speechmill.batching.loader import Example
from speechmill.batching.plan import PlanInputs, ProbedSizes
from speechmill.corpus.sampling import sample_audio, sample_transcripts
from speechmill.corpus.store import Corpus
from speechmill.modeling.recipe import recipe_class
from speechmill.text.tokenizers import Measure, load_tokenizer
from speechmill.training.probe import MOST_UTTERANCES
from speechmill.training.rehearsal.released import StandIn, fill_vocabulary

_MOST_SENTENCES, _MOST_CLIPS = 200_000, 8  # What is fitted to audio changes no shape.
_MOST_PLANNED = 300_000  # Of a corpus that is made up. Beyond it, steps grow in proportion.
# Under `batch: auto`, the one cap until memory is known.
UNPROBED = ProbedSizes(durations_s=(1e9,), tokens=(10**9,), sizes=((MOST_UTTERANCES,),))


def write_tokenizer(model: StandIn, corpus: Corpus, out: Path, *, is_larger: bool) -> None:
    """With `is_larger`, the corpus stands for one that has text enough for every piece."""
    settings, recipe = model.for_tokenizer, recipe_class(model.settings.recipe)
    most = min(settings.tokenizer.max_sentences, _MOST_SENTENCES)

    def read(sample_rate: int) -> Iterator[Example]:
        return starmap(Example, sample_audio(corpus, _MOST_CLIPS, sample_rate))

    longest_s = max(pc.max(b["duration_s"]).as_py() or 0 for b in corpus.scan(["duration_s"]))
    fitted = recipe.fit_to_corpus(settings, longest_s=longest_s)
    out.mkdir(parents=True)
    recipe.write_tokenizer(fitted, sample_transcripts(corpus, "train", most), out).save(out)
    recipe.study_audio(fitted, read, out)
    recipe.study_corpus(fitted, corpus, out)
    is_learnt = not model.settings.pretrained
    if size := model.vocabulary or (is_larger and is_learnt and settings.tokenizer.vocab_size):
        fill_vocabulary(out, size)


def write_plan_inputs(model: StandIn, corpus: Corpus, tokenizer: Path, out: Path) -> None:
    """Fills `out` as the `bucket` stage fills its folder."""
    batch, train = model.settings.batch, model.settings.train
    out.mkdir(parents=True)
    write_lengths(corpus, load_tokenizer(tokenizer), out, cache=out / "cache")
    write_buckets(
        corpus,
        read_lengths(out),
        Measure.load(tokenizer),
        batch,
        UNPROBED if batch.auto else None,
        out,
        limit=train.overfit or train.max_samples,
        overfit=bool(train.overfit),
    )


@dataclass(frozen=True)
class Sample:
    """Utterances to plan, which stand for `scale` times as many."""

    inputs: PlanInputs
    scale: float = 1.0

    @property
    def hours(self) -> float:
        inputs = self.inputs
        recorded_s = inputs.duration_s if inputs.recorded_s is None else inputs.recorded_s
        return float(recorded_s.sum()) * self.scale / 3600

    def resized(self, hours: float) -> "Sample":
        """As if the corpus had `hours` of the same lengths and languages."""
        inputs = self.inputs
        wanted = math.ceil(len(inputs) * self.scale * hours / self.hours)
        planned = min(wanted, max(len(inputs), _MOST_PLANNED))
        places = np.arange(planned) * len(inputs) // planned
        arrays: dict[str, Any] = {
            name: array[places]
            for name, array in vars(inputs).items()
            if isinstance(array, np.ndarray)
        }
        return Sample(replace(inputs, **arrays), wanted / planned)
