"""`open_model`: how the commands, the stages, the judge and the Python API all find a model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechmill.base.errors import UserError
from speechmill.base.paths import ModelPaths, nearest_root
from speechmill.base.startup import keep_freed_memory, large_imports
from speechmill.evaluation.speaker import Speaker
from speechmill.modeling import exports
from speechmill.modeling.language_detection import UNDETERMINED
from speechmill.modeling.model_types import is_parakeet
from speechmill.modeling.pretrained import fetch_pretrained
from speechmill.modeling.recogniser import Recogniser
from speechmill.params.recipes import NO_RECIPE, recipe_folder, speaks
from speechmill.runtimes.converted import is_converted
from speechmill.runtimes.loading import load_converted
from speechmill.runtimes.memory import explaining_memory
from speechmill.text.languages import Languages
from speechmill.text.terms import own_terms

if TYPE_CHECKING:
    import torch

    # None is the first GPU, if there is one. A name is the user's choice, and may be refused.
    Device = torch.device | str | None


@dataclass(frozen=True)
class StoredModel:
    """A model on this machine's disk. Only loading it imports PyTorch, unless it is converted."""

    folder: Path
    recipe: str

    @cached_property
    def info(self) -> exports.ExportInfo | None:
        """None for a model from elsewhere."""
        is_export = (self.folder / exports.FILE).exists()
        return exports.ExportInfo.load(self.folder) if is_export else None

    @property
    def trained_languages(self) -> list[str]:
        return self.info.languages if self.info else []

    @property
    def code(self) -> Path:
        """Its recipe's folder."""
        return recipe_folder(self.recipe, nearest_root(), "recipe")

    @property
    def speaks(self) -> bool:
        return self.recipe != NO_RECIPE and speaks(self.code)

    @property
    def is_stock_parakeet(self) -> bool:
        """In transformers' layout, which runs without the recipe and without NeMo."""
        is_archive = any(self.folder.glob("*.nemo")) and not any(self.folder.glob("model*.safe*"))
        return self.recipe == "parakeet" and is_parakeet(self.folder) and not is_archive

    def require_recogniser(self) -> None:
        if self.speaks:
            raise UserError(
                f"{self.folder} is text to speech. Name a speech recognition model, or use "
                "`speechmill speak`."
            )

    def require_speaker(self) -> None:
        if not self.speaks:
            raise UserError(
                f"{self.folder} is speech recognition. Name a text-to-speech model, or use "
                "`speechmill transcribe`."
            )

    def language_code(self, label: str, where: str = "--language") -> str:
        """An export knows the languages that its project added."""
        return label if label in self.trained_languages else Languages().require(label, where).code

    def recogniser(self, device: "Device" = None) -> Recogniser:
        self.require_recogniser()
        name, trained = str(self.folder), self.trained_languages
        if self.recipe == NO_RECIPE:  # It is told so where no language is given.
            trained = [UNDETERMINED]
        terms = own_terms(self.folder)
        if is_converted(self.folder):
            return Recogniser(self.network(device), name, trained).with_terms(terms)
        chosen = _torch_device(device)
        return Recogniser(self._cast_network(chosen), name, trained, chosen).with_terms(terms)

    def speaker(self, device: "Device" = None) -> Speaker:
        self.require_speaker()
        if is_converted(self.folder):
            return self.network(device)
        return self._cast_network(_torch_device(device))

    def network(self, device: "Device" = None) -> Any:
        """What the recipe's `load` returns, or a converted model's runtime."""
        with exports.opening(self.folder), self.explaining_errors():
            if is_converted(self.folder):
                return load_converted(self.folder, _gpu(device), insist=isinstance(device, str))
            if (chosen := _torch_device(device)).type == "cpu":
                keep_freed_memory()
            if self.is_stock_parakeet:
                from speechmill.modeling.stock.parakeet import open_parakeet

                return open_parakeet(self.folder, chosen, self.trained_languages)
            if self.recipe == NO_RECIPE:
                from speechmill.modeling.stock.other_models import StockTranscriber

                return StockTranscriber(self.folder, chosen)
            from speechmill.modeling.recipe import recipe_class

            return recipe_class(self.recipe, nearest_root()).load(self.folder, chosen)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """A library may raise anything for a model from elsewhere. That becomes a message."""
        try:
            with explaining_memory(self.folder):
                yield
        except UserError:
            raise
        except Exception as error:
            if self.info:
                raise
            raise UserError(f"{self.folder} cannot be run: {error!r}.") from None

    def _cast_network(self, device: "torch.device") -> Any:
        from speechmill.modeling.casting import cast_once, is_mixed

        network = self.network(device)
        if is_mixed(device):
            cast_once(network)
        return network


def open_model(name: str | Path, recipe: str | None = None, where: str = "model") -> StoredModel:
    """`name` is the folder of an export, a release or a converted model; an entry of the project,
    for its export; or a hub id, which is downloaded. `where` is the key or argument that gave it.
    """
    root, path = nearest_root(), Path(name).expanduser()
    if root and not path.exists() and len(path.parts) == 1:
        export = root / ModelPaths(path.name).export
        path = export if export.is_dir() else path
    folder = fetch_pretrained(str(path if path.exists() else name), where=where)
    if recipe and recipe != NO_RECIPE:
        recipe_folder(recipe, root, "--recipe")
    try:
        return StoredModel(folder, recipe or exports.recipe_of(folder, root) or _no_recipe(folder))
    except UserError as error:
        if where != "model":
            raise UserError(f"{where}: {error}") from None
        may_help = (folder / "config.json").exists()
        raise UserError(f"{error}{' Give --recipe.' * may_help}") from None


def _no_recipe(folder: Path) -> str:
    with large_imports():
        from speechmill.modeling.stock.other_models import require_stock
    require_stock(folder)
    return NO_RECIPE


def _torch_device(device: "Device") -> "torch.device":
    with large_imports():
        import torch

    if not isinstance(device, str):
        return device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError):  # The second is from a build without CUDA.
        raise UserError(f'device: PyTorch cannot use "{device}" here. Try "cpu".') from None


def _gpu(device: "Device") -> int | None:
    """The number of the GPU that a converted model should use; None for the CPU."""
    named = re.fullmatch(r"cpu|(cuda)(?::(\d+))?", str(device or "cuda"))
    if not named:
        raise UserError(f'device: a converted model runs on "cpu" or "cuda", not on "{device}".')
    return int(named[2] or 0) if named[1] else None
