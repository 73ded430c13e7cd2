"""All that the stages and the loop know of a model. docs/how-to/extend.md shows how to add one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from speechmill.base.errors import UserError
from speechmill.base.paths import ROOT
from speechmill.batching.loader import Batch, Breaks, Example
from speechmill.corpus.store import Utterance
from speechmill.evaluation.dev import DevHypothesis, DevSet
from speechmill.evaluation.transcriber import Transcriber
from speechmill.modeling.preparation import Preparation, class_in
from speechmill.params.entry import ModelSettings
from speechmill.params.recipes import recipe_folder

Heard = tuple[list[Utterance], str]  # Some clips, and one text for all of them in that order.


class Recipe(Preparation):
    """`models/NAME/recipe.py` defines one subclass of `SpeechToText` or of
    `speechmill.synthesis.TextToSpeech`, and `options.py` beside it its `Options`."""

    sample_rate: int = 16_000
    # If `features` runs a model, its stage sets the device to a GPU, where it finds one.
    features_want_gpu: bool = False
    feature_device = torch.device("cpu")
    # Patterns for the names of the modules that LoRA adapts, and of parameters it leaves to train.
    lora_targets: ClassVar[str | None] = None
    lora_trained: str | None = None

    def __init__(self, settings: ModelSettings, tokenizer: Path) -> None:
        """`tokenizer` is the folder that `write_tokenizer` filled."""
        self.settings = settings
        # If so, every example's audio in training is what `frozen_output` gave.
        self.stores_frozen = settings.stores_frozen

    def features(self, waveform: np.ndarray) -> np.ndarray:
        """[frames, width] for the `features` stage to store, and `collate` to get as audio."""
        raise UserError(f"{self.settings.recipe} has no features to precompute.")

    @abstractmethod
    def collate(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Runs in the loader's workers, on the CPU. `rng` is the only randomness allowed."""

    def collate_for_training(self, examples: Sequence[Example], rng: np.random.Generator) -> Batch:
        """Unlike a dev batch, it need not have one row for each example."""
        return self.collate(examples, rng)

    @abstractmethod
    def build(self) -> nn.Module:
        """The model in fp32, whose `forward(**batch.tensors)` gives `{name: sum of that loss}`.

        Every trainable parameter must take part in every forward pass.
        """

    def loss_weights(self, step: int) -> Mapping[str, float]:
        """The weight of each named loss; 1 for any left out."""
        return {}

    @abstractmethod
    def groups(self, model: nn.Module) -> Mapping[str, Sequence[nn.Module]]:
        """The names that `train.groups` can use, each with its layers from input to output.

        A parameter belongs to the first group that holds it, or else trains at the base rate.
        """

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The repeated layers: the units of sharding, activation checkpointing and compiling."""

    def frozen_layers(self, model: nn.Module) -> Sequence[nn.Module]:
        """The front end, and the encoder's layers under `train.top_layers`. All are pretrained."""
        raise UserError(
            f"train.top_layers: the {self.settings.recipe} recipe does not support this. Set it "
            "to null, and freeze layers with train.groups."
        )

    def frozen_output(
        self, model: nn.Module, tensors: Mapping[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """[batch, frames, width] and each clip's frames, from a batch collated from waveforms."""
        raise UserError(
            f"features.precompute: the {self.settings.recipe} recipe cannot store the output of "
            "frozen layers. Set it to false."
        )

    def check(self, dev: DevSet) -> None:
        """Raises before training for what would make `answers` fail."""

    @abstractmethod
    def answers(self, model: nn.Module, dev: DevSet, samples: Path) -> Iterator[DevHypothesis]:
        """This rank's share of the texts to score. It may make the folder `samples` for MLflow."""

    @abstractmethod
    def export(self, model: nn.Module, out: Path) -> None:
        """Fills the folder `out` with all that the upstream library needs, offline."""

    def tune_export(self, folder: Path, dev: Callable[[], Iterator[Example]]) -> None:
        """Fits an export's decoding settings to the dev rows, which `dev()` gives as waveforms.

        It follows `export` only where dev rows are at hand, so the export must work without it.
        """

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, device: torch.device) -> Any:
        """Opens an export, or an upstream model's folder, for inference."""


class SpeechToText(Recipe):
    longest_segment_s: float | None = None  # If set, longer clips get `Example.breaks`.

    @abstractmethod
    def predict(self, model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> list[str]:
        """One hypothesis for each example of a collated batch, for the dev WER."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, device: torch.device) -> Transcriber: ...

    def listen(self, model: nn.Module, examples: Sequence[Example]) -> list[Heard]:
        """What the pretrained model writes for clips of one language, for `train.keep_style`."""
        batch = self.collate(examples, np.random.default_rng(0))
        texts = self.predict(model, batch.to(next(model.parameters()).device))
        return [([e.utterance], text) for e, text in zip(examples, texts, strict=True)]

    def segment(self, model: nn.Module, examples: Sequence[Example]) -> list[Breaks]:
        """For clips over `longest_segment_s`, by the pretrained model's alignment."""
        return [() for _ in examples]

    def answers(self, model: nn.Module, dev: DevSet, samples: Path) -> Iterator[DevHypothesis]:
        for micro in (micro for micro in dev.batches() if micro.utterances):
            hypotheses = self.predict(model, micro.batch.to(dev.device))
            yield from (
                DevHypothesis(*pair) for pair in zip(micro.utterances, hypotheses, strict=True)
            )


def require_attention(settings: ModelSettings, *choices: str, hint: str = "") -> None:
    """Refuses a `train.attention` that is not among the recipe's `choices`."""
    if (asked := settings.train.attention) not in choices:
        raise UserError(
            f'train.attention: the {settings.recipe} recipe has no "{asked}". '
            f"Choose {' or '.join(choices)}. {hint}".strip()
        )


def recipe_class(name: str, root: Path | None = ROOT) -> type[Recipe]:
    return class_in(recipe_folder(name, root, "recipe"), "recipe", Recipe)


def load_recipe(settings: ModelSettings, tokenizer: Path, root: Path | None = ROOT) -> Recipe:
    return recipe_class(settings.recipe, root)(settings, tokenizer)
