"""A model's `train:` key in `params.yaml`; docs/reference/params.md explains each setting."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from speechmill.base.settings import Settings, added

Fraction = Annotated[float, Field(ge=0, lt=1)]
# In the environment of ranks on one machine, which then meet through files in that folder.
MEETING_FOLDER = "SPEECHMILL_MEETING_FOLDER"
# Steps, or text such as "2 epochs" or "10%" (of the run).
Interval = PositiveInt | str
INTERVAL = re.compile(r"(?P<amount>\d+\.?\d*|\.\d+) ?(?P<unit>epochs?|%)", re.ASCII)
# They choose among a run's checkpoints, so changing one exports again and trains nothing twice.
_SELECTION = {"export", "dev_metric", "average_best", "patience", "base_share"}


def _within(least: float, most: float) -> AfterValidator:
    def check(ends: tuple[float, float]) -> tuple[float, float]:
        if not least <= ends[0] <= ends[1] <= most:
            raise ValueError(
                f"should be [lowest, highest], both from {least:g} to {most:g}, not {list(ends)}."
            )
        return ends

    return AfterValidator(check)


class GroupSettings(Settings):
    learning_rate: PositiveFloat | None = None
    layer_decay: float = Field(1.0, gt=0, le=1)
    frozen: bool = False
    frozen_until: NonNegativeInt = 0


class SpecAugmentSettings(Settings):
    frequency_masks: NonNegativeInt = 0
    frequency_bins: NonNegativeInt = 27
    time_masks: NonNegativeInt = 0
    time_frames: NonNegativeInt = 40
    time_ratio: Fraction = 0.05


class AugmentSettings(Settings):
    """Each clip draws its own value from each range."""

    speed: Annotated[tuple[float, float], _within(0.5, 2)] = (1.0, 1.0)
    reverb_probability: float = Field(0.0, ge=0, le=1)
    rt60_s: Annotated[tuple[float, float], _within(0.05, 3)] = (0.2, 0.8)
    noise: str | None = Field(None, min_length=1)  # A folder of recordings.
    noise_probability: float = Field(0.5, ge=0, le=1)
    vary_noise: bool = True
    snr_db: Annotated[tuple[float, float], _within(-20, 60)] = (0.0, 20.0)
    telephone_probability: float = Field(0.0, ge=0, le=1)
    gain_db: Annotated[tuple[float, float], _within(-60, 60)] = (0.0, 0.0)

    @property
    def is_on(self) -> bool:
        by_chance = self.noise or self.reverb_probability or self.telephone_probability
        return bool(by_chance) or self.speed != (1, 1) or self.gain_db != (0, 0)


class LoraSettings(Settings):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    dropout: Fraction = 0.0


class SlurmSettings(Settings):
    nodes: PositiveInt = 1
    options: tuple[str, ...] = ()  # For sbatch.

    @field_validator("options")
    @classmethod
    def _each_is_one_option(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for option in options:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option):
                raise ValueError(f'write "{option}" as one long option, such as --partition=gpu.')
        return options


class Learning(Settings):
    """What decides the exported weights. `identity` is the part that decides the run."""

    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    hours: PositiveFloat | None = None
    max_epochs: PositiveFloat | None = added(None)  # Ends a run of `steps` sooner.
    schedule_steps: PositiveInt | None = None
    micro_batches: PositiveInt = 2
    seed: NonNegativeInt = 0

    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    min_learning_rate: float = Field(0.0, ge=0)
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: Fraction | None = None
    warmup_epochs: PositiveFloat | None = added(None)
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: float = Field(0.01, ge=0)
    clip_norm: PositiveFloat | None = 1.0
    groups: dict[str, GroupSettings] = {}
    top_layers: NonNegativeInt | None = added(None)  # Of the encoder. Those under them are frozen.

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32"
    tf32: bool = True
    ema_decay: Fraction | None = None
    dropout: Fraction | None = None
    batch_norm: Literal["batch", "fixed"] = added("batch")  # Whose statistics it trains with.
    spec_augment: SpecAugmentSettings = SpecAugmentSettings()
    augment: AugmentSettings = added(AugmentSettings())
    lora: LoraSettings | None = None
    # Plain transcripts take the pretrained model's casing and punctuation.
    keep_style: bool = added(False)

    export: Literal["auto", "last", "best"] = added("auto")
    dev_metric: Literal["wer", "cer", "loss"] = added("wer")
    average_best: PositiveInt = added(1)
    patience: PositiveInt | None = added(None)  # Evaluations in a row without progress.
    base_share: float = added(0.0, ge=0, lt=1)  # Of the pretrained weights in the export, at most.

    resume_from: str | None = None
    weights_only: bool = False
    warm_start: bool = False
    max_samples: PositiveInt | None = None
    overfit: PositiveInt | None = None


class TrainSettings(Learning):
    """Adds how and where the run is carried out. A change to these resumes the same run."""

    effective_batch: PositiveInt | None = None  # Another way to give micro_batches.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    processes: PositiveInt = 1  # On each node.
    strategy: Literal["ddp", "fsdp", "deepspeed"] = "ddp"
    hosts: tuple[str, ...] = ()
    slurm: SlurmSettings | None = None
    workers: NonNegativeInt = 0
    activation_checkpointing: bool = False
    compile: bool = False
    attention: str = "sdpa"

    checkpoint_every: Interval = 500
    checkpoint_minutes: PositiveFloat | None = added(None)  # Since the last one, at the most.
    keep_checkpoints: PositiveInt = 3
    milestone_every: Interval | None = None
    evaluate_every: Interval = 500
    dev_samples: PositiveInt = 2000
    log_every: Interval = 10
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    peak_tflops: PositiveFloat | None = None

    time_limit_s: PositiveFloat | None = None
    timeout_s: PositiveFloat = 1800.0
    max_restarts: NonNegativeInt = 3
    max_skipped_steps: NonNegativeInt = 20
    max_unreadable_rate: float = Field(0.01, ge=0, le=1)

    @field_validator("augment", mode="before")
    @classmethod
    def _false_is_off(cls, value: object) -> object:
        """How a user switches off all of a preset's augmentation."""
        return {} if value is False else value

    @field_validator(
        "checkpoint_every", "milestone_every", "evaluate_every", "log_every", mode="wrap"
    )
    @classmethod
    def _is_an_interval(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        if isinstance(value, str) and (match := INTERVAL.fullmatch(value)):
            amount = float(match["amount"])
            if amount > 0 and (match["unit"] != "%" or amount <= 100):
                return value
        try:
            # Digits in quotes are steps too.
            return check(int(value) if isinstance(value, str) else value)
        except ValueError:
            raise ValueError(
                "should be a number of steps above 0, a number of epochs such as 2 epochs, or a "
                f"share of the run such as 10%, not {value!r}."
            ) from None

    @field_validator("hosts")
    @classmethod
    def _each_is_one_host(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        for host in hosts:
            if not re.fullmatch(r"(\w[\w.@-]*@)?[\w:][\w.:-]*", host, re.ASCII):
                raise ValueError(
                    f'"{host}" is not HOST or USER@HOST. Put options in ssh\'s config.'
                )
            if hosts.count(host) > 1:
                raise ValueError(f"{host} is listed twice. For more ranks on it, raise processes.")
        return hosts

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(length is not None for length in (self.steps, self.epochs, self.hours)) != 1:
            raise ValueError("give the run's length as one of steps, epochs and hours.")
        warmups = ("warmup_steps", "warmup_ratio", "warmup_epochs")
        if len(given := [key for key in warmups if getattr(self, key) is not None]) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both.")
        if self.min_learning_rate > self.learning_rate:
            raise ValueError(
                f"min_learning_rate ({self.min_learning_rate}) is above learning_rate "
                f"({self.learning_rate}); lower it too."
            )
        if self.hosts and self.slurm:
            raise ValueError("give hosts or slurm, not both.")
        if self.strategy == "deepspeed" and self.optimizer == "muon":
            raise ValueError("muon needs whole matrices, which deepspeed cuts up. Use ddp or fsdp.")
        if self.weights_only and not self.resume_from:
            raise ValueError("weights_only needs a checkpoint's folder in resume_from.")
        self.check_world_size(self.nodes * self.processes)
        return self

    @property
    def nodes(self) -> int:
        return self.slurm.nodes if self.slurm else len(self.hosts) or 1

    def check_world_size(self, size: int) -> None:
        if self.micro_batches % size:
            enough = -(-self.micro_batches // size) * size
            raise ValueError(
                f"a step's {self.micro_batches} micro_batches cannot be dealt evenly to {size} "
                f"processes. Set micro_batches to a multiple of {size}, such as {enough}."
            )

    def learning(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(Learning.model_fields))

    def identity(self) -> dict[str, Any]:
        """What two runs share if one continues the other: under a pinned schedule, not length."""
        ignored = _SELECTION | ({"steps", "epochs", "max_epochs"} if self.schedule_steps else set())
        return {key: value for key, value in self.learning().items() if key not in ignored}
