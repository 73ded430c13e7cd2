"""One entry under `models:`: a recipe's preset, with the user's keys laid over it."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from speechmill.base.errors import UserError
from speechmill.base.settings import Settings, added, parse_settings
from speechmill.batching.settings import BatchSettings
from speechmill.evaluation.speaker import Sampling
from speechmill.params.decoding import trained_options
from speechmill.params.presets import read_preset
from speechmill.params.publishing import ConvertSettings
from speechmill.params.recipes import import_from, recipe_folder, speaks
from speechmill.params.training import TrainSettings
from speechmill.params.yaml_files import read_yaml as read_yaml

# Ways to say one thing: giving any of them drops the preset's.
_ALTERNATIVES = (
    {"steps", "epochs", "hours"},
    {"warmup_steps", "warmup_ratio", "warmup_epochs"},
    {"micro_batches", "effective_batch"},
)
AUTO_BATCH = {"auto": True, "max_seconds": None, "max_utterances": None, "pack": False}


class TokenizerSettings(Settings):
    vocab_size: PositiveInt = 1024  # Of one trained from nothing.
    new_tokens: NonNegativeInt = 8192  # Added at most to a pretrained one.
    max_sentences: PositiveInt = 2_000_000
    max_clips: PositiveInt = 4000
    max_unknown_rate: float = Field(0.0, ge=0, le=1)


class FeatureSettings(Settings):
    precompute: bool = False


class Batching(BatchSettings):
    auto: bool = False
    memory_gb: PositiveFloat | None = None

    @model_validator(mode="after")
    def _probes_padded_batches(self) -> Self:
        if self.auto and self.pack:
            raise ValueError("auto measures padded batches. Set auto or pack to false.")
        return self


class EvaluateSettings(Settings):
    beams: PositiveInt = 1
    batch_seconds: PositiveFloat = 200.0
    max_samples: PositiveInt | None = None
    slices: tuple[str, ...] = added(())  # Columns of the manifests, to score by.
    base: bool = added(True)  # Score the pretrained model too.

    asr: str | None = None  # From here on, for text to speech alone.
    prompts: str | None = None
    dev_prompts: PositiveInt = 64
    steps: PositiveInt = Sampling.steps
    guidance: float = Field(Sampling.guidance, ge=0)
    withhold_text: bool = False

    def sampling(self) -> Sampling:
        return Sampling(self.steps, self.guidance)


class ModelSettings(Settings):
    recipe: str
    preset: str = "tiny"
    revision: NonNegativeInt = added(0)  # Raising it trains anew, with today's preset.
    pretrained: str | None = None
    model: dict[str, Any] = {}  # Checked by the recipe's own `Options`.
    tokenizer: TokenizerSettings = TokenizerSettings()
    features: FeatureSettings = FeatureSettings()
    batch: Batching
    train: TrainSettings
    terms: str | None = added(None)  # A file of those that the export is to carry.
    evaluate: EvaluateSettings = EvaluateSettings()
    convert: ConvertSettings = added(ConvertSettings())

    @property
    def stores_frozen(self) -> bool:
        """Whether its stored features are the output of the frozen layers."""
        return self.features.precompute and self.train.top_layers is not None

    def running_frozen(self) -> Self:
        """The same run with the frozen layers in each step, as a stand-in clip needs."""
        changed = {"features": FeatureSettings()} if self.stores_frozen else {}
        return self.model_copy(update=changed)


def shape_of(entry: ModelSettings) -> dict[str, Any]:
    """The settings that two runs must share for one to start from the other's weights."""
    values = entry.model_dump(mode="json")
    values["model"] = trained_options(entry.recipe, values["model"])
    shape = {key: values[key] for key in ("recipe", "pretrained", "model", "tokenizer")}
    if entry.train.top_layers is not None:
        shape["train.top_layers"] = entry.train.top_layers
    return {**shape, "train.lora": values["train"]["lora"]}


