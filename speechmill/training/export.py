"""Turns a checkpoint into a model that its upstream library loads."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from speechmill.audio.reader import AudioError, AudioReader
from speechmill.base.errors import UserError
from speechmill.base.files import atomic_output, read_json, readable_like_folder
from speechmill.batching.loader import Example
from speechmill.corpus.store import Utterance
from speechmill.corpus.trained import copy_record
from speechmill.modeling.exports import ExportInfo
from speechmill.modeling.recipe import load_recipe
from speechmill.training.checkpoint_files import read_state
from speechmill.training.checkpoints import load_average
from speechmill.training.job import Job
from speechmill.training.mixing import BaseWeights
from speechmill.training.model import build_model, merge_lora
from speechmill.training.state import Progress

# As Python, the Rust libraries (safetensors, tokenizers) and `torch.save` each report it.
_NO_ROOM = re.compile(
    rf"(Errno|os error) ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\b"
    "|PytorchStreamWriter failed writing"
)


def export_checkpoint(
    checkpoint: Path,
    out: Path,
    root: Path | None,
    *,
    steps: Sequence[int] = (),
    base_share: float = 0.0,
    dev: Sequence[Utterance] = (),
    tokenizer: Path | None = None,
) -> None:
    """In one process and on the CPU, whatever strategy wrote it. `root` has the recipe.

    With `steps`, best first, the weights are the average of those checkpoints of the same run.
    `base_share` of the pretrained weights is mixed in.
    The recipe may tune the export on `dev`. `tokenizer` replaces the checkpoint's own folder.
    """
    progress, job = Progress.load(read_state(checkpoint)["progress"]), Job.load(checkpoint)
    recipe = load_recipe(job.settings, tokenizer or checkpoint / "tokenizer", root)
    model = build_model(recipe)
    base = BaseWeights(model) if base_share else None
    load_average([checkpoint.with_name(f"step-{step}") for step in steps] or [checkpoint], model)
    if base:
        base.mix_into(model, base_share)
        del base
    if job.settings.train.lora:
        merge_lora(model)
    info = ExportInfo(
        job.settings.recipe,
        job.fingerprint,
        job.data_fingerprint,
        steps[0] if steps else progress.step,
        list(read_json(checkpoint / "tokenizer" / "report.json")["languages"]),
        health=_health(progress),
        averaged=sorted(steps) if len(steps) > 1 else [],
        base_share=base_share or None,
    )
    with _explaining_a_full_disk(out), atomic_output(out, folder=True) as aside:
        recipe.export(model.eval(), aside)
        for weights in aside.rglob("*.safetensors"):
            readable_like_folder(weights)
        del model  # Tuning loads the export.
        if dev:
            recipe.tune_export(aside, partial(_examples, dev, recipe.sample_rate))
        copy_record(checkpoint, aside)
        info.save(aside)


def _health(progress: Progress) -> dict[str, float]:
    health: dict[str, float] = {"steps": progress.step, "skipped_steps": progress.skipped_steps}
    if progress.evaluations:
        health["dev_loss_finite"] = int(progress.evaluations[-1]["loss"] is not None)
    return health


def _examples(utterances: Sequence[Utterance], sample_rate: int) -> Iterator[Example]:
    reader = AudioReader(sample_rate)
    for utterance in utterances:
        with suppress(AudioError):  # Left out of the dev scores too, and counted there.
            yield Example(utterance, reader.read(*utterance.clip))


@contextmanager
def _explaining_a_full_disk(out: Path) -> Iterator[None]:
    """Any other error than a `UserError` would have the ranks restarted, only to fail again."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause and not _NO_ROOM.search(str(cause)):
            cause = cause.__context__
        if not cause:
            raise
        raise UserError(
            f"Could not export to {out}: the disk is full ({cause}). The checkpoints are whole. "
            "Make room there and in the folder for temporary files, then run the same command "
            "again: nothing is trained twice."
        ) from None
