"""The one module that knows MLflow. A run there is found by its entry's name and fingerprint.

No failure here stops a stage: what MLflow has not taken stays on disk, and is sent again later.
"""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from speechmill.base.environment import experiment_name, publish_follows, unpublished_experiment
from speechmill.base.errors import UserError
from speechmill.base.files import fingerprint, read_json, write_json
from speechmill.base.paths import samples_folder
from speechmill.base.progress import note
from speechmill.base.settings import parse_settings
from speechmill.base.startup import large_imports
from speechmill.modeling.exports import FILE, ExportInfo
from speechmill.params.entry import ModelSettings
from speechmill.release.catalog import read_manifest
from speechmill.release.publish import Receipt
from speechmill.release.store import Store
from speechmill.reporting import tracking_store
from speechmill.reporting.origin import describe_dataset, origin_tags
from speechmill.reporting.unsent import Unsent, unsent_path, unsent_paths
from speechmill.training.job import Job
from speechmill.training.log import LogReader, Record

_BATCH = 1000  # MLflow's limit on metrics in one request.
_SHORT_STAGE_S = 60
_RUN_FILE = "mlflow.json"
_EXPERIMENT, _SETTINGS = "dvc.experiment", "speechmill.settings"  # Tags.


def flatten(values: Mapping[str, Any], prefix: str = "", joint: str = ".") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{joint}{key}" if prefix else key
        flat |= flatten(value, name, joint) if isinstance(value, Mapping) else {name: value}
    return flat


def logged_run(folder: Path) -> dict[str, str] | None:
    """The `experiment_id`, `run_id` and `url` of the run in `folder`, without importing MLflow."""
    file = folder / _RUN_FILE
    return read_json(file, format_version=1) if file.exists() else None


def set_champion(store: Store, name: str, version: str) -> None:
    """Points the alias `champion` of the registered model `name` at a release."""
    if unpublished_experiment():
        return
    lineage = read_manifest(store, name, version)[0].lineage
    url = store.url(f"{name}/{version}")
    url = url if url.startswith("s3://") else str(Path(url).absolute())
    try:
        with _opened() as client:
            _register(client, name, version, url, (lineage.get("mlflow") or {}).get("run_id"))
    except Exception as error:
        note(
            f"warning: MLflow's champion is not {version}. {tracking_store.explain(error)} "
            f"`dvc repro --force --single-item publish@{name}` tries again."
        )


def _register(client: Any, name: str, version: str, url: str, run_id: str | None) -> None:
    from mlflow.exceptions import MlflowException

    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    query = f"name = '{name}' and tags.`speechmill.version` = '{version}'"
    versions = client.search_model_versions(query)
    found = [v for v in versions if url in (v.source, v.tags.get("speechmill.url"))]
    if not found:
        try:
            run_id = run_id and client.get_run(run_id).info.run_id
        except MlflowException:  # It was logged to another machine's database.
            run_id = None
        # A server accepts no folder as a source.
        is_taken = url.startswith("s3://") or not client.tracking_uri.startswith("http")
        tags = {"speechmill.version": version, "speechmill.url": url}
        source = url if is_taken else f"speechmill:/{name}/{version}"
        found = [client.create_model_version(name, source, run_id, tags, description=version)]
    client.set_registered_model_alias(name, "champion", found[0].version)


def open_experiment() -> str:
    """The id of the MLflow experiment that holds the project's runs."""
    try:
        with _opened() as client:
            return _experiment_id(client)
    except Exception as error:
        raise UserError(tracking_store.explain(error)) from None


def send_unsent() -> None:
    """Sends what earlier stages could not. If there is nothing, MLflow is not even imported."""
    for path in sorted(unsent_paths()):
        with suppress(FileNotFoundError):  # Another process has just sent it.
            unsent = Unsent.load(path)
            settings = parse_settings(ModelSettings, unsent.job["settings"], file=str(path))
            about: dict[str, Any] = {**unsent.job, "settings": settings}
            if not Tracker(Job(**about), unsent).flush():
                return