def resolve_entry(entry: Any, root: Path | None, key: str) -> ModelSettings:
    """Validates `entry`, which stands under `key` in `params.yaml`."""
    where = f"params.yaml, {key}"
    if not isinstance(entry, dict) or not isinstance(entry.get("recipe"), str):
        parse_settings(ModelSettings, entry, key=key)  # Raises, and names a misspelt key.
    folder = recipe_folder(entry["recipe"], root, f"{where}.recipe")
    base = read_preset(entry, root, key)
    fine_tuning = base.pop("with_pretrained", {})
    if entry.get("pretrained") not in (None, "preset"):
        base = _overlay(base, fine_tuning)
    if entry.get("batch") == "auto":  # Memory is then the only cap.
        entry = {**entry, "batch": AUTO_BATCH}
    settings = _overlay(base, entry)
    checked = parse_settings(
        import_from(folder, "options").Options, settings.get("model"), key=f"{key}.model"
    )
    settings["model"] = checked.model_dump(mode="json")
    _apply_effective_batch(settings, where)
    resolved = parse_settings(ModelSettings, settings, key=key)
    _check_against_recipe(resolved, folder, where)
    return _allow_for_augmenting(resolved, folder, where)


def _allow_for_augmenting(entry: ModelSettings, folder: Path, where: str) -> ModelSettings:
    """Gives `batch` the slowest speed, since that is all that the batch plan sees."""
    augment, off = entry.train.augment, "set train.augment to false"
    slowest = min(augment.speed[0], 1.0)
    if entry.batch.slowest_speed not in (1, slowest):
        raise UserError(f"{where}.batch.slowest_speed: train.augment.speed sets this. Remove it.")
    if augment.is_on and speaks(folder):
        raise UserError(
            f"{where}.train.augment: a text-to-speech model would learn to speak with the noise "
            f"and distortion. Remove the key, or {off}."
        )
    if augment.is_on and entry.features.precompute:
        raise UserError(
            f"{where}.train.augment changes waveforms, but this model trains from stored features. "
            f"Set features.precompute to false, or {off}."
        )
    batch = entry.batch.model_copy(update={"slowest_speed": slowest})
    return entry.model_copy(update={"batch": batch})


def _check_against_recipe(entry: ModelSettings, folder: Path, where: str) -> None:
    if entry.batch.pack and not getattr(import_from(folder, "options"), "PACKS", False):
        raise UserError(f"{where}.batch.pack: the {entry.recipe} recipe cannot pack sequences.")
    if entry.train.top_layers is not None and (speaks(folder) or not entry.pretrained):
        raise UserError(
            f"{where}.train.top_layers freezes the rest of a pretrained speech recogniser's "
            "encoder. Name one in `pretrained`, or set top_layers to null."
        )
    if speaks(folder) and not entry.evaluate.asr:
        raise UserError(
            f"{where}.evaluate.asr: a text-to-speech model needs a judge. Name a speech "
            "recognition export, or a hub id such as openai/whisper-small. See "
            "docs/reference/evaluation.md."
        )
    if not speaks(folder) and (entry.evaluate.asr or entry.evaluate.prompts):
        raise UserError(f"{where}.evaluate: asr and prompts are only for text to speech.")


def _overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    # The word keeps a key in `params.yaml`, for `dvc exp run -S`, without fixing its value.
    over = {key: value for key, value in over.items() if value != "preset"}
    given = {key for key, value in over.items() if value is not None}
    replaced = {key for keys in _ALTERNATIVES if keys & given for key in keys}
    if "steps" in replaced:  # A length that is given is not cut short by the preset's limit.
        replaced.add("max_epochs")
    merged = {key: value for key, value in base.items() if key not in replaced}
    for key, value in over.items():
        if isinstance(merged.get(key), dict) and (value is None or isinstance(value, dict)):
            value = _overlay(merged[key], value or {})
        merged[key] = value
    return merged


def _apply_effective_batch(settings: dict[str, Any], where: str) -> None:
    train, batch = settings.get("train"), settings.get("batch")
    if not (isinstance(train, dict) and isinstance(batch, dict)):
        return
    wanted, size = train.get("effective_batch"), batch.get("size")
    if not isinstance(wanted, int):
        return
    if "micro_batches" in train:
        raise UserError(f"{where}.train: give micro_batches or effective_batch, not both.")
    if not isinstance(size, int) or size < 1 or wanted % size:
        raise UserError(
            f"{where}.train.effective_batch: needs a constant batch.size that divides {wanted}."
        )
    train["micro_batches"] = wanted // size
