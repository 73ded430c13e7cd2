"""What a text-to-speech recipe adds to `Recipe`. See docs/reference/evaluation.md."""

import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path

import torch
from torch import nn

from speechmill.base.files import read_json, write_json
from speechmill.corpus.store import Utterance
from speechmill.evaluation.decoding import Hypothesis
from speechmill.evaluation.dev import DevHypothesis, DevSet
from speechmill.evaluation.speaker import Speaker
from speechmill.evaluation.synthesis.prompts import choose_prompts
from speechmill.evaluation.synthesis.roundtrip import flag, round_trip_requests
from speechmill.evaluation.synthesis.samples import fixed_samples, write_sample
from speechmill.modeling.judge import check_judge, load_judge
from speechmill.modeling.preparation import Texts
from speechmill.modeling.recipe import Recipe
from speechmill.modeling.recogniser import Recogniser
from speechmill.modeling.round_trip import RoundTrip

_DEV_SAMPLES = 4


class TextToSpeech(Recipe):
    """Its `options.py` must set `SPEAKS = True`."""

    _loaded_judge: Recogniser | None = None

    @cached_property
    def _floor(self) -> dict[Utterance, Hypothesis]:
        """What the judge heard in the dev recordings, which is the same at every evaluation."""
        return {}

    @abstractmethod
    def speaker(self, model: nn.Module) -> Speaker:
        """Speaks with the model that `build` made, as it is now."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, device: torch.device) -> Speaker:
        """Opens an export, or an upstream model's folder, for inference."""

    def check(self, dev: DevSet) -> None:
        choose_prompts(self.settings.evaluate.prompts, [], dev.languages)
        check_judge(self._judge_on(dev.device), dev.languages)

    def _judge_on(self, device: torch.device) -> Recogniser:
        """Loaded once, and kept for the rest of the run."""
        if self._loaded_judge is None:
            self._loaded_judge = load_judge(self.settings.evaluate, device)
        return self._loaded_judge

    def answers(self, model: nn.Module, dev: DevSet, samples: Path) -> Iterator[DevHypothesis]:
        settings = self.settings.evaluate
        real = [
            dev.utterances[at] for at in fixed_samples(len(dev.utterances), settings.dev_prompts)
        ]
        prompts = choose_prompts(settings.prompts, real, dev.languages)
        prompts = [prompts[at] for at in fixed_samples(len(prompts), settings.dev_prompts)]
        requests = round_trip_requests(prompts, real)
        shown, sampling = fixed_samples(len(prompts), _DEV_SAMPLES), settings.sampling()
        with tempfile.TemporaryDirectory() as folder:
            judge, kept = self._judge_on(dev.device), Path(folder)
            trip = RoundTrip(self.speaker(model), judge, sampling, kept, floor=self._floor)
            for batch in trip.share(requests, dev.rank, dev.ranks):
                for at, hypothesis in batch.items():
                    utterance, kind = requests[at]
                    if kind == "recorded":
                        if not hypothesis.unreadable:
                            yield DevHypothesis(utterance, hypothesis.text, "dev/floor")
                        continue
                    if at in shown:
                        write_sample(prompts, at, hypothesis, kept, samples)
                    flagged = flag(utterance, hypothesis)
                    figures = {name: float(flagged == name) for name in ("silent", "garbled")}
                    figures["predicted_s"] = hypothesis.spoken_s or 0.0
                    if utterance.duration_s:
                        figures["true_s"] = utterance.duration_s
                    yield DevHypothesis(utterance, hypothesis.text, figures=figures)


@dataclass(frozen=True)
class TextCoverage:
    """What a model's training texts had, so that `speak` can tell when it is asked for more."""

    languages: list[str]  # Of the whole corpus.
    learnt: list[str]  # Those that the training split has.
    characters: str
    longest: int  # In characters.

    FILE = "repertoire.json"

    @classmethod
    def of(cls, texts: Texts) -> "TextCoverage":
        characters = set(chain.from_iterable(chain(*texts.values())))
        longest = max(map(len, chain(*texts.values())), default=0)
        learnt = sorted(language for language in texts if texts[language])
        return cls(sorted(texts), learnt, "".join(sorted(characters)), longest)

    def save(self, folder: Path) -> None:
        write_json(folder / self.FILE, {"format_version": 1, **asdict(self)})

    @classmethod
    def load(cls, folder: Path) -> "TextCoverage":
        values = read_json(folder / cls.FILE, format_version=1)
        return cls(*(values[field.name] for field in fields(cls)))
