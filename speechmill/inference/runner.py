"""A model, and the ranks that run it over a corpus."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, sha256_file
from speechmill.base.paths import nearest_root
from speechmill.base.progress import note
from speechmill.modeling.opening import StoredModel, open_model
from speechmill.params.entry import Batching, EvaluateSettings, ModelSettings
from speechmill.params.recipes import edited_files
from speechmill.params.training import TrainSettings
from speechmill.text.terms import Terms

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Runner:
    folder: Path  # An export, a release, or an upstream model.
    entry: ModelSettings  # Its `train` gives the ranks, and `evaluate` the batch size.
    terms: Terms = ()  # Beside any that the model carries.

    @classmethod
    def open(
        cls,
        model: str,
        recipe: str | None = None,
        *,
        evaluate: EvaluateSettings | None = None,
        processes: int = 1,
        train: TrainSettings | None = None,
        terms: Terms = (),
    ) -> Self:
        """MODEL of a command, on `processes` ranks of this machine, or else on those of `train`."""
        found = open_model(model, recipe)
        if terms:
            found.require_recogniser()
        train = train or TrainSettings(steps=1, processes=processes, micro_batches=processes)
        evaluate = evaluate or EvaluateSettings(batch_seconds=50)
        entry = ModelSettings(recipe=found.recipe, batch=Batching(), train=train, evaluate=evaluate)
        return cls(found.folder, entry, terms)

    @cached_property
    def model(self) -> StoredModel:
        """An earlier release may be of another recipe than its entry now is."""
        stored = StoredModel(self.folder, self.entry.recipe)
        return replace(stored, recipe=stored.info.recipe) if stored.info else stored

    def fingerprint(self) -> str:
        """Of all that decides what the model gives. The number of ranks does not."""
        if not self.folder.exists():
            raise UserError(f"{self.folder} holds no model. Run `dvc checkout` or `dvc repro`.")
        # `fingerprint_pretrained` only samples the weights, and might miss a new head.
        files = self.folder.iterdir() if self.folder.is_dir() else [self.folder]
        weights = {file.name: sha256_file(file) for file in files if file.is_file()}
        root, recipe = nearest_root(), self.model.recipe
        edits = edited_files(recipe, root) if root else {}
        return fingerprint([weights, recipe, edits, self.entry.evaluate.batch_seconds, *self.terms])

    def on_this_machine(self) -> Self:
        """A model that was trained elsewhere can still be run on fewer GPUs, or none."""
        import torch

        train, gpus = self.entry.train, torch.cuda.device_count()
        is_on_cpu = train.device == "cpu" or (train.device == "auto" and not gpus)
        if train.hosts or train.slurm or is_on_cpu:
            return self
        if not gpus:
            note("This machine has no GPU that PyTorch can use, so one CPU process decodes.")
        ranks = min(train.processes, gpus) or 1
        here = {"processes": ranks, "micro_batches": ranks, "device": "cuda" if gpus else "cpu"}
        entry = self.entry.model_copy(update={"train": train.model_copy(update=here)})
        return replace(self, entry=entry)

    def load(self, device: "torch.device") -> Any:
        """A `Recogniser` with the entry's decoding settings, or a `Speaker`."""
        if self.model.speaks:
            return self.model.speaker(device)
        settings = self.entry.evaluate
        model = self.model.recogniser(device).with_terms(self.terms)
        return replace(model, beams=settings.beams, batch_seconds=settings.batch_seconds)
