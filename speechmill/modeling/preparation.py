"""What the `tokenizer` stage asks of a recipe. It needs no model, and so no PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechmill.base.errors import UserError
from speechmill.base.paths import ROOT
from speechmill.base.startup import large_imports
from speechmill.corpus.store import Corpus, Utterance
from speechmill.params.entry import ModelSettings
from speechmill.params.recipes import import_from, recipe_folder, recipe_folders, require_extra
from speechmill.text.tokenizers import Measure

if TYPE_CHECKING:
    from speechmill.batching.loader import Example

Texts = Mapping[str, Sequence[str]]  # Training transcripts, by language.


class Preparation(ABC):
    """The base of `Recipe`."""

    @classmethod
    def fit_to_corpus(cls, settings: ModelSettings, *, longest_s: float) -> ModelSettings:
        """The settings that `write_tokenizer` gets, given the corpus's longest clip."""
        return settings

    @classmethod
    @abstractmethod
    def write_tokenizer(cls, settings: ModelSettings, texts: Texts, out: Path) -> Measure:
        """Writes `tokenizer.json`, and whatever else the recipe needs, into the folder `out`.

        `texts` has a sample of training transcripts for every language of the corpus.
        """

    @classmethod  # noqa: B027
    def study_audio(
        cls, settings: ModelSettings, read: Callable[[int], Iterator["Example"]], out: Path
    ) -> None:
        """Adds to the tokenizer's folder what the recipe takes from audio, such as statistics.

        `read(sample_rate)` gives a sample of the training utterances. Stored features are made
        again when a `*.safetensors` file in the folder changes.
        """

    @classmethod  # noqa: B027
    def study_corpus(cls, settings: ModelSettings, corpus: Corpus, out: Path) -> None:
        """Adds to the tokenizer's folder what the recipe takes from all rows, such as speakers.

        After a warm start, `out` already holds the release's files.
        """

    @classmethod
    def write_language_model(
        cls,
        settings: ModelSettings,
        texts: Texts,
        scored: Iterable[tuple[str, Utterance]],
        out: Path,
    ) -> Iterable[tuple[str, str]]:
        """Adds one to the tokenizer's folder, without the sentences of the dev and test rows.

        `scored` gives those rows, each after the name of its set. It returns (heading, sample id)
        for those whose sentences it left out, for the stage to count.
        """
        return ()

    @classmethod
    def review_corpus(
        cls,
        settings: ModelSettings,
        corpus: Corpus,
        texts: Texts,
        tokenizer: Path,
    ) -> Iterator[tuple[str, str]]:
        """Rows that the user should know of, as (heading, sample id), for the stage to count."""
        return iter(())


def preparation_class(name: str) -> type[Preparation]:
    """A library recipe may keep this part of itself in `tokenizer.py`, which is quick to import.

    A project's own copy is always asked whole, since its `recipe.py` may override any method.
    """
    folder = recipe_folder(name, ROOT, "recipe")
    is_apart = (folder / "tokenizer.py").exists() and folder == recipe_folders(None).get(name)
    return class_in(folder, "tokenizer" if is_apart else "recipe", Preparation)


def class_in(folder: Path, module_name: str, base: type) -> Any:
    """The subclass of `base` that a recipe's module defines."""
    require_extra(folder, "recipe")
    is_library_model = module_name == "recipe" and folder in recipe_folders(None).values()
    if is_library_model:
        _import_transformers()
    with large_imports(without=["boto3"] if is_library_model else ()):  # For SageMaker.
        module = import_from(folder, module_name)
    found = [
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, base)
        and value.__module__ == module.__name__
    ]
    if len(found) != 1:
        raise UserError(f"{folder / module_name}.py must define exactly one subclass of Recipe.")
    return found[0]


def _import_transformers() -> None:
    """If it finds these, each model imports them, for object detection and assisted generation."""
    with large_imports(without=["scipy", "sklearn"]):
        from transformers import utils

        utils.is_scipy_available()  # It remembers the answers.
        utils.is_sklearn_available()
