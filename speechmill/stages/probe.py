"""Under `batch: auto`, find the largest batch that fits for each shape of audio and tokens."""

import shutil
from contextlib import suppress
from pathlib import Path

from speechmill.base.files import read_json, sha256_file
from speechmill.base.paths import ModelPaths
from speechmill.base.progress import note
from speechmill.batching.probed import write_probed_sizes
from speechmill.params.config import Params
from speechmill.params.decoding import only_decodes
from speechmill.project.inputs import inputs_path


def run(params: Params, name: str) -> None:
    model, paths, sizes = params.models[name], ModelPaths(name), None
    if model.batch.auto and _keep_sizes(params, name):
        note(
            "Keeping the run's batch sizes, since other sizes would start a new run. To measure "
            f"them again, raise models.{name}.revision."
        )
        return
    if model.batch.auto:
        from speechmill.training.probe import format_sizes, probe  # PyTorch is slow to import.

        sizes = probe(
            model,
            paths.tokenizer,
            max_duration_s=params.corpus.max_duration_s,
            max_chars_per_second=params.corpus.max_chars_per_second,
        )
        print(format_sizes(sizes))
    write_probed_sizes(paths.fit, sizes)


def _keep_sizes(params: Params, name: str) -> bool:
    """Puts back the sizes in use, if they make a run go on that only moves to other devices, or
    only decodes in another way."""
    from speechmill.training.checkpoint_files import checkpoints_in
    from speechmill.training.job import Job

    paths = ModelPaths(name)
    with suppress(FileNotFoundError):  # Nothing has been trained yet.
        paths.fit.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(paths.buckets / "fit.json", paths.fit)
        inputs = read_json(inputs_path("train", name))
        job = Job.prepare(name, params.models[name], inputs)
        if not (saved := checkpoints_in(job.folder)):
            return False
        last = saved[max(saved)]
        return job.is_moving() or _decoding(last / "tokenizer") != _decoding(paths.tokenizer)
    return False


def _decoding(tokenizer: Path) -> dict[str, str]:
    return {file.name: sha256_file(file) for file in tokenizer.iterdir() if only_decodes(file)}
