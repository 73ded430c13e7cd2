"""Settings that cannot be meant. `rehearse` and the start of training give the same warnings."""

from collections import Counter
from collections.abc import Iterator

from speechmill.params.entry import ModelSettings
from speechmill.training.schedule import Schedule
from speechmill.training.state import State

_FEWEST_STEPS, _FEWEST_STEPS_FROM_SCRATCH = 200, 1000
# Large models are trained from nothing at 1e-4 and above, and small ones at 5e-4 and above.
_LARGE_MODEL, _SCRATCH_RATE_IF_LARGE, _SCRATCH_RATE = 500_000_000, 1e-4, 5e-4


def schedule_warnings(settings: ModelSettings, schedule: Schedule, length: int) -> Iterator[str]:
    """For a run of `length` steps."""
    train = settings.train
    is_trained = settings.pretrained or train.warm_start or train.resume_from
    fewest = _FEWEST_STEPS if is_trained else _FEWEST_STEPS_FROM_SCRATCH
    whole = train.schedule_steps or length
    if length < fewest and not train.overfit:
        yield (
            f"The run has {length:,} steps, which may be too few to learn from: "
            f"{'fine-tuning' if is_trained else 'training from nothing'} often takes "
            f"{fewest:,} or more. Make it longer, or lower train.micro_batches or the caps under "
            "`batch`."
        )
    if (warmup := schedule.warmup(whole)) >= whole:
        yield (
            f"The warm-up of {warmup:,} steps never ends in a run of {whole:,}. "
            "Give train.warmup_ratio instead, such as 0.02."
        )
    # "100%" says that only the last step is meant, and that step is always evaluated and saved.
    period, minutes = schedule.period(train.checkpoint_every, length), train.checkpoint_minutes
    if train.checkpoint_every != "100%" and (period > length or (period == length and not minutes)):
        but = f", except every {minutes:g} minutes" if minutes else ", except at a best dev score"
        yield (
            f"No checkpoint is saved before the last of the run's {length:,} steps{but}, as "
            f"train.checkpoint_every is {train.checkpoint_every}. Give a share such as 10%."
        )
    if train.evaluate_every != "100%" and schedule.period(train.evaluate_every, length) >= length:
        yield (
            f"No evaluation comes before the last of the run's {length:,} steps, as "
            f"train.evaluate_every is {train.evaluate_every}. Give a share such as 10%."
        )
    for name, group in train.groups.items():
        if not group.frozen and group.frozen_until >= whole:
            yield (
                f"train.groups.{name}.frozen_until is {group.frozen_until:,}, so a run of "
                f"{whole:,} steps never trains that group. Lower it, or set frozen to true."
            )


def entry_warnings(settings: ModelSettings, state: State, *, has_dev: bool) -> Iterator[str]:
    """Those that hold for a run of any length."""
    train = settings.train
    if not has_dev:
        yield (
            "No evaluation is possible, as there are no dev utterances. Add a source with "
            "`split: dev`, or raise corpus.dev_share."
        )
    if settings.pretrained and not train.lora:
        yield from _rate_warning(settings, state)


def _rate_warning(settings: ModelSettings, state: State) -> Iterator[str]:
    """Of the largest group alone: new heads do need a high rate."""
    sizes: Counter[str] = Counter()
    for group in state.strategy.optimizer.groups:
        sizes[group["name"]] += sum(parameter.numel() for parameter in group["params"])
    ((name, _),) = sizes.most_common(1)
    if name == "head" and settings.train.top_layers == 0:  # Only a new head is trained.
        return
    given = settings.train.groups.get(name)
    key, rate = "train.learning_rate", settings.train.learning_rate
    if given and given.learning_rate:
        key, rate = f"train.groups.{name}.learning_rate", given.learning_rate
    is_large = sum(p.numel() for p in state.model.parameters()) >= _LARGE_MODEL
    if rate >= (limit := _SCRATCH_RATE_IF_LARGE if is_large else _SCRATCH_RATE):
        yield (
            f"{key} is {rate:g}, a learning rate for training from scratch, which can undo what "
            f"the pretrained weights know. Fine-tune at about {limit / 5:g}."
        )


def memory_warning(peak: float, room: float, where: str) -> Iterator[str]:
    if peak > room:
        yield (
            f"The largest batch cannot fit: a rank needs {peak / 1e9:.3g} GB of memory, and "
            f"{where} leaves {room / 1e9:.3g} GB for tensors. Lower the caps under `batch`, set "
            "batch.auto or train.activation_checkpointing to true, or train.strategy to fsdp."
        )