class Tracker:
    """Connects when first used, since importing MLflow takes seconds.

    So a short stage leaves its record on disk if `publish` follows, which then sends all at once.
    """

    def __init__(self, job: Job, unsent: Unsent | None = None) -> None:
        self._job = job
        self._file = unsent_path(job.folder, unsent.experiment if unsent else experiment_name())
        self._unsent = unsent or (Unsent.load(self._file) if self._file.exists() else _nothing(job))
        self._client: Any = None
        self._reader = LogReader(job.log)
        self._last_step: dict[str, int] = {}
        self._is_late = unsent is not None
        self._waits_until = time.monotonic() + _SHORT_STAGE_S * publish_follows()
        self._trouble: str | None = None
        self._status: str | None = None
        self.run_id: str | None = None

    def sync(self, status: str = "RUNNING") -> None:
        """Sends the log's new points. A step that a resumed run repeats is sent once."""
        self._unsent.status = status
        if status in ("RUNNING", "FINISHED") and time.monotonic() < self._waits_until:
            self._save_unsent()
        else:
            self.flush()

    def log_test(self, metrics: Mapping[str, float], step: int, files: Sequence[Path]) -> None:
        """`files` may be folders."""
        self._keep_test(metrics, step, files)
        self.sync("FINISHED")

    def log_receipt(self, receipt: Receipt) -> None:
        outcome = "published" if receipt.outcome == "unchanged" else receipt.outcome
        tags: dict[str, str] = {"speechmill.outcome": outcome}
        if receipt.outcome != "unchanged":  # Then it keeps the verdict from when it was published.
            tags["mlflow.note.content"] = " ".join(receipt.describe(self._job.name))[:5000]
            verdict = "refuses" if receipt.verdict.reasons else "passes"
            tags["speechmill.gate"] = verdict if receipt.verdict.decided else "no verdict"
        if outcome == "published":
            tags["speechmill.version"] = str(receipt.live)
        self._unsent.tags |= tags
        if not self._unsent.test and not any(key.startswith("test/") for key in self._last_step):
            self._keep_restored_test()
        self.sync("FINISHED")

    def flush(self) -> bool:
        """False if MLflow took nothing. Whatever it did not take is kept for `send_unsent`."""
        try:
            self._connect()
            self._send_values()
        except Exception as error:
            self._client = None  # The run may have been deleted, or a batch half sent.
            self._keep(tracking_store.explain(error), "its metrics")
            return False
        try:
            self._send_files()
        except Exception as error:
            cause = isinstance(error, OSError) and error.strerror
            where = "mlruns/" if tracking_store.own_database() else "the server's artifact store"
            self._keep(
                f"MLflow has the metrics, but cannot store files ({cause or type(error).__name__})"
                f". Check that {where} can be written.",
                "a list of the files",
            )
        else:
            self._trouble = None
            self._file.unlink(missing_ok=True)
        return True

    def _keep(self, trouble: str, what: str) -> None:
        if trouble != self._trouble:
            note(
                f"warning: {trouble} The work goes on; {self._job.folder} keeps {what}, which the "
                "next `dvc repro` sends."
            )
        self._trouble = trouble
        self._save_unsent()

    def _save_unsent(self) -> None:
        with suppress(OSError):  # A full disk is for the stage itself to report.
            self._unsent.save(self._file)

    def _keep_test(self, metrics: Mapping[str, float], step: int, files: Sequence[Path]) -> None:
        self._unsent.test = {"step": step, "time": time.time(), "metrics": dict(metrics)}
        evaluate = flatten(self._job.settings.evaluate.model_dump(), "evaluate")
        self._unsent.tags |= {key: str(value) for key, value in evaluate.items()}
        self._unsent.files = [*map(str, files)]

    def _keep_restored_test(self) -> None:
        """When DVC restores `evaluate` from its cache, that stage logs nothing."""
        from speechmill.evaluation.recognition.assessment import tracked_metrics

        paths = self._job.paths
        if _is_exported(self._job) and paths.metrics.exists():
            step, files = ExportInfo.load(paths.export).step, paths.evaluation.glob("*.tsv")
            self._keep_test(
                tracked_metrics(read_json(paths.metrics)), step, [paths.metrics, *files]
            )

    def _send_values(self) -> None:
        unsent, last = self._unsent, self._job.settings.train.steps or math.inf
        # A longer run with the same fingerprint writes to the same log.
        records = [r for r in self._reader.new_records() if "metrics" in r and r["step"] <= last]
        sent = self._last_step.get("dev/wer", -1)
        scored = {record["step"] for record in records if "dev/wer" in record["metrics"]}
        unsent.samples = sorted({*unsent.samples, *(step for step in scored if step > sent)})
        self._send(records)
        if unsent.test:
            self._last_step = {
                key: step for key, step in self._last_step.items() if not key.startswith("test/")
            }
            self._send([unsent.test])
        if unsent.tags:
            self._tag(unsent.tags)
        unsent.test, unsent.tags = None, {}
        if unsent.status == "RUNNING":
            self._client.update_run(self.run_id, unsent.status)
        elif unsent.status != self._status:  # Or a later stage would move the run's end.
            self._client.set_terminated(self.run_id, unsent.status)
        self._status = unsent.status

    def _send_files(self) -> None:
        unsent = self._unsent
        while unsent.samples:
            if (folder := samples_folder(self._job.folder, unsent.samples[0])).is_dir():
                self._client.log_artifacts(self.run_id, str(folder), f"dev/{folder.name}")
            del unsent.samples[0]
        if self._is_late and not _is_exported(self._job):
            unsent.files = []  # They are another run's by now.
        while unsent.files:
            if Path(unsent.files[0]).exists():
                self._client.log_artifact(self.run_id, unsent.files[0])
            del unsent.files[0]

    def _send(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        points = {
            (record["step"], key): Metric(key, value, int(record["time"] * 1000), record["step"])
            for record in records
            for key, value in record["metrics"].items()
            if record["step"] > self._last_step.get(key, -1) and math.isfinite(value)
        }
        ordered = [points[key] for key in sorted(points)]
        for start in range(0, len(ordered), _BATCH):
            batch = ordered[start : start + _BATCH]
            self._client.log_batch(self.run_id, metrics=batch)
            self._last_step |= {point.key: point.step for point in batch}

    def _tag(self, tags: Mapping[str, Any]) -> None:
        from mlflow.entities import RunTag

        self._client.log_batch(self.run_id, tags=[RunTag(k, str(v)) for k, v in tags.items()])

    def _connect(self) -> None:
        if self._client:
            return
        with _opened() as client:
            run = self._find_run(client, _experiment_id(client))
        self.run_id, self._status = run.info.run_id, run.info.status
        _write_link(self._job.folder, run.info.experiment_id, run.info.run_id)
        histories = {key: client.get_metric_history(self.run_id, key) for key in run.data.metrics}
        self._last_step = {key: max(p.step for p in points) for key, points in histories.items()}
        self._client, self._reader = client, LogReader(self._job.log)
        self._describe(run)

    def _find_run(self, client: Any, experiment_id: str) -> Any:
        """Each DVC experiment has a run of its own, which it keeps when it goes live."""
        job, experiment = self._job, self._unsent.experiment
        identity = {"speechmill.model": job.name, "speechmill.fingerprint": job.fingerprint}
        # A name is letters, digits, "-" and "_", and a fingerprint hexadecimal.
        query = " and ".join(f"tags.`{key}` = '{value}'" for key, value in identity.items())
        runs = client.search_runs([experiment_id], query)  # Newest first.
        ours = [run for run in runs if run.data.tags.get(_EXPERIMENT) == experiment]
        if not experiment:
            settings = _settings_tag(job)
            others = reversed(runs)  # Of experiments with equal settings, the first one trained.
            same = [r for r in (*ours, *others) if r.data.tags.get(_SETTINGS, settings) == settings]
            ours = same or ours
        if ours:
            return ours[0]
        tags = identity | self._unsent.origin | ({_EXPERIMENT: experiment} if experiment else {})
        name = experiment or f"{job.name}-{job.fingerprint[:8]}"
        started_ms = int(1000 * self._unsent.started)
        return client.create_run(experiment_id, started_ms, tags, run_name=name)

    def _describe(self, run: Any) -> None:
        """Params cannot change in MLflow, so what a resumed run may change becomes tags."""
        from mlflow.entities import Dataset, DatasetInput, InputTag, Param

        settings = self._job.settings
        values = settings.model_dump(mode="json", exclude={"evaluate", "convert"})
        fixed = settings.train.identity()
        self._tag(flatten({k: v for k, v in values["train"].items() if k not in fixed}, "train"))
        self._tag({_SETTINGS: _settings_tag(self._job)})
        params = flatten({**values, "train": fixed, "data_fingerprint": self._job.data_fingerprint})
        new = [Param(k, str(v)) for k, v in params.items() if k not in run.data.params]
        for start in range(0, len(new), 100):
            self._client.log_batch(self.run_id, params=new[start : start + 100])
        if not (run.inputs and run.inputs.dataset_inputs):
            context = [InputTag("mlflow.data.context", "training")]
            dataset = DatasetInput(Dataset(**self._unsent.dataset), context)
            self._client.log_inputs(self.run_id, [dataset])


def _nothing(job: Job) -> Unsent:
    about = {"name": job.name, "settings": job.settings.model_dump(mode="json")}
    about |= {"fingerprint": job.fingerprint, "data_fingerprint": job.data_fingerprint}
    return Unsent(about, experiment_name(), origin_tags(job), describe_dataset(job))


def _settings_tag(job: Job) -> str:
    """Tells apart runs of one fingerprint, which may differ in length or in the step exported."""
    return fingerprint(job.settings.train.learning())


def _is_exported(job: Job) -> bool:
    export = job.paths.export
    return (export / FILE).exists() and ExportInfo.load(export).fingerprint == job.fingerprint


def _experiment_id(client: Any) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "speechmill")
    if not (found := client.get_experiment_by_name(name)):
        kind = {"mlflow.experimentKind": "custom_model_development"}  # Not a GenAI experiment.
        return client.create_experiment(name, tracking_store.artifacts_uri(), kind)
    if found.lifecycle_stage == "deleted":
        raise UserError(
            f'MLflow\'s experiment "{name}" was deleted. Run `mlflow experiments restore '
            f"--experiment-id {found.experiment_id}`, or name another in MLFLOW_EXPERIMENT_NAME."
        )
    return found.experiment_id


def _write_link(folder: Path, experiment_id: str, run_id: str) -> None:
    base = tracking_store.server_address() or tracking_store.LOCAL_UI
    link = {"url": f"{base}/#/experiments/{experiment_id}/runs/{run_id}"}
    ids = {"experiment_id": experiment_id, "run_id": run_id}
    write_json(folder / _RUN_FILE, {"format_version": 1, **ids, **link})


@contextmanager
def _opened() -> Iterator[Any]:
    """A client, under a lock: two processes that create the database both crash."""
    tracking_store.configure()
    with large_imports(without=["pandas", "polars", "scipy"]):  # For datasets and models' inputs.
        from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    database, uri = tracking_store.own_database(), tracking_store.tracking_uri()
    with FileLock(tracking_store.home() / "data" / "mlflow.lock"):
        with large_imports(without=["pygments"]):  # SQLAlchemy, and Alembic with its error pages.
            if database and not database.exists():
                _create_database(database)
            if database:
                tracking_store.follow_move(database)
            client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
        yield client


def _create_database(database: Path) -> None:
    """Creates it under another name first: that takes seconds, and a half-made one is unusable."""
    from mlflow import MlflowClient

    aside = database.with_name(f"{database.name}.partial")
    for left in database.parent.glob(f"{aside.name}*"):  # With its journal.
        left.unlink()
    MlflowClient(f"sqlite:///{aside}").search_experiments()
    if database.exists():  # `mlflow ui` was quicker.
        aside.unlink()
    else:
        aside.rename(database)
